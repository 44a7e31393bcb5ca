"""Ways to turn a prompt into one vector."""
