"""Compute a gate's metrics from verdicts and from corrected estimates."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import bdtrc

from judge_core.schema.item import Example
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_eval.analysis import group_by_rubric
from judge_eval.estimates.result import Estimates
from judge_eval.gates.snapshot import (
    MIN_GROUPS,
    RubricMetrics,
    build_agreement_metrics,
    find_majority_blocker,
)
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.bootstrap import Interval
from judge_eval.metrics.comparisons import compare_judges
from judge_eval.metrics.partitions import PartitionSet, RubricPartition
from judge_eval.metrics.registry import MIN_COVERAGE, compute_intervals

OUTLIER_SIGNIFICANCE = 0.05


def measure_agreement(
    examples: Sequence[Example], verdicts: list[Verdict], fold_count: int = 0
) -> dict[str, RubricMetrics]:
    """Return the agreement of `verdicts` with `examples`, by rubric and by aggregate.

    Pass `fold_count` for pooled out-of-fold verdicts, whose intervals are wider.
    """
    descriptions: dict[str, dict[str, Any]] = {}
    intervals: dict[str, dict[str, Interval]] = {}
    outliers: dict[str, str | None] = {}
    for partitions in _iter_partition_sets(examples, {"current": verdicts}, fold_count):
        outliers |= {key: _find_outlier_rubric(part) for key, part in partitions.by_key.items()}
        descriptions |= partitions.describe_rubrics()
        statistics = partitions.sample_statistics(
            lambda part: part.evaluation_set.sample_metrics(part.predictions["current"])
        )
        intervals |= {key: compute_intervals(statistics[key]) for key in statistics}
    agreement = build_agreement_metrics(descriptions, intervals)
    for key, name in outliers.items():
        if name and not agreement[key].blocker:
            agreement[
                key
            ].blocker = f"on {name}, the judge errs significantly more than in the pool"
    return agreement


def measure_paired_changes(
    examples: Sequence[Example],
    current: list[Verdict],
    baseline: list[Verdict],
    fold_count: int = 0,
) -> dict[str, Interval]:
    """Return the primary metric of `current` minus that of `baseline`, paired by row."""
    changes = {}
    verdicts = {"current": current, "baseline": baseline}
    for partitions in _iter_partition_sets(examples, verdicts, fold_count):
        # A row on which the baseline failed would count as a gain, and could hide a regression.
        for part in partitions.by_key.values():
            part.comparable_masks["baseline"] = part.predictions["baseline"].is_answered
        metrics = {key: entry["headline"] for key, entry in partitions.describe_rubrics().items()}
        comparisons = compare_judges(
            partitions, metrics, "current", "baseline", lambda part: part.predictions["baseline"]
        )
        for key, comparison in comparisons.items():
            changes[key] = Interval(**comparison["differences"][metrics[key]])
    return changes


def build_rate_metrics(
    estimates: Estimates, rubrics: Rubrics, sample: Sequence[Example]
) -> dict[str, RubricMetrics]:
    """Convert a run's `estimates`, corrected with `sample`, to metrics by name in `rubrics`."""
    rates: dict[str, RubricMetrics] = {}

    def add_interval(rubric_name: str, quantity: str, interval: Interval) -> RubricMetrics:
        kind = rubrics[rubric_name].kind
        name = "mean_score" if kind == "score" else "rate"
        metrics = rates.setdefault(rubric_name, RubricMetrics(kind=kind, primary_metric=name))
        if kind == "choice":
            name = f"rate:{quantity.removeprefix('rate of ')}"
        metrics.intervals[name] = interval
        return metrics

    for estimate in estimates.estimates:
        metrics = add_interval(estimate.rubric, estimate.quantity, estimate.corrected)
        if estimate.answered < MIN_COVERAGE * estimate.rows:
            metrics.blocker = (
                f"the judge answered only {estimate.answered:,} of {estimate.rows:,} rows"
            )
        elif estimate.answered < MIN_GROUPS:
            metrics.blocker = f"a pass needs at least {MIN_GROUPS} rows, got {estimate.answered}"
    for key, reason in estimates.refused.items():
        if key in rubrics:
            rates[key] = RubricMetrics(kind=rubrics[key].kind, blocker=reason)
        else:
            name = max((name for name in rubrics if key.startswith(f"{name}: ")), key=len)
            add_interval(name, key.removeprefix(f"{name}: "), Interval(reason=reason))
    for rubric, examples in group_by_rubric(sample).items():
        count = sum(example.gold_label is None for example in examples)
        if rubric.name in rates and (blocker := find_majority_blocker(count, len(examples))):
            rates[rubric.name].blocker = blocker
    return rates


def _find_outlier_rubric(part: RubricPartition) -> str | None:
    """Return a rubric of a pool with more errors than the rest, by a Bonferroni binomial test."""
    has_gold = part.evaluation_set.has_gold
    row_names = np.array([example.item.rubric.name for example in part.examples])[has_gold]
    names, indices, row_counts = np.unique(row_names, return_inverse=True, return_counts=True)
    if len(names) < 2:
        return None
    is_error = ~part.evaluation_set.is_correct(part.predictions["current"])[has_gold]
    error_counts = np.bincount(indices[is_error], minlength=len(names))
    other_rates = (is_error.sum() - error_counts + 1) / (len(indices) - row_counts + 2)
    p_values = bdtrc(error_counts - 1, row_counts, other_rates)
    is_significant = p_values.min() < OUTLIER_SIGNIFICANCE / len(names)
    return str(names[p_values.argmin()]) if is_significant else None


def _iter_partition_sets(
    examples: Sequence[Example], verdicts: Mapping[str, list[Verdict]], fold_count: int
) -> Iterator[PartitionSet]:
    """Yield the report's partitions, then one for each pooled rubric that has enough rows."""
    identity = {"folds": fold_count}
    results = {name: JudgeResults(verdicts[name], identity) for name in verdicts}
    partitions = PartitionSet(examples, results)
    yield partitions
    for part in partitions.by_key.values():
        if len(examples_by_rubric := group_by_rubric(part.examples)) > 1:
            results = {name: JudgeResults(part.verdicts[name], identity) for name in verdicts}
            for subset in examples_by_rubric.values():
                if len(subset) >= MIN_GROUPS:
                    yield PartitionSet(subset, results)
