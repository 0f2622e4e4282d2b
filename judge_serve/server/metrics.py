"""Prometheus metrics. No label value comes from a client, so cardinality is bounded."""

import time
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_BATCH_SIZE_BUCKETS = tuple(2**power for power in range(11))


class ServerMetrics:
    """The collectors of one server, in a separate registry."""

    def __init__(self) -> None:
        self.requests = Counter("judge_requests", "Requests.", ["route", "status"], registry=None)
        self.request_seconds = Histogram(
            "judge_request_seconds", "Latency.", ["route"], buckets=_LATENCY_BUCKETS, registry=None
        )
        self.verdicts = Counter(
            "judge_verdicts", "Verdicts returned.", ["judge", "rubric", "label"], registry=None
        )
        self.failures = Counter("judge_failures", "Failed verdicts.", ["judge"], registry=None)
        self.batch_items = Histogram(
            "judge_batch_items",
            "Batch size.",
            ["judge"],
            buckets=_BATCH_SIZE_BUCKETS,
            registry=None,
        )
        self.busy_seconds = Counter("judge_busy_seconds", "Judging time.", ["judge"], registry=None)
        self.queue_items = Gauge("judge_queue_items", "Queued items.", registry=None)
        self.ready = Gauge("judge_ready", "1 when the judges are ready.", registry=None)
        collectors = list(vars(self).values())
        self.registry = CollectorRegistry()
        for collector in (ProcessCollector(registry=None), *collectors):
            self.registry.register(collector)

    def record_batch(
        self,
        judge_name: str,
        served_rubrics: Rubrics,
        items: Sequence[Item],
        verdicts: Sequence[Verdict],
    ) -> None:
        """Count the `verdicts` of one batch. A rubric not in `served_rubrics` counts as inline."""
        self.batch_items.labels(judge_name).observe(len(items))
        for item, verdict in zip(items, verdicts, strict=True):
            rubric = item.rubric
            if verdict.label is None:
                self.failures.labels(judge_name).inc()
            elif served_rubrics.get(rubric.name) == rubric:
                label = verdict.label if verdict.label in rubric.labels else "other"
                self.verdicts.labels(judge_name, rubric.name, label).inc()
            else:
                self.verdicts.labels(judge_name, "inline", "other").inc()


class MetricsMiddleware:
    """Counts and times all requests, rejected ones included. Paths outside `routes` are `other`."""

    def __init__(self, app: ASGIApp, metrics: ServerMetrics, routes: Sequence[str]) -> None:
        self.app = app
        self.metrics = metrics
        self.routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope["path"] if scope["path"] in self.routes else "other"
        start_time = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.request_seconds.labels(route).observe(time.perf_counter() - start_time)
            await send(message)

        await self.app(scope, receive, send_and_record)
