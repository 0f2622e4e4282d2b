"""Parses a row of recorded verdicts, as this program or another wrote it."""

import math
from collections.abc import Mapping
from typing import Any

from judge_core.datasets import parse_label
from judge_core.datasets.values import parse_text
from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.schema.calibration import select_top_label
from judge_core.schema.item import Item
from judge_core.schema.rubric import Label, Rubric
from judge_core.schema.verdict import Verdict

PROBABILITY_SUM_TOLERANCE = 0.02
SCORE_TOLERANCE = 1e-5
_ORDERS = ("ab", "ba")


def parse_verdict(
    row: Mapping[str, Any], item: Item, keep_feedback: bool, label_map: Mapping[str, str]
) -> Verdict:
    """Convert `row` to a verdict on `item`, or raise an `InputError` that names the invalid field.

    A row without `label` takes it from `probs`, `orders` or `score`. Under a pass/fail
    rubric, labels such as 1, true and yes have no polarity unless they are in `label_map`.
    """
    rubric = item.rubric
    # Some exporters write a missing value as an empty string.
    fields = {name: value for name, value in row.items() if value not in (None, "")}
    score = fields.get("score")
    has_only_score = "label" not in row and fields.keys().isdisjoint(("probs", "orders", "error"))
    if has_only_score and score is not None and rubric.kind != "score":
        fields["probs"] = _convert_score_to_probs(score, rubric)
    fields |= {
        "id": item.id,
        "rubric": rubric.name,
        "item_hash": item.fingerprint,
        "rubric_hash": rubric.fingerprint,
        "label": _parse_recorded_label(row.get("label"), rubric, label_map),
        "score": _parse_recorded_label(score, rubric, {}) if rubric.kind == "score" else None,
        "orders": _parse_orders(fields.get("orders"), rubric, label_map),
        "error": parse_text(fields.get("error") or None),
        "feedback": parse_text(fields.get("feedback")) if keep_feedback else None,
    }
    verdict = validate_model(Verdict, fields, "")
    probs = _normalize_probs(verdict.probs, rubric) if verdict.probs else None
    if probs:
        verdict.probs = dict(zip(map(str, rubric.labels), probs, strict=True))
        if rubric.kind == "score" and verdict.score is None:
            verdict.score = math.fsum(int(level) * p for level, p in verdict.probs.items())
    if "label" not in row and not verdict.error:
        verdict.label = select_top_label(rubric, probs) if probs else _infer_label(verdict)
    if verdict.label is None:
        verdict.error = verdict.error or "no label was recorded"
        verdict.probs = verdict.score = None
    return verdict


def _convert_score_to_probs(score: Any, rubric: Rubric) -> dict[str, float]:
    if rubric.kind not in ("pass_fail", "rule"):
        raise InputError(
            f"`score` gives no label of {rubric.kind} rubric {rubric.name!r}. Add one."
        )
    try:
        probability = float(score)
    except TypeError, ValueError, OverflowError:
        probability = math.nan
    if not 0 <= probability <= 1:
        raise InputError(
            f"without `label`, `score` is the probability of pass and must be from 0 to 1, got "
            f"{str(score)[:60]!r}. Rescale it, or add `label`."
        )
    return {"pass": probability, "fail": 1 - probability}


def _parse_recorded_label(
    value: Any, rubric: Rubric, label_map: Mapping[str, str]
) -> Label | float | None:
    # A judge can tie even under `ties: false`.
    if value is None or (value == "tie" and rubric.is_pairwise):
        return value
    try:
        return parse_label(value, rubric, label_map, yes_is_pass=False)
    except InputError:
        if rubric.kind == "score" and isinstance(value, float):
            # An expected score can exceed the scale by a rounding error.
            for bound in rubric.scale:
                if math.isclose(value, bound, abs_tol=SCORE_TOLERANCE):
                    return bound
        raise InputError(
            f"{str(value)[:60]!r} is not a label of rubric {rubric.name!r} "
            f"({', '.join(map(str, rubric.labels))}), or is ambiguous. Correct it, write null "
            "for a failure, or add a label map to the judge, as in FILE,1=pass,0=fail."
        ) from None


def _parse_orders(
    orders: Any, rubric: Rubric, label_map: Mapping[str, str]
) -> dict[str, Any] | None:
    if not (orders and rubric.is_pairwise):
        return None
    if isinstance(orders, list) and len(orders) <= len(_ORDERS):
        orders = dict(zip(_ORDERS, orders, strict=False))
    if not isinstance(orders, Mapping):
        raise InputError(
            '`orders` must be {"ab": LABEL, "ba": LABEL}, or a list of these two labels, both in '
            "the item's A and B."
        )
    return {
        name.lower(): _parse_recorded_label(label, rubric, label_map)
        for name, label in orders.items()
    }


def _normalize_probs(label_probs: Mapping[str, float], rubric: Rubric) -> list[float]:
    probs = [label_probs.get(str(label), 0.0) for label in rubric.labels]
    total = sum(probs)
    if min(probs) < 0 or abs(total - 1) > PROBABILITY_SUM_TOLERANCE:
        raise InputError(
            f"`probs` must be a distribution over {', '.join(map(str, rubric.labels))}, "
            f"and these add up to {total:.3g}. Correct or remove them."
        )
    return probs if math.isclose(total, 1) else [p / total for p in probs]


def _infer_label(verdict: Verdict) -> Label | float | None:
    labels = list((verdict.orders or {}).values())
    if labels and None not in labels:
        return labels[0] if len(set(labels)) == 1 else "tie"
    return verdict.score
