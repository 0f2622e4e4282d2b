"""The server's batch queue: admission control, health checks and metrics."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from judge_core.errors import EngineError, InputError
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict
from judge_serve.batching import BatchQueue
from judge_serve.judges.base import Judge
from judge_serve.options import FeedbackMode
from judge_serve.server.limits import HttpError
from judge_serve.server.metrics import ServerMetrics

logger = logging.getLogger(__name__)

HEALTH_CHECK_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class BatchKey:
    """The settings that requests must have in common to share a batch."""

    judge_name: str
    feedback: FeedbackMode = "none"
    sample: int = 0


class BatchScheduler:
    """A queue of at most `capacity` items for `judges`, which reports to `metrics`."""

    def __init__(self, judges: Mapping[str, Judge], capacity: int, metrics: ServerMetrics) -> None:
        self.judges = judges
        self.capacity = capacity
        self.metrics = metrics
        self._queue = BatchQueue(self._judge_batch, lambda key: judges[key.judge_name].batch_size)
        self._is_started = False
        self._is_stopped = False
        metrics.queue_items.set_function(lambda: self._queue.item_count)
        metrics.ready.set_function(lambda: self.get_readiness_error() is None)

    def get_readiness_error(self) -> HttpError | None:
        """Return the reason why requests cannot be accepted, or None."""
        if self._is_stopped:
            return HttpError(503, "The server is shutting down.")
        if not self._is_started:
            return HttpError(503, "The judges are still loading. Retry later.", retry=True)
        if not all(judge.is_alive for judge in self.judges.values()):
            return HttpError(503, "An engine process has died.")
        return None

    def submit(self, batch_key: BatchKey, items: Sequence[Item]) -> Future[list[Verdict]]:
        """Enqueue `items` from any thread. Cancelling the future drops those not yet judged."""
        with self._queue.condition:
            if error := self.get_readiness_error():
                raise error
            if self._queue.item_count + len(items) > self.capacity:
                raise HttpError(429, "The queue is full. Retry later.", retry=True)
            return self._queue.submit_request(batch_key, items)

    def run(self) -> None:
        """Process batches until `stop` is called. Raises EngineError when an engine dies."""
        self._is_started = True
        while not self._is_stopped:
            for name, judge in self.judges.items():
                if not judge.is_alive:
                    raise EngineError(f"The engine of judge {name!r} died. Restart the server.")
            self._queue.run_next_batch(HEALTH_CHECK_INTERVAL_SECONDS)

    def stop(self) -> None:
        """Fail the queued requests and make `run` return."""
        self._is_stopped = True
        self._queue.fail_requests(HttpError(503, "The server shut down before it could respond."))

    def _judge_batch(self, batch_key: BatchKey, items: Sequence[Item]) -> list[Verdict]:
        judge_name = batch_key.judge_name
        judge = self.judges[judge_name]
        start_time = time.perf_counter()
        try:
            verdicts = _judge_with_bisection(judge, items, batch_key)
        except EngineError as error:
            logger.error(f"{judge_name}: {error}")
            raise HttpError(503, "The engine failed. See the server's log.") from error
        self.metrics.busy_seconds.labels(judge_name).inc(time.perf_counter() - start_time)
        self.metrics.record_batch(judge_name, judge.rubrics, items, verdicts)
        return verdicts


def _judge_with_bisection(
    judge: Judge, items: Sequence[Item], batch_key: BatchKey
) -> list[Verdict]:
    """Judge `items`, bisecting on an exception so that only the item that caused it fails."""
    try:
        return judge.judge_batch(items, batch_key.feedback, batch_key.sample)
    except EngineError:
        raise
    except InputError as error:
        if len(items) == 1:
            return [Verdict.from_error(items[0], str(error))]
    except Exception as error:
        if len(items) == 1:
            logger.exception("%s failed on an item", batch_key.judge_name)
            return [Verdict.from_error(items[0], f"the judge failed with {type(error).__name__}")]
    midpoint = len(items) // 2
    halves = items[:midpoint], items[midpoint:]
    return [verdict for half in halves for verdict in _judge_with_bisection(judge, half, batch_key)]
