"""From vectors to clusters, and to the head that routes to them."""
