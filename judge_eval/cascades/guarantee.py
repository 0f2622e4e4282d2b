"""Threshold selection for a cascade, with a finite-sample guarantee.

Each threshold of a fixed grid has the null hypothesis that it misses the goal. A test
supermartingale over per-group losses tests it, in fixed sequence with one shared alpha, so the
family-wise error rate is at most 1 - confidence.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, Self

import numpy as np

from judge_core.errors import InputError
from judge_core.filesystem import hash_json
from judge_core.schema.item import Example
from judge_core.schema.verdict import Verdict
from judge_eval.metrics.bootstrap import Array
from judge_eval.metrics.evaluation_set import EvaluationSet
from judge_serve.judges.cascade import get_routing_confidence

# The grid is denser near 1, where an uncalibrated judge's confidence concentrates.
THRESHOLD_GRID = sorted(
    {step / 200 for step in range(201)} | {round(1 - 10 ** (-k / 4), 8) for k in range(10, 25)}
)
# Agreement need not be monotonic in the threshold, so the test sequence restarts at each of these.
START_THRESHOLDS = (1.0, 0.95, 0.85, 0.7)
MAX_BET_FRACTION = 0.9


@dataclass(frozen=True)
class CascadeGoal:
    """The constraint that a threshold must satisfy.

    Attributes:
        kind: `target` (minimum agreement), `within` (maximum loss of agreement against the
            second judge) or `budget` (maximum escalation rate).
        value: The limit, as a fraction.
        confidence: The confidence level of the guarantee.
    """

    kind: Literal["target", "within", "budget"]
    value: float
    confidence: float = 0.9

    def __post_init__(self) -> None:
        for name, value in ((self.kind, self.value), ("confidence", self.confidence)):
            if not 0 < value < 1:
                raise InputError(f"--{name} must be above 0 and below 1, got {value:g}.")

    def __str__(self) -> str:
        claim = {
            "target": "agreement is at least {:g}",
            "within": "agreement is at most {:g} below the second judge's",
            "budget": "at most {:g} of the rows go to the second judge",
        }[self.kind].format(self.value)
        return f"with {self.confidence * 100:g}% confidence, {claim}"


@dataclass(frozen=True)
class CascadeOutcomes:
    """Per row of one rubric: its group, the first judge's confidence, and who was correct."""

    groups: Array
    confidence: Array
    first_correct: Array
    second_correct: Array

    @classmethod
    def from_verdicts(
        cls,
        examples: Sequence[Example],
        first_verdicts: Sequence[Verdict],
        second_verdicts: Sequence[Verdict],
        always_send: Sequence[str] = (),
    ) -> Self:
        """Score both judges' verdicts on `examples`. Labels in `always_send` always escalate."""
        evaluation_set = EvaluationSet.from_examples(examples)
        return cls(
            np.array([hash_json(example.item.group) for example in examples]),
            np.array([get_routing_confidence(verdict, always_send) for verdict in first_verdicts]),
            evaluation_set.is_correct(evaluation_set.encode_verdicts(first_verdicts)),
            evaluation_set.is_correct(evaluation_set.encode_verdicts(second_verdicts)),
        )

    def take(self, rows: Array) -> Self:
        """Select `rows` by mask or by index."""
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def is_escalated(self, threshold: float) -> Array:
        """Return which rows go to the second judge at `threshold`."""
        return self.confidence < threshold

    def is_correct(self, threshold: float) -> Array:
        """Return which rows the cascade gets correct at `threshold`."""
        return np.where(self.is_escalated(threshold), self.second_correct, self.first_correct)

    def average_by_group(self, values: Array) -> Array:
        """Return each group's mean of `values`, in the pseudorandom order of the group hashes."""
        return np.bincount(self._group_indices, values) / np.bincount(self._group_indices)

    @cached_property
    def _group_indices(self) -> Array:
        return np.unique(self.groups, return_inverse=True)[1]


def choose_threshold(outcomes: CascadeOutcomes, goal: CascadeGoal) -> float | None:
    """Return a threshold certified to meet `goal` on `outcomes`, or None.

    It is the highest such threshold for a budget, and the lowest otherwise.
    """
    thresholds = THRESHOLD_GRID if goal.kind == "budget" else THRESHOLD_GRID[::-1]
    starts = thresholds[:1] if goal.kind == "budget" else START_THRESHOLDS
    max_loss = 1 - goal.value if goal.kind == "target" else goal.value
    selected, alpha = None, 0.0
    for threshold in thresholds:
        # A rejected hypothesis passes its alpha to the next; an accepted one consumes it.
        alpha += (1 - goal.confidence) / len(starts) * (threshold in starts)
        losses = _compute_losses(outcomes, goal, threshold)
        if not (alpha and is_mean_below(outcomes.average_by_group(losses), max_loss, alpha)):
            alpha = 0.0
        elif losses.mean() <= max_loss:  # The test weights groups equally; also check by row.
            selected = threshold
    return selected


def is_mean_below(losses: Array, limit: float, alpha: float) -> bool:
    """Test at level `alpha` whether independent `losses`, each at most 1, average below `limit`.

    Each bet size depends only on earlier losses, so under the null hypothesis the product is a
    supermartingale. By Ville's inequality it reaches 1 / alpha with probability at most alpha.
    """
    counts = np.arange(1, len(losses) + 1)
    squared_residuals = (losses - (limit + np.cumsum(losses)) / (counts + 1)) ** 2
    variance = (0.25 + np.cumsum(squared_residuals) - squared_residuals) / counts
    log_critical_value = math.log(1 / alpha)
    bet_sizes = np.sqrt(2 * log_critical_value / (len(losses) * variance))
    bet_sizes = np.minimum(bet_sizes, MAX_BET_FRACTION / (1 - limit))
    return bool(np.cumsum(np.log1p(bet_sizes * (limit - losses))).max() >= log_critical_value)


def _compute_losses(outcomes: CascadeOutcomes, goal: CascadeGoal, threshold: float) -> Array:
    if goal.kind == "budget":
        return outcomes.is_escalated(threshold)
    reference = outcomes.second_correct if goal.kind == "within" else 1
    return reference - outcomes.is_correct(threshold).astype(float)
