"""Selects among equivalent implementations of a forward pass by running them on real batches."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from judge_core.modeling.errors import summarize_error
from judge_core.modeling.types import Optimizations

logger = logging.getLogger(__name__)

TIMED_RUN_COUNT = 3
MIN_SPEEDUP = 1.05

BatchFunction = Callable[[Optimizations], Sequence[Tensor]]
"""Runs a batch with the given optimizations, without side effects, and returns its results."""


class Autotuner:
    """Tries each optimization once, and enables it if the results are equal and it is faster.

    Args:
        delays: By optimization name, the seconds after the process's first batch at which it is
            tried. A delay of about the compilation time keeps a short job from paying for it.
        tolerance: The limit on the norm of a result's error, relative to the result's norm.
    """

    # Shared by all instances, because compiled kernels are cached for the whole process.
    _first_batch_time: ClassVar[float | None] = None

    def __init__(self, delays: Mapping[str, float], tolerance: float) -> None:
        self.enabled: Optimizations = frozenset()
        self.outcomes: dict[str, str] = {}
        """The result of each finished trial."""
        self._delays, self._tolerance = delays, tolerance

    def run_due_trials(self, run_batch: BatchFunction, deferred: Collection[str] = ()) -> None:
        """Try the optimizations that are due on `run_batch`, each on top of those enabled.

        The `deferred` ones do not apply to this batch, and wait for a later one.
        """
        Autotuner._first_batch_time = Autotuner._first_batch_time or time.monotonic()
        elapsed_seconds = time.monotonic() - Autotuner._first_batch_time
        for name, delay in self._delays.items():
            if name not in (*self.outcomes, *deferred) and elapsed_seconds >= delay:
                try:
                    self._record_outcome(name, self._run_trial(name, run_batch))
                except Exception as error:  # The compiler's errors share no base class.
                    self._record_failure(name, error)

    def disable_all(self, error: Exception) -> None:
        """Stop using the enabled optimizations, because a later batch raised `error` with them."""
        for name in sorted(self.enabled):
            self._record_failure(name, error)
        self.enabled = frozenset()

    def _record_failure(self, name: str, error: Exception) -> None:
        self._record_outcome(name, f"not used, because it failed: {summarize_error(error)}")

    def _record_outcome(self, name: str, outcome: str) -> None:
        self.outcomes[name] = outcome
        logger.info(f"Autotuning: {name} is {outcome}.")

    def _run_trial(self, name: str, run_batch: BatchFunction) -> str:
        candidate = self.enabled | {name}
        for expected, actual in zip(run_batch(frozenset()), run_batch(candidate), strict=True):
            if not (actual - expected).norm() <= self._tolerance * expected.norm():
                return "not used, because its results differ"
        # Alternating the two keeps a change in the machine's load from favouring either.
        timings = [
            [_measure_seconds(run_batch, enabled) for enabled in (self.enabled, candidate)]
            for _ in range(TIMED_RUN_COUNT)
        ]
        current_seconds, candidate_seconds = map(min, zip(*timings, strict=True))
        speedup = current_seconds / candidate_seconds
        if speedup < MIN_SPEEDUP:
            return f"not used, at a speedup of {speedup:.2f}"
        self.enabled = candidate
        return f"used, at a speedup of {speedup:.2f}"


def _measure_seconds(run_batch: BatchFunction, optimizations: Optimizations) -> float:
    start_time = time.perf_counter()
    run_batch(optimizations)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time
