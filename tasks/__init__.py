"""Cached steps: load inputs, call the core, store the result. Internal."""
