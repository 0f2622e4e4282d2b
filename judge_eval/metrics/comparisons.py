"""Paired comparisons with other judges, baselines and raters, excluding training rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from judge_eval.metrics.bootstrap import Interval
from judge_eval.metrics.evaluation_set import Predictions
from judge_eval.metrics.inter_rater import InterRaterAgreement, RaterPair
from judge_eval.metrics.partitions import PartitionSet, RubricPartition
from judge_eval.metrics.registry import METRICS, Statistics, serialize_intervals

POWER_FACTOR = (1.96 + 0.84) / 1.96
"""The effect size, in interval half-widths, that a test detects with 80% power."""
MIN_EFFECT_SIZE = 0.02


def compare_judges(
    partitions: PartitionSet,
    primary_metrics: Mapping[str, str],
    subject: str,
    other: str,
    get_predictions: Callable[[RubricPartition], Predictions | None],
) -> dict[str, dict[str, Any]]:
    """Return the paired comparison of `subject` with `other`, by partition key.

    Args:
        partitions: The rows and the predictions of `subject`.
        primary_metrics: The metric that decides the outcome, by partition key.
        subject: The name of the first judge.
        other: The name of the second judge, whose training rows are also excluded.
        get_predictions: Returns the second judge's predictions, or None to skip a partition.
    """

    def sample_differences(partition: RubricPartition) -> Statistics | None:
        if (other_predictions := get_predictions(partition)) is None:
            return None
        mask = partition.get_comparable_mask(subject, other)
        return partition.evaluation_set.take(mask).sample_differences(
            partition.predictions[subject].take(mask), other_predictions.take(mask)
        )

    return {
        key: summarize_comparison(differences, primary_metrics[key])
        for key, differences in partitions.sample_statistics(sample_differences).items()
    }


def compare_with_raters(
    partitions: PartitionSet, primary_metrics: Mapping[str, str], judge_names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return inter-rater agreement and each judge's comparison with a rater, by partition key.

    Args:
        partitions: The rows and predictions. Partitions without multi-rater rows are skipped.
        primary_metrics: The metric that decides the outcome, by partition key.
        judge_names: The judges to compare with a held-out rater.
    """
    raters = {
        partition: agreement
        for partition in partitions.by_key.values()
        if (
            agreement := InterRaterAgreement(partition.examples, partition.evaluation_set)
        ).row_count
    }

    def sample_rated(
        sample: Callable[[RubricPartition], Statistics | None],
    ) -> dict[str, Statistics]:
        return partitions.sample_statistics(lambda p: sample(p) if p in raters else None)

    def sample_judge(name: str, partition: RubricPartition) -> Statistics:
        mask = partition.get_comparable_mask(name)
        return raters[partition].sample_judge_differences(partition.predictions[name], mask)

    def sample_pair(pair: RaterPair, partition: RubricPartition) -> Statistics | None:
        is_frequent = pair in raters[partition].most_frequent_pairs
        return raters[partition].sample_pair_agreement(pair) if is_frequent else None

    alphas = sample_rated(lambda partition: {"alpha": raters[partition].sample_alpha()})
    leave_one_out = sample_rated(lambda partition: raters[partition].sample_leave_one_out())
    pairs = dict.fromkeys(pair for rater in raters.values() for pair in rater.most_frequent_pairs)
    by_pair = {pair: sample_rated(partial(sample_pair, pair)) for pair in pairs}
    by_judge = {name: sample_rated(partial(sample_judge, name)) for name in judge_names}
    summaries = {}
    for key in alphas:
        members = [raters[partitions.by_key[name]] for name in partitions.means.get(key, [key])]
        row_count = sum(member.row_count for member in members)
        rows_per_vote = row_count / alphas[key]["alpha"].bootstrap.row_count
        summaries[key] = {
            "raters": sorted({name for member in members for name in member.names}),
            "rows": row_count,
            **serialize_intervals(alphas[key]),
            "pairs": [
                {"raters": list(pair), "rows": statistics[key]["alpha"].bootstrap.row_count}
                | serialize_intervals(statistics[key])
                for pair, statistics in by_pair.items()
                if key in statistics
            ],
            "leave_one_out": serialize_intervals(leave_one_out[key]),
            "judges": {
                name: summarize_comparison(differences[key], primary_metrics[key], rows_per_vote)
                for name, differences in by_judge.items()
            },
        }
    return summaries


def summarize_comparison(
    differences: Statistics, metric: str, rows_per_observation: float = 1
) -> dict[str, Any]:
    """Return the JSON form of paired `differences`, with the outcome decided by `metric`."""
    _, bootstrap, terms = differences[metric]
    intervals = serialize_intervals(differences)
    difference = Interval(**intervals[metric])
    sign = difference.sign if METRICS[metric].higher_is_better else -difference.sign
    outcome = ("worse", "not_distinguishable", "better")[sign + 1]
    assert terms is not None
    first_value, second_value = (float(term) if math.isfinite(term) else None for term in terms)
    row_count = round(bootstrap.row_count * rows_per_observation)
    return {
        "outcome": "unknown" if difference.low is None else outcome,
        "metric": metric,
        "ours": first_value,
        "theirs": second_value,
        "rows": row_count,
        "groups": bootstrap.group_count,
        "more_rows": estimate_additional_rows(difference, row_count),
        "differences": intervals,
    }


def estimate_additional_rows(effect: Interval, row_count: int) -> int | None:
    """Return how many rows beyond `row_count` would detect `effect` with 80% power.

    The result is None if the interval is undefined or already excludes zero.
    """
    if effect.value is None or effect.low is None or effect.high is None or effect.sign:
        return None
    half_width = (effect.high - effect.low) / 2
    width_ratio = POWER_FACTOR * half_width / max(abs(effect.value), MIN_EFFECT_SIZE)
    return max(0, round(float(f"{row_count * (width_ratio**2 - 1):.2g}")))
