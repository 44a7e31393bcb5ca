"""Whose log messages are the product's own."""

PACKAGES = ("flows", "tasks", "storage", "router_core")
