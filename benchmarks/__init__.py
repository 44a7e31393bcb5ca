"""The measurements of docs/results.md."""
