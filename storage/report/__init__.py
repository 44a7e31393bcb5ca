"""The report: one HTML file, drawn from DuckDB alone."""
