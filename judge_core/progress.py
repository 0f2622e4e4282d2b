"""Progress reporting through `logging`."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30


@dataclass(eq=False)
class ProgressState:
    """The `progress` attribute of this module's log records, from which a handler draws a bar."""

    description: str
    total: int | None
    completed: int
    finished: bool = False


@contextmanager
def track_progress(
    description: str, total: int | None, completed: int = 0
) -> Iterator[Callable[[int], None]]:
    """Log a task's progress: each update at DEBUG, and one per `LOG_INTERVAL_SECONDS` at INFO.

    Args:
        description: The name of the task.
        total: The number of units in the task, or None if it is unknown.
        completed: The number of units that an earlier run completed.

    Yields:
        A function that takes the number of newly completed units.
    """
    state = ProgressState(description, total, completed)
    extra = {"progress": state}
    start_time = last_log_time = time.monotonic()

    def advance_progress(count: int) -> None:
        nonlocal last_log_time
        state.completed += count
        now = time.monotonic()
        if now - last_log_time < LOG_INTERVAL_SECONDS or state.completed == completed:
            logger.debug("%s: %d", description, state.completed, extra=extra)
            return
        last_log_time = now
        message = f"{description}: {state.completed:,}"
        if total is not None:
            seconds_per_unit = (now - start_time) / (state.completed - completed)
            remaining = timedelta(seconds=round(seconds_per_unit * (total - state.completed)))
            message += f"/{total:,}, {remaining} remaining"
        logger.info("%s", message, extra=extra)

    advance_progress(0)
    try:
        yield advance_progress
    finally:
        state.finished = True
        logger.debug("%s: finished", description, extra=extra)
