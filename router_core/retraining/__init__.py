"""Bring the experts of a bundle up to date with changed data, and keep its router."""
