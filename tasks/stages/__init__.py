"""The steps of the pipeline. Each loads its inputs, calls `router_core` and stores the result."""
