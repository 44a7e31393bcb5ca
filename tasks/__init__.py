"""One cached Prefect task a stage: load inputs, call the core, store the result. Internal."""
