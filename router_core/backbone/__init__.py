"""Model loading, prompt rendering and reading hidden states."""
