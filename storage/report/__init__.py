"""A run's results for people to read: the HTML report, and the tables and sentences that commands print."""
