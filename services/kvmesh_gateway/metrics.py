"""What the gateway counts."""

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("kvmesh_gateway_requests", "Requests, by the class of their status.", ["status"])
IN_FLIGHT = Gauge("kvmesh_gateway_requests_in_flight", "Requests that have not ended.")
ROUTES = Counter("kvmesh_gateway_routes", "Choices of an engine: by prefix, by load, or with no controller.", ["by"])
ENGINE_FAILURES = Counter("kvmesh_gateway_engine_failures", "Calls to engines that broke off or never connected.")
HAND_OFFS = Counter("kvmesh_gateway_hand_offs", "Prefills asked of another engine, by outcome.", ["outcome"])
STEP_SECONDS = Histogram(
    "kvmesh_gateway_step_seconds",
    "Time spent before a request is passed on.",
    ["step"],
    buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5, 30),
)

# rate() misses the first count of a series that did not exist before it.
for _counter, _values in (
    (REQUESTS, ("2xx", "3xx", "4xx", "5xx")),
    (ROUTES, ("prefix", "load", "fallback")),
    (HAND_OFFS, ("ticket", "recomputed")),
):
    for _value in _values:
        _counter.labels(_value)
