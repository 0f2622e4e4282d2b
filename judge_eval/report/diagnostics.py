"""Confusion matrices, and reliability, selective prediction and cascade curves."""

from itertools import permutations

import numpy as np

from judge_eval.metrics.bootstrap import Array
from judge_eval.metrics.calibration import compute_reliability_curve
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.partitions import RubricPartition
from judge_eval.report.schema import JsonObject

CURVE_FRACTIONS = np.linspace(0, 1, 21)
Curve = list[dict[str, float]]


def compute_diagnostics(partition: RubricPartition) -> JsonObject:
    """Return the entry of `partition` in the `diagnostics` section of report.json."""
    evaluation_set = partition.evaluation_set
    judges: dict[str, JsonObject] = {}
    for name, predictions in partition.predictions.items():
        judges[name] = {
            "confusion": _compute_confusion_matrix(evaluation_set, predictions),
            "constant_label": partition.find_constant_label(name),
        }
        mask = evaluation_set.has_gold & ~np.isnan(predictions.confidence)
        if mask.any():
            judges[name]["reliability"] = compute_reliability_curve(
                predictions.confidence[mask], evaluation_set.is_correct(predictions)[mask]
            )
            judges[name]["by_coverage"] = _compute_coverage_curve(evaluation_set, predictions, mask)
        if not np.isnan(predictions.escalated).all():
            judges[name]["by_calls"] = _replay_cascade(partition, name)
    cascades = [
        {"first": first, "second": second, "points": _simulate_cascade(partition, first, second)}
        for first, second in permutations(partition.predictions, 2)
        if "reliability" in judges[first] and "by_calls" not in judges[first]
    ]
    return {"metric": evaluation_set.row_metric, "judges": judges, "cascades": cascades}


def _compute_confusion_matrix(
    evaluation_set: EvaluationSet, predictions: Predictions
) -> JsonObject:
    class_count = len(evaluation_set.labels)
    counts = np.zeros((class_count, class_count + 2), dtype=int)
    gold, predicted = (
        evaluation_set.to_class_indices(codes[evaluation_set.has_gold])
        for codes in (evaluation_set.gold, predictions.label)
    )
    np.add.at(counts, (gold, predicted), 1)
    column_names = np.array([*map(str, evaluation_set.labels), "undecided", "no verdict"])
    is_shown = counts.any(0) | (np.arange(class_count + 2) < class_count)
    return {"said": column_names[is_shown].tolist(), "counts": counts[:, is_shown].tolist()}


def _sort_by_descending_confidence(confidence: Array, mask: Array) -> Array:
    # Break ties at random, because the file may be sorted by label.
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(mask))
    return shuffled[np.argsort(-confidence[shuffled], kind="stable")]


def _compute_coverage_curve(
    evaluation_set: EvaluationSet, predictions: Predictions, mask: Array
) -> Curve:
    """Return the row metric on each top fraction of the verdicts by confidence."""
    order = _sort_by_descending_confidence(predictions.confidence, mask)
    values = evaluation_set.compute_row_metric(predictions)[order]
    return [
        {
            "coverage": count / int(evaluation_set.has_gold.sum()),
            "confidence": float(predictions.confidence[order[count - 1]]),
            "value": float(values[:count].mean()),
        }
        for count in np.unique(np.ceil(CURVE_FRACTIONS[2:] * len(order)).astype(int)).tolist()
    ]


def _simulate_cascade(partition: RubricPartition, first: str, second: str) -> Curve:
    """Return the row metric as the least confident rows of `first` are escalated to `second`."""
    evaluation_set = partition.evaluation_set
    return _compute_escalation_curve(
        evaluation_set.compute_row_metric(partition.predictions[first]),
        evaluation_set.compute_row_metric(partition.predictions[second]),
        partition.predictions[first].confidence,
        evaluation_set.has_gold,
        evaluation_set.has_gold,
    )


def _replay_cascade(partition: RubricPartition, name: str) -> Curve:
    """Return the row metric of cascade `name` at each escalation rate up to its actual one."""
    evaluation_set, predictions = partition.evaluation_set, partition.predictions[name]
    details = [verdict.details or {} for verdict in partition.verdicts[name]]
    first_codes = [
        evaluation_set.encode_label(label if label in evaluation_set.labels else None)
        for label in (entry.get("first_label") for entry in details)
    ]
    first_confidence = [
        value if isinstance(value, int | float) else np.nan
        for value in (entry.get("first_confidence") for entry in details)
    ]
    is_escalated = predictions.escalated == 1
    first_values = evaluation_set.compute_row_metric(Predictions.from_codes(np.array(first_codes)))
    final_values = evaluation_set.compute_row_metric(predictions)
    return _compute_escalation_curve(
        np.where(is_escalated, first_values, final_values),
        final_values,
        np.array(first_confidence),
        evaluation_set.has_gold,
        is_escalated,
    )


def _compute_escalation_curve(
    before: Array, after: Array, confidence: Array, has_gold: Array, can_escalate: Array
) -> Curve:
    """Return the mean value as rows switch from `before` to `after`, least confident first."""
    mask = has_gold & ~np.isnan(before + after)
    row_count = int(mask.sum())
    if not row_count:
        return []
    order = _sort_by_descending_confidence(confidence, mask & can_escalate)[::-1]
    totals = before[mask].sum() + np.concatenate([[0], (after - before)[order].cumsum()])
    return [
        {"calls": count / row_count, "value": float(totals[count] / row_count)}
        for count in np.unique(np.round(CURVE_FRACTIONS * len(order)).astype(int)).tolist()
    ]
