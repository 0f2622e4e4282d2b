"""The rows on which a judge disagrees with the gold label, with both sides' feedback."""

from collections.abc import Mapping, Sequence

import numpy as np

from judge_eval.display import truncate_text
from judge_eval.metrics.bootstrap import Array
from judge_eval.metrics.partitions import PartitionSet, RubricPartition
from judge_eval.report.schema import JsonObject

MAX_ROWS = 1000
MAX_TEXT_LENGTH = 1500
MIN_SCORE_ERROR = 0.25
"""The fraction of the scale from which a score error is a disagreement: 1 point on 1 to 5."""


def collect_disagreements(partitions: PartitionSet, judge_names: Sequence[str]) -> JsonObject:
    """Return the total count and each judge's most severe rows, sorted for `judge_names[0]`."""
    by_key = partitions.by_key
    locations = [(key, row) for key in by_key for row in range(len(by_key[key].examples))]
    severity = np.hstack(
        [[_compute_severity(p, name) for name in judge_names] for p in by_key.values()]
    )
    # Select by per-judge rank, so that every judge's most severe rows are included.
    ranks = np.argsort(np.argsort(-severity, kind="stable"), kind="stable")
    candidates = np.flatnonzero(severity.any(0))
    min_ranks = np.where(severity > 0, ranks, len(locations)).min(0)[candidates]
    selected = candidates[np.argsort(min_ranks, kind="stable")[:MAX_ROWS]]
    rows = []
    for index in selected[np.argsort(-severity[0, selected], kind="stable")]:
        key, row = locations[index]
        severity_by_judge = dict(zip(judge_names, severity[:, index], strict=True))
        rows.append(_serialize_row(by_key[key], key, row, severity_by_judge))
    return {"total": len(candidates), "rows": rows}


def _compute_severity(partition: RubricPartition, name: str) -> Array:
    """Return 0 for agreement, least for missing verdicts, most for confident or large errors."""
    evaluation_set, predictions = partition.evaluation_set, partition.predictions[name]
    if evaluation_set.is_score:
        scale_range = int(evaluation_set.labels[-1]) - int(evaluation_set.labels[0])
        errors = evaluation_set.compute_row_metric(predictions) / scale_range
        severity = np.where(errors >= MIN_SCORE_ERROR - 1e-9, errors, 0)
    else:
        confidence = np.nan_to_num(predictions.confidence, nan=0.5)
        severity = ~evaluation_set.is_correct(predictions) * (confidence + 0.02)
    return np.where(predictions.is_answered, severity, 0.01) * evaluation_set.has_gold


def _serialize_row(
    partition: RubricPartition, key: str, row: int, severity_by_judge: Mapping[str, float]
) -> JsonObject:
    example = partition.examples[row]
    item = example.item
    texts = {
        "Criteria": item.rubric.criteria if item.rubric.name != key else None,
        "Input": item.input_text or None,
        "Context": "\n\n".join(item.context) or None,
        "Reference": "\n\n".join(item.reference) or None,
        "Response": item.response,
        "Response A": item.response_a,
        "Response B": item.response_b,
    }
    judges = {}
    for name, verdicts in partition.verdicts.items():
        verdict = verdicts[row]
        judges[name] = {
            "label": verdict.label,
            "score": verdict.score,
            "confidence": verdict.confidence,
            "differs": bool(severity_by_judge[name]),
            "feedback": truncate_text(verdict.error or verdict.feedback or "", MAX_TEXT_LENGTH),
        }
    return {
        "id": item.id,
        "rubric": key,
        "texts": {
            title: truncate_text(text, MAX_TEXT_LENGTH)
            for title, text in texts.items()
            if text is not None
        },
        "gold": example.gold_label,
        "votes": dict(example.labels),
        "feedback": truncate_text(example.feedback or "", MAX_TEXT_LENGTH),
        "feedback_source": example.feedback_source,
        "judges": judges,
    }
