"""Descriptive statistics of a golden set, which need no judge."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from judge_core.datasets.splits import TEST_FRACTION
from judge_eval.metrics.baselines import predict_baseline
from judge_eval.metrics.bootstrap import Interval
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.inter_rater import InterRaterAgreement
from judge_eval.metrics.partitions import RubricPartition
from judge_eval.metrics.registry import compute_intervals

SIMULATED_AGREEMENT = 0.6
"""The kappa or Spearman of the simulated judge whose interval widths are forecast."""
SIMULATION_COUNT = round(1 / TEST_FRACTION)
"""One simulation for each fold that could be the test split."""


def profile_rubric(
    partition: RubricPartition, test_partition: RubricPartition | None
) -> dict[str, Any]:
    """Return one rubric's entry in the output of `judge data check --json`.

    Args:
        partition: The rubric's rows in the golden set.
        test_partition: Its rows in the test set. If None, the test is a fraction of the groups.
    """
    evaluation_set = partition.evaluation_set
    gold = evaluation_set.gold[evaluation_set.has_gold]
    counts = Counter(evaluation_set.to_class_indices(gold).tolist())
    raters = InterRaterAgreement(partition.examples, evaluation_set)
    alpha = None
    if raters.row_count:
        alpha = compute_intervals({"alpha": raters.sample_alpha()})["alpha"].to_dict()
    if test_partition:
        test_sets = [test_partition.evaluation_set] * SIMULATION_COUNT
    else:
        test_sets = _split_folds(partition)
    metric = evaluation_set.primary_metric
    return {
        "kind": evaluation_set.kind,
        "rows": len(partition.examples),
        "groups": evaluation_set.bootstrap.group_count,
        "labels": {str(label): counts[index] for index, label in enumerate(evaluation_set.labels)},
        "no_majority": int((~evaluation_set.has_gold).sum()),
        "raters": raters.names,
        "rater_alpha": alpha,
        "metric": metric,
        "length_alone": _evaluate_length_baseline(partition).to_dict(),
        "margin": {
            "test": _simulate_margin(test_sets, metric),
            "all": _simulate_margin([evaluation_set] * SIMULATION_COUNT, metric),
        },
    }


def _evaluate_length_baseline(partition: RubricPartition) -> Interval:
    evaluation_set, predictions = partition.evaluation_set, _predict_from_length(partition)
    if predictions is None:
        return Interval(reason="no row has a majority")
    intervals = compute_intervals(evaluation_set.sample_agreement(predictions))
    return intervals[evaluation_set.primary_metric]


def _predict_from_length(partition: RubricPartition) -> Predictions | None:
    evaluation_set = partition.evaluation_set
    has_gold = evaluation_set.has_gold
    if evaluation_set.kind != "choice" or not has_gold.any():
        return predict_baseline(partition, "longer response")
    # The classes of a choice are unordered, so sort them by their mean response length.
    lengths = np.array([len(example.item.responses[0]) for example in partition.examples])
    classes = evaluation_set.to_class_indices(evaluation_set.gold[has_gold])
    mean_lengths = np.bincount(classes, lengths[has_gold]) / np.maximum(np.bincount(classes), 1)
    sorted_classes = classes[np.argsort(mean_lengths[classes], kind="stable")]
    ranks = np.searchsorted(np.sort(lengths), lengths)
    codes = sorted_classes[ranks * len(classes) // len(lengths)]
    return Predictions.from_codes(codes.astype(float))


def _split_folds(partition: RubricPartition) -> list[EvaluationSet]:
    codes: dict[str, int] = {}
    groups = np.array([codes.setdefault(row.item.group, len(codes)) for row in partition.examples])
    return [
        partition.evaluation_set.take(groups % SIMULATION_COUNT == fold)
        for fold in range(SIMULATION_COUNT)
    ]


def _simulate_margin(evaluation_sets: Sequence[EvaluationSet], metric: str) -> float | None:
    """Return the mean half-width of the 95% interval of `metric` for a simulated judge."""
    rng = np.random.default_rng(0)
    margins = []
    for evaluation_set in evaluation_sets:
        if not evaluation_set.has_gold.any():
            continue
        scored = evaluation_set.take(evaluation_set.has_gold)
        copies_gold = rng.random(len(scored.gold)) < SIMULATED_AGREEMENT
        codes = np.where(copies_gold, scored.gold, rng.permutation(scored.gold))
        interval = compute_intervals(scored.sample_agreement(Predictions.from_codes(codes)))[metric]
        if interval.low is not None and interval.high is not None:
            margins.append((interval.high - interval.low) / 2)
    return float(np.mean(margins)) if margins else None
