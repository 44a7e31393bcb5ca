"""From vectors to clusters, and the head that routes to them."""
