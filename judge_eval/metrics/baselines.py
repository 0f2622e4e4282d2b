"""Trivial baselines that a useful judge must beat."""

from collections.abc import Callable

import numpy as np

from judge_eval.metrics.bootstrap import Array
from judge_eval.metrics.evaluation_set import Predictions
from judge_eval.metrics.partitions import RubricPartition


def _predict_majority_class(partition: RubricPartition) -> Array | None:
    evaluation_set = partition.evaluation_set
    classes = evaluation_set.to_class_indices(evaluation_set.gold[evaluation_set.has_gold])
    label = evaluation_set.labels[np.bincount(classes, minlength=1).argmax()]
    return np.full(len(evaluation_set.gold), evaluation_set.encode_label(label))


def _predict_from_length(partition: RubricPartition) -> Array | None:
    """Prefer the longer response of a pair, or map a length quantile to the label quantile."""
    evaluation_set = partition.evaluation_set
    lengths = np.array([list(map(len, example.item.responses)) for example in partition.examples])
    if evaluation_set.kind == "pairwise":
        codes = np.array([evaluation_set.encode_label(label) for label in ("B", "tie", "A")])
        return codes[np.sign(lengths[:, 0] - lengths[:, 1]) + 1]
    if evaluation_set.kind == "choice" or not evaluation_set.has_gold.any():
        return None
    gold = np.sort(evaluation_set.gold[evaluation_set.has_gold])
    worst_to_best = gold if evaluation_set.is_score else gold[::-1]
    length_ranks = np.searchsorted(np.sort(lengths[:, 0]), lengths[:, 0])
    return worst_to_best[length_ranks * len(gold) // len(length_ranks)]


def _predict_reference_match(partition: RubricPartition) -> Array | None:
    evaluation_set = partition.evaluation_set
    items = [example.item for example in partition.examples]
    if evaluation_set.kind != "pass_fail" or not all(item.reference for item in items):
        return None
    matches = [
        any(reference.lower() in item.responses[0].lower() for reference in item.reference)
        for item in items
    ]
    return np.where(matches, *map(evaluation_set.encode_label, ("pass", "fail")))


BASELINES: dict[str, Callable[[RubricPartition], Array | None]] = {
    "commonest label": _predict_majority_class,
    "longer response": _predict_from_length,
    "contains a reference": _predict_reference_match,
}
"""The baselines, by their keys in report.json."""
BASELINE_TITLES = {
    "commonest label": "majority-class baseline",
    "longer response": "length baseline",
    "contains a reference": "reference-match baseline",
}


def predict_baseline(partition: RubricPartition, name: str) -> Predictions | None:
    """Return the predictions of baseline `name`, or None if it does not apply to `partition`."""
    codes = BASELINES[name](partition)
    return None if codes is None else Predictions.from_codes(codes)
