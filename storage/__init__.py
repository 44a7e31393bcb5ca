"""The workspace: artifacts, run records and the results database. Internal."""
