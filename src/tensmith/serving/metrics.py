"""The server's counts, for Prometheus. Their labels come from the server, never from a request."""

from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensmith.serving.models import Models

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, models: Models) -> None:
        self._models, self._registry, self.in_progress = models, CollectorRegistry(), 0
        labels = ["route", "model"]
        self._requests = Counter(
            "tensmith_requests",
            "Requests that have ended",
            [*labels, "status"],
            registry=self._registry,
        )
        self._seconds = Histogram(
            "tensmith_request_seconds",
            "From a request's head to its last byte",
            labels,
            registry=self._registry,
            buckets=_SECONDS,
        )
        ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def add(self, route: str, model: str, status: int, seconds: float) -> None:
        self._requests.labels(route, model, status).inc()
        self._seconds.labels(route, model).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily(
            "tensmith_jobs", "Requests that a model has yet to finish", labels=["model"]
        )
        tokens = CounterMetricFamily(
            "tensmith_tokens", "Tokens read and written", labels=["model", "kind"]
        )
        for name in self._models.by_name:
            both = [x[name] for x in (self._models.tasks, self._models.plain) if name in x]
            jobs.add_metric([name], sum(x.worker.load for x in both))
            for kind, count in both[0].tokens.items():
                tokens.add_metric([name, kind], count)
        yield from (jobs, tokens)
        yield GaugeMetricFamily(
            "tensmith_requests_in_progress", "This one included", self.in_progress
        )

    def text(self) -> bytes:
        return generate_latest(self._registry)
