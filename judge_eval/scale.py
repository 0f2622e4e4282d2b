"""Numeric encoding of labels, so that the same arithmetic serves every rubric kind."""

import math
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from judge_core.schema.item import Example
from judge_core.schema.rubric import Label, Rubric
from judge_core.schema.verdict import Verdict
from judge_eval.metrics.bootstrap import Array, Bounds


class LabelScale:
    """Encodes a score as itself; otherwise `target` as 1, a tie as 0.5 and other labels as 0.

    Args:
        rubric: The rubric whose labels are encoded.
        target: The positive label. Defaults to the top score, `pass`, `A` or the first level.
    """

    def __init__(self, rubric: Rubric, target: Label | None = None) -> None:
        self.rubric = rubric
        self.is_score = rubric.kind == "score"
        self.target = rubric.labels[-1 if self.is_score else 0] if target is None else target
        self.bounds: Bounds = rubric.scale if self.is_score else (0, 1)

    def encode_label(self, label: Label | float | None) -> float:
        """Return the value of `label`; NaN for None, so that a failure never counts as 0."""
        if label is None:
            return math.nan
        if self.is_score:
            return float(label)
        return 0.5 if self.rubric.is_pairwise and label == "tie" else float(label == self.target)

    def encode_verdicts(self, verdicts: Iterable[Verdict]) -> Array:
        """Return the score or encoded label of each verdict."""
        return np.array([self._encode_verdict(verdict) for verdict in verdicts])

    def compute_expected_values(self, verdicts: Iterable[Verdict]) -> Array:
        """Return each verdict's expected value under its `probs`, or its encoded label."""
        return np.array([self._compute_expected_value(verdict) for verdict in verdicts])

    def encode_gold_labels(self, examples: Iterable[Example]) -> Array:
        """Return each example's encoded gold label, or its mean vote if there is no majority."""
        labels_by_example = (
            example.votes if example.gold_label is None else [example.gold_label]
            for example in examples
        )
        return np.array([fmean(map(self.encode_label, labels)) for labels in labels_by_example])

    def normalize_values(self, values: Array) -> Array:
        """Map `values` from `bounds` to [0, 1]."""
        return (values - self.bounds[0]) / (self.bounds[1] - self.bounds[0])

    def _encode_verdict(self, verdict: Verdict) -> float:
        if self.is_score and verdict.score is not None:
            return verdict.score
        return self.encode_label(verdict.label)

    def _compute_expected_value(self, verdict: Verdict) -> float:
        if self.is_score or verdict.label is None or not verdict.probs:
            return self._encode_verdict(verdict)
        return sum(self.encode_label(label) * prob for label, prob in verdict.probs.items())
