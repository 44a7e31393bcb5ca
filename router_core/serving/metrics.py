"""The server's Prometheus metrics. No label contains text from a client."""

from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from router_core.bundle.folder import Bundle

_SECONDS = (*Histogram.DEFAULT_BUCKETS[:-1], 15, 20, 30, 60, 120, 300)
_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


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
            "funnel_router_first_token_seconds",
            "Time to the first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.latency = Histogram(
            "funnel_router_request_seconds",
            "Time to the end of a successful request, by API: chat, responses or route.",
            ["api"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.confidence = Histogram(
            "funnel_router_route_confidence",
            "The router's confidence in replies that were not forced, by the expert that answered.",
            ["expert"],
            buckets=_CONFIDENCES,
            registry=registry,
        )
        self.handovers = Counter(
            "funnel_router_handovers",
            "Requests for the larger model, by reason (far or unsure) and by result (answered or failed).",
            ["reason", "result"],
            registry=registry,
        )
        self.reloads = Counter(
            "funnel_router_reloads",
            "Reloads by result: loaded, unchanged or failed.",
            ["result"],
            registry=registry,
        )
        self.bundles_loaded = Gauge(
            "funnel_router_bundles_loaded",
            "The bundle in service, and earlier ones that still have requests.",
            registry=registry,
        )
        self._bundle = Gauge(
            "funnel_router_bundle_info",
            "The bundle that gets new requests.",
            ["fingerprint"],
            registry=registry,
        )
        self.logged = Counter(
            "funnel_router_logged_requests",
            "Requests for the request log, by result: written or lost.",
            ["result"],
            registry=registry,
        )
        for result in ("loaded", "unchanged", "failed"):
            self.reloads.labels(result)
        for labels in product(("far", "unsure"), ("answered", "failed")):
            self.handovers.labels(*labels)

    def serving(self, bundle: Bundle) -> None:
        self._bundle.clear()
        self._bundle.labels(bundle.fingerprint).set(1)
        # A series that starts at 0 gives a fallback rate of 0 instead of none, and its first step counts.
        for name in bundle.names.values():
            for reason in ("routed", "fallback", "forced"):
                self.routes.labels(name, reason)
