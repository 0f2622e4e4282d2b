"""The interface between the local engine and an inference backend."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from judge_core.modeling.types import GenerationOutput, GenerationRequest, Query, StopCondition
from judge_core.modeling.weights import Weights
from judge_serve.options import JudgeOptions

# Models load one at a time: Transformers changes torch's default dtype while it loads, and vLLM
# measures the GPU's free memory.
STARTUP_LOCK = threading.RLock()

ProbeCheck = Callable[[], None]
"""Raises `EngineError` if the backend's outputs differ from the trainer's."""


class InferenceBackend(ABC):
    """Runs a base model with a merged adapter or with several unmerged ones. Thread-safe.

    Args:
        served_weights: The weights that it serves, all with the same base model.
        options: The engine settings.
    """

    def __init__(self, served_weights: list[Weights], options: JudgeOptions) -> None:
        self.served_weights = served_weights
        self._options = options
        self._reference_count = 0

    @property
    def is_alive(self) -> bool:
        """False once a server process that it started has exited."""
        return True

    def acquire(self, weights: Weights, check_probes: ProbeCheck | None) -> None:
        """Start serving `weights` and call `check_probes`. Each call needs a `release`."""
        with STARTUP_LOCK:
            self._reference_count += 1
            try:
                self._start(weights, check_probes)
            except BaseException:
                self.release()
                raise

    def release(self) -> None:
        """Unload the model if no other engine uses it."""
        with STARTUP_LOCK:
            self._reference_count -= 1
            if not self._reference_count:
                self._stop()

    @abstractmethod
    def compute_label_probs(self, weights: Weights, queries: Sequence[Query]) -> list[list[float]]:
        """Return the distribution over the `label_ids` of each of `queries` under `weights`."""

    @abstractmethod
    def generate_texts(
        self, weights: Weights, requests: Sequence[GenerationRequest], stop: StopCondition
    ) -> list[GenerationOutput]:
        """Continue each of `requests` with `weights` until `stop` or its token limit."""

    @abstractmethod
    def _start(self, weights: Weights, check_probes: ProbeCheck | None) -> None: ...

    @abstractmethod
    def _stop(self) -> None: ...
