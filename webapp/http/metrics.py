"""The Prometheus registry of this process, with its counts of HTTP responses."""

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
RESPONSES = Counter("whetstone_http_responses", "Responses of this process", ["status"], registry=REGISTRY)
SECONDS = Histogram("whetstone_http_seconds", "Time until a response starts", ["view"], registry=REGISTRY)
