"""What surrounds a run: its record, its report, the Prefect server and the worker pool."""
