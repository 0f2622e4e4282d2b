"""The interface of an inference engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from judge_core.schema.item import Item
from judge_core.schema.rubric import Label
from judge_core.schema.verdict import Usage


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One prompt to evaluate.

    Attributes:
        item: The item in presentation order: the second order of a pair is already swapped.
        reason_first: Generate feedback before the verdict. An API engine always does.
        explain: If set, generate only feedback that supports this label.
        sample: Above 0, the seed of an independent sample.
    """

    item: Item
    reason_first: bool = False
    explain: Label | None = None
    sample: int = 0


@dataclass(slots=True)
class EngineOutput:
    """The result of one request. The field names are keys of the cache file.

    Attributes:
        probs: Probabilities in the order of the rubric's labels, summing to 1.
        label: The predicted label, for an engine that may have no probabilities.
        feedback: Generated text.
        error: Why the request failed.
        shortened: Whether the item was truncated to fit the prompt.
        usage: Token counts.
        details: Metadata for the verdict. `lasting: true` marks `error` as permanent.
    """

    probs: list[float] | None = None
    label: Label | None = None
    feedback: str | None = None
    error: str | None = None
    shortened: bool = False
    usage: Usage | None = None
    details: dict[str, Any] | None = None


type OutputCallback = Callable[[Mapping[int, EngineOutput]], None]
"""Receives outputs by request index. It may be called from any thread."""


class Engine(Protocol):
    """Evaluates batches of requests."""

    batch_size: int
    """The number of items that saturates the engine."""

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the outputs (model, prompt, settings), without secrets."""

    def infer(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        """Return one output per request, in order. Raises EngineError if the engine fails."""

    def start(self) -> None:
        """Run the slow initialization. Idempotent, and called by `infer`."""

    def close(self) -> None:
        """Release what `start` acquired."""


@runtime_checkable
class HostedEngine(Protocol):
    """An engine that is billed per request, and whose model can change under the same name."""

    def infer_incrementally(
        self, requests: Sequence[EngineRequest], on_outputs: OutputCallback
    ) -> list[EngineOutput]:
        """Like `Engine.infer`, but also pass each output to `on_outputs` as it arrives."""

    def is_current_output(self, output: EngineOutput) -> bool:
        """Return whether `output` came from the model version that is served now."""
