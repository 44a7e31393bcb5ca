"""The server's Prometheus metrics. No label contains text from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "funnel_router_requests",
            "Requests to the model, by status; 499 means that the client disconnected.",
            ["status"],
            registry=registry,
        )
        self.routes = Counter(
            "funnel_router_routes",
            "Replies by expert, and by reason: routed, fallback or forced.",
            ["expert", "reason"],
            registry=registry,
        )
        self.tokens = Counter(
            "funnel_router_tokens", "Prompt and completion tokens.", ["kind"], registry=registry
        )
        self.running = Gauge("funnel_router_requests_running", "Requests in progress.", registry=registry)
        self.first_token = Histogram(
            "funnel_router_first_token_seconds", "Time to the first token.", registry=registry
        )
