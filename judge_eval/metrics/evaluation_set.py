"""Gold labels and predictions as arrays, and the metrics computed from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from judge_core.schema.item import Example
from judge_core.schema.rubric import Label
from judge_core.schema.verdict import Verdict
from judge_eval.metrics.bootstrap import Array, ClusterBootstrap
from judge_eval.metrics.calibration import sample_calibration_metrics
from judge_eval.metrics.classification import sample_auroc, sample_classification_metrics
from judge_eval.metrics.correlation import round_to_level, sample_score_metrics
from judge_eval.metrics.registry import BootstrapStatistic, Statistics, make_statistics


@dataclass(frozen=True)
class Predictions:
    """A judge's verdicts as float arrays with one entry per row. NaN marks a missing value."""

    label: Array
    """The label, encoded by `EvaluationSet.encode_label`."""
    value: Array
    """The fractional score if the verdict has one, else `label`."""
    confidence: Array
    """The probability of the predicted label."""
    squared_error: Array
    """The row's term of the Brier score."""
    orders_agree: Array
    """Whether both presentation orders of a pair gave the same label."""
    escalated: Array
    """Whether a cascade called its second judge."""
    fold_count: int = 0
    """The number of folds, if these are pooled out-of-fold predictions."""

    @classmethod
    def from_codes(cls, codes: Array) -> Self:
        """Build predictions without probabilities from the encoded labels in `codes`."""
        missing = np.full(len(codes), np.nan)
        return cls(codes, codes, missing, missing, missing, missing)

    @property
    def is_answered(self) -> Array:
        """The mask of the rows that have a verdict."""
        return ~np.isnan(self.label)

    def take(self, rows: Array) -> Self:
        """Select `rows` by mask or by index."""
        arrays: dict[str, Any] = {
            name: a[rows] for name, a in vars(self).items() if isinstance(a, np.ndarray)
        }
        return replace(self, **arrays)


@dataclass(frozen=True)
class EvaluationSet:
    """Rows that are scored together. `gold` is NaN where the raters have no majority."""

    kind: str
    labels: tuple[Label, ...]
    gold: Array
    bootstrap: ClusterBootstrap

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], bootstrap: ClusterBootstrap | None = None
    ) -> Self:
        """Encode `examples` of one rubric kind. `bootstrap` defaults to one over their groups."""
        rubrics = {example.item.rubric.name: example.item.rubric for example in examples}.values()
        labels = tuple(dict.fromkeys(label for rubric in rubrics for label in rubric.labels))
        bootstrap = bootstrap or ClusterBootstrap([example.item.group for example in examples])
        kind = examples[0].item.rubric.kind
        empty = cls("pass_fail" if kind == "rule" else kind, labels, np.empty(0), bootstrap)
        gold = np.array([empty.encode_label(example.gold_label) for example in examples])
        return replace(empty, gold=gold)

    @property
    def is_score(self) -> bool:
        """Whether the labels are ordinal scores."""
        return self.kind == "score"

    @property
    def has_gold(self) -> Array:
        """The mask of the rows that have a gold label."""
        return ~np.isnan(self.gold)

    @property
    def primary_metric(self) -> str:
        """The metric that decides comparisons: `row_metric` if the gold labels are constant."""
        if len(np.unique(self.gold[self.has_gold])) < 2:
            return self.row_metric
        return "spearman" if self.is_score else "kappa"

    @property
    def row_metric(self) -> str:
        """The metric that is a mean over rows, and is therefore defined on any subset."""
        return "mae" if self.is_score else "accuracy"

    @cached_property
    def _index_by_label(self) -> dict[Label | float, int]:
        return {label: index for index, label in enumerate(self.labels)}

    def encode_label(self, label: Label | float | None) -> float:
        """Return a score itself, or the class index of `label`. Undecided is `len(labels)`."""
        if label is None:
            return np.nan
        return float(label if self.is_score else self._index_by_label.get(label, len(self.labels)))

    def to_class_indices(self, codes: Array) -> Array:
        """Convert `codes` to class indices. "Undecided" and "no verdict" follow the last class."""
        indices = round_to_level(codes) - int(self.labels[0]) if self.is_score else codes
        return np.nan_to_num(indices, nan=len(self.labels) + 1).astype(np.intp)

    def take(self, rows: Array) -> Self:
        """Select `rows` by mask or by index, keeping their bootstrap weights."""
        if rows.dtype == bool and rows.all():
            return self
        return replace(self, gold=self.gold[rows], bootstrap=self.bootstrap.take(rows))

    def encode_verdicts(self, verdicts: Sequence[Verdict], fold_count: int = 0) -> Predictions:
        """Encode the rows' `verdicts`, which were cross-fitted in `fold_count` folds, if any."""
        class_names = [*map(str, self.labels), "", ""]
        gold_indices = self.to_class_indices(self.gold).tolist()
        rows = []
        for verdict, gold_index in zip(verdicts, gold_indices, strict=True):
            label = value = self.encode_label(verdict.label)
            confidence = squared_error = np.nan
            if verdict.label is not None and verdict.score is not None and self.is_score:
                value = verdict.score
            if verdict.label is not None and (probs := verdict.probs):
                confidence = probs.get(str(verdict.label), 0.0)
                gold_probability = probs.get(class_names[gold_index], 0.0)
                squared_error = sum(p * p for p in probs.values()) - 2 * gold_probability + 1
                # By convention, the binary Brier score counts only one of the two classes.
                squared_error /= 2 if len(self.labels) == 2 else 1
            rows.append((label, value, confidence, squared_error, *_encode_flags(verdict)))
        predictions = Predictions(*np.array(rows, dtype=float).reshape(-1, 6).T)
        return replace(predictions, fold_count=fold_count)

    def is_correct(self, predictions: Predictions) -> Array:
        """Return where `predictions` equal the gold label, or the nearest level of a score."""
        matches = self.to_class_indices(predictions.label) == self.to_class_indices(self.gold)
        return predictions.is_answered & matches

    def compute_row_metric(self, predictions: Predictions) -> Array:
        """Return each row's term of `row_metric`: NaN where `predictions` lack a score."""
        if self.is_score:
            return abs(predictions.value - self.gold)
        return 1.0 * self.is_correct(predictions)

    def sample_agreement(self, predictions: Predictions, stream: int = 0) -> Statistics:
        """Return draws of the agreement metrics of `predictions`, with pseudocounts from `stream`.

        A missing verdict is an error in classification metrics and is excluded from score metrics.
        Without any verdict, every metric is undefined.
        """
        mask = self._get_scored_mask(predictions)
        subset, predictions = self.take(mask), predictions.take(mask)
        if self.is_score:
            scale = float(self.labels[0]), float(self.labels[-1])
            draws = sample_score_metrics(
                subset.gold, predictions.value, predictions.label, scale, subset.bootstrap, stream
            )
        else:
            draws = sample_classification_metrics(
                self.to_class_indices(subset.gold),
                self.to_class_indices(predictions.label),
                len(self.labels),
                subset.bootstrap,
                self.kind == "pass_fail",
                stream,
            )
        if len(np.unique(subset.gold)) == 1:
            # Constant gold labels fix these metrics near 0 for any judge, so they get no interval.
            for name in draws.keys() & {"kappa", "weighted_kappa", "alpha"}:
                draws[name][1:] = np.nan
        return make_statistics(subset.bootstrap, _correct_for_folds(draws, predictions.fold_count))

    def sample_metrics(self, predictions: Predictions) -> Statistics:
        """Return draws of the agreement metrics and of every other metric `predictions` allow."""
        statistics = self.sample_agreement(predictions)
        flags_by_metric = {
            "coverage": predictions.is_answered,
            "order_agreement": predictions.orders_agree,
            "frontier_calls": predictions.escalated,
        }
        for name, flags in flags_by_metric.items():
            if (mask := self.has_gold & ~np.isnan(flags)).any() or name == "coverage":
                bootstrap = self.take(mask).bootstrap
                statistics[name] = BootstrapStatistic(bootstrap.sample_rate(flags[mask]), bootstrap)
        if (mask := self.has_gold & ~np.isnan(predictions.confidence)).any():
            subset, predictions = self.take(mask), predictions.take(mask)
            draws = sample_calibration_metrics(
                predictions.confidence,
                subset.is_correct(predictions),
                predictions.squared_error,
                subset.bootstrap,
            )
            if self.kind == "pass_fail":
                confidence = predictions.confidence
                fail_probs = np.where(predictions.label == 1, confidence, 1 - confidence)
                draws["auroc"] = sample_auroc(subset.gold == 1, fail_probs, subset.bootstrap)
            draws = _correct_for_folds(draws, predictions.fold_count)
            statistics |= make_statistics(subset.bootstrap, draws)
        return statistics

    def sample_differences(self, first: Predictions, second: Predictions) -> Statistics:
        """Return paired draws of each agreement metric of `first` minus that of `second`.

        Scores are compared on the rows that both answered.
        """
        mask = self._get_scored_mask(first) & self._get_scored_mask(second)
        subset = self.take(mask)
        # Correcting both terms by one factor scales their difference by it.
        fold_count = max(first.fold_count, second.fold_count)
        first, second = (replace(p.take(mask), fold_count=fold_count) for p in (first, second))
        minuends = subset.sample_agreement(first)
        subtrahends = subset.sample_agreement(second, stream=1)
        differences = {}
        for name, minuend in minuends.items():
            terms = np.array([minuend.draws, subtrahends[name].draws])
            differences[name] = BootstrapStatistic(
                terms[0] - terms[1], subset.bootstrap, terms[:, 0]
            )
        return differences

    def _get_scored_mask(self, predictions: Predictions) -> Array:
        answered = self.has_gold & predictions.is_answered
        return answered if self.is_score or not answered.any() else self.has_gold


def _correct_for_folds(draws: dict[str, Array], fold_count: int) -> dict[str, Array]:
    """Widen `draws` by Nadeau and Bengio's factor, because the folds share training rows."""
    if fold_count < 2:
        return draws
    factor = np.sqrt(1 + fold_count / (fold_count - 1))
    # Scaling about the median keeps the shift that the pseudocounts give the replicates.
    medians = {name: np.median(values[1:]) for name, values in draws.items()}
    return {
        name: np.r_[values[0], medians[name] + factor * (values[1:] - medians[name])]
        for name, values in draws.items()
    }


def _encode_flags(verdict: Verdict) -> tuple[float, float]:
    """Return the `orders_agree` and `escalated` entries of `verdict`."""
    orders = verdict.orders or {}
    has_both_orders = orders.get("ab") is not None and orders.get("ba") is not None
    stage = (verdict.details or {}).get("stage")
    return (
        orders["ab"] == orders["ba"] if has_both_orders else np.nan,
        stage == "second" if stage in ("first", "second") else np.nan,
    )
