"""The pipeline's steps, and the engine that runs and caches them. Internal."""
