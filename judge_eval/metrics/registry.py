"""The metric registry, and conversion of bootstrap draws to intervals."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from judge_eval.metrics.bootstrap import Array, Bounds, ClusterBootstrap, Interval


class MetricSpec(NamedTuple):
    """A metric's display title, range and direction."""

    title: str
    bounds: Bounds
    undefined_reason: str
    higher_is_better: bool = True


_NO_ROWS = "there are no rows to measure it on"
_SINGLE_LABEL = "every label and verdict is the same"
_CONSTANT = "the labels or the verdicts do not vary"
METRICS = {
    "coverage": MetricSpec("Coverage", (0, 1), _NO_ROWS),
    "accuracy": MetricSpec("Accuracy", (0, 1), _NO_ROWS),
    "kappa": MetricSpec("Kappa", (-1, 1), _SINGLE_LABEL),
    "macro_f1": MetricSpec("Macro F1", (0, 1), _NO_ROWS),
    "tpr": MetricSpec("TPR", (0, 1), "no row is labelled fail"),
    "tnr": MetricSpec("TNR", (0, 1), "no row is labelled pass"),
    "precision": MetricSpec("Precision", (0, 1), "no verdict is fail"),
    "auroc": MetricSpec("AUROC", (0, 1), "the labels do not vary"),
    "spearman": MetricSpec("Spearman", (-1, 1), _CONSTANT),
    "pearson": MetricSpec("Pearson", (-1, 1), _CONSTANT),
    "kendall": MetricSpec("Kendall", (-1, 1), _CONSTANT),
    "mae": MetricSpec("MAE", (0, np.inf), _NO_ROWS, higher_is_better=False),
    "weighted_kappa": MetricSpec("Weighted kappa", (-1, 1), _SINGLE_LABEL),
    "alpha": MetricSpec("Alpha", (-1, 1), _SINGLE_LABEL),
    "ece": MetricSpec("ECE", (0, 1), _NO_ROWS, higher_is_better=False),
    "brier": MetricSpec("Brier", (0, 2), _NO_ROWS, higher_is_better=False),
    "order_agreement": MetricSpec("Order agreement", (0, 1), _NO_ROWS),
    "frontier_calls": MetricSpec("Frontier calls", (0, 1), _NO_ROWS, higher_is_better=False),
}
OPTIONAL_METRICS = ("auroc", "ece", "brier", "order_agreement", "frontier_calls")
"""These need probabilities, both orders of a pair, or a cascade."""
DEFAULT_MINIMUMS = {"kappa": 0.6, "spearman": 0.7}
"""The agreement that a judge must show when there is nothing to compare it with."""
MIN_COVERAGE = 0.9
"""The fraction of rows that a judge must answer for its metrics to count as evidence."""


class BootstrapStatistic(NamedTuple):
    """A statistic's draws, with the bootstrap that produced them."""

    draws: Array
    bootstrap: ClusterBootstrap
    terms: Array | None = None
    """For a difference, the point estimates of the minuend and the subtrahend."""


Statistics = dict[str, BootstrapStatistic]


def make_statistics(bootstrap: ClusterBootstrap, draws: Mapping[str, Array]) -> Statistics:
    """Pair each metric's `draws` with `bootstrap`."""
    return {name: BootstrapStatistic(values, bootstrap) for name, values in draws.items()}


def average_statistics(parts: Sequence[Statistics], weight_by_rows: bool = False) -> Statistics:
    """Average each metric that all `parts` have, weighted by row count if `weight_by_rows`."""
    means = {}
    for name in parts[0]:
        if all(name in part for part in parts):
            statistics = [part[name] for part in parts]
            if weight_by_rows:
                statistics = [s for s in statistics if s.bootstrap.row_count] or statistics
            draws, bootstraps, terms = zip(*statistics, strict=True)
            weights = [b.row_count or 1 for b in bootstraps] if weight_by_rows else None
            means[name] = BootstrapStatistic(
                np.average(draws, 0, weights),
                ClusterBootstrap.concatenate(bootstraps),
                None if terms[0] is None else np.average(terms, 0, weights),
            )
    return means


def compute_intervals(statistics: Statistics) -> dict[str, Interval]:
    """Return the confidence interval of each of `statistics`."""
    intervals = {}
    for name, (draws, bootstrap, terms) in statistics.items():
        low, high = METRICS[name].bounds
        bounds = (low, high) if terms is None else (low - high, high - low)
        reason = METRICS[name].undefined_reason if bootstrap.row_count else _NO_ROWS
        intervals[name] = bootstrap.compute_interval(draws, bounds, reason)
    return intervals


def serialize_intervals(statistics: Statistics) -> dict[str, Any]:
    """Return the confidence interval of each of `statistics` in JSON form."""
    return {name: interval.to_dict() for name, interval in compute_intervals(statistics).items()}
