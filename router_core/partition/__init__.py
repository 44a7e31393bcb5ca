"""L2, UMAP and K-means: from vectors to clusters."""
