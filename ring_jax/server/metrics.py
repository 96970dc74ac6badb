"""What `/metrics` reports, in Prometheus's format."""

import jax
import prometheus_client as prometheus

from ring_jax.server.engine import Engine

_compilations = prometheus.Counter("ring_compilations", "Programs compiled, or read from the cache.", registry=None)


def _count(event: str, *_: object, **__: object) -> None:
    if event.endswith("/backend_compile_duration"):
        _compilations.inc()


jax.monitoring.register_event_duration_secs_listener(_count)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(_compilations)
        self.requests = prometheus.Counter("ring_requests", "By status.", ["route", "status"], registry=registry)
        self.answers = prometheus.Counter("ring_answers", "By what they rest on.", ["kind"], registry=registry)
        self.seconds = prometheus.Histogram(
            "ring_request_seconds",
            "From arrival to the whole reply.",
            buckets=[2.0**n for n in range(-5, 8)],
            registry=registry,
        )
        for name, text, read in (
            ("ring_waiting", "Requests in the queue.", lambda: engine.waiting),
            ("ring_active", "Requests that hold a slot.", lambda: engine.active),
            ("ring_units", "Memory units in the run.", lambda: engine.current.ring.library.shape.units),
            ("ring_reloads", "Changes of the run that have been taken up.", lambda: engine.current.reloads),
        ):
            prometheus.Gauge(name, text, registry=registry).set_function(read)
