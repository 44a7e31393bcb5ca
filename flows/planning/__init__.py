"""What happens before a run: checks, defaults, and the forecast that `plan` prints."""
