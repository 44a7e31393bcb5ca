"""From samples to one vector per question."""
