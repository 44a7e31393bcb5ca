"""Runs steps as cached Prefect tasks. It knows nothing about what a step computes."""
