"""A two-stage judge: low-confidence verdicts of the first stage escalate to the second."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric, Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.judges.base import Judge
from judge_serve.judges.engine import sum_usage
from judge_serve.judges.ensemble import Ensemble, MemberLoader, MemberSpec, judge_in_batches
from judge_serve.options import FeedbackMode

DEFAULT_REVIEW_THRESHOLD = 0.7
Probability = Annotated[float, Field(ge=0, le=1)]


class Cascade(Ensemble):
    """Keeps the confident verdicts of `first`, and escalates the other items to `second`.

    Args:
        first: The cheaper judge.
        second: The judge of escalated items.
        threshold: The minimum confidence for keeping a verdict of `first`, overall or by rubric
            name. A rubric without a threshold always escalates.
        always_send: Labels that escalate at any confidence.
        review_below: A verdict of `second` with a lower confidence is flagged `needs_review`.
    """

    def __init__(
        self,
        first: Judge,
        second: Judge,
        threshold: float | Mapping[str, float],
        always_send: Collection[str] = (),
        review_below: float = DEFAULT_REVIEW_THRESHOLD,
    ) -> None:
        super().__init__([first, second])
        validate_always_send(always_send, self.rubrics)
        self.first = first
        self.second = second
        self.threshold = dict(threshold) if isinstance(threshold, Mapping) else threshold
        self.always_send = sorted(always_send)
        self.review_below = review_below

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "kind": "cascade",
            "first": self.first.identity,
            "second": self.second.identity,
            "threshold": self.threshold,
            "always_send": self.always_send,
            "review_below": self.review_below,
        }

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        # Thresholds are chosen on direct verdicts; reasoning first would shift the confidence.
        first_verdicts = judge_in_batches(
            self.first, items, "none" if feedback == "none" else "after", sample
        )
        escalated_indices = [
            index
            for index, item in enumerate(items)
            if self._should_escalate(item, first_verdicts[index])
        ]
        escalated_verdicts = judge_in_batches(
            self.second, [items[i] for i in escalated_indices], feedback, sample
        )
        second_verdicts = dict(zip(escalated_indices, escalated_verdicts, strict=True))
        return [
            self._merge_verdicts(first, second_verdicts.get(index))
            for index, first in enumerate(first_verdicts)
        ]

    def _should_escalate(self, item: Item, first: Verdict) -> bool:
        if item.rubric.kind == "rule" and first.label is not None:
            return False
        return get_routing_confidence(first, self.always_send) < self._get_threshold(item.rubric)

    def _get_threshold(self, rubric: Rubric) -> float:
        if not isinstance(self.threshold, dict):
            return self.threshold
        is_edited = self.rubrics.get(rubric.name, rubric) != rubric
        return math.inf if is_edited else self.threshold.get(rubric.name, math.inf)

    def _merge_verdicts(self, first: Verdict, second: Verdict | None) -> Verdict:
        final = second or first
        details = {
            "stage": "second" if second else "first",
            "first_label": first.label,
            "first_confidence": first.confidence,
            "needs_review": second is not None and self._needs_review(first, second),
        }
        usage = sum_usage([first.usage, second.usage]) if second else first.usage
        return final.model_copy(update={"details": (final.details or {}) | details, "usage": usage})

    def _needs_review(self, first: Verdict, second: Verdict) -> bool:
        if second.label is None or len(set((second.orders or {}).values())) > 1:
            return True
        if second.confidence is not None:
            return second.confidence < self.review_below
        return first.label is not None and first.label != second.label


def get_routing_confidence(first: Verdict, always_send: Collection[str]) -> float:
    """Return the confidence of `first`, or -inf if it failed or its label is in `always_send`."""
    if first.label is None or str(first.label) in always_send:
        return -math.inf
    return first.confidence or 0.0


def validate_always_send(always_send: Collection[str], rubrics: Rubrics) -> None:
    """Raise an `InputError` if a label in `always_send` belongs to none of `rubrics`."""
    labels = dict.fromkeys(str(label) for rubric in rubrics.values() for label in rubric.labels)
    if labels and (invalid := [label for label in always_send if label not in labels]):
        raise InputError(
            f"always_send names {invalid[0]!r}, which no rubric has. Use: {', '.join(labels)}."
        )


class CascadeConfig(BaseModel):
    """The `cascade:` mapping of a YAML judge. `Cascade` documents its first five fields.

    Attributes:
        first_adapter: The hash of the adapter that the thresholds were selected for.
        rubric_hashes: By name, the fingerprint of the rubric that each was selected for.
    """

    model_config = ConfigDict(extra="forbid")

    first: MemberSpec
    second: MemberSpec
    threshold: Probability | dict[str, Probability]
    always_send: list[str] = []
    review_below: Probability = DEFAULT_REVIEW_THRESHOLD
    first_adapter: str | None = None
    rubric_hashes: dict[str, str] = {}


def load_cascade(body: Any, path: Path, rubrics: Rubrics, load_member: MemberLoader) -> Cascade:
    """Create the cascade that `body`, the `cascade:` mapping of the file at `path`, describes."""
    config = validate_model(CascadeConfig, body, f"{path}: cascade")
    first = load_member(config.first, rubrics)
    adapter = first.manifest.adapter_hash if first.manifest else None
    if adapter and config.first_adapter not in (None, adapter):
        raise InputError(
            f"{path}: {config.first} was fitted again after these thresholds were chosen. "
            "Run `judge cascade` again, or remove `first_adapter` to keep them."
        )
    second = load_member(config.second, first.rubrics | rubrics)
    member_rubrics = second.rubrics | first.rubrics
    for name, expected_fingerprint in config.rubric_hashes.items():
        if name in member_rubrics and member_rubrics[name].fingerprint != expected_fingerprint:
            raise InputError(
                f"{path}: the threshold of {name!r} was chosen for another wording of that rubric. "
                "Run `judge cascade` again, or remove `rubric_hashes` to keep it."
            )
    return Cascade(first, second, config.threshold, config.always_send, config.review_below)
