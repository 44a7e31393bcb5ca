"""Speed ratios. Each script runs both sides in one process and checks that they agree."""
