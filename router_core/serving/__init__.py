"""A trained router as a portable bundle, and the ways to serve it."""
