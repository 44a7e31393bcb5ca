"""Estimate peak memory from a model's config, by counting the tensors that each stage holds at once."""
