"""The packages whose loggers belong to funnel-router."""

PACKAGES = ("flows", "tasks", "storage", "router_core")
