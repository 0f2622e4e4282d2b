"""Constrain a head so that distractions do not raise its scores, unless the labels require it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from judge_core.schema.item import Example
from judge_eval.scale import LabelScale
from judge_train.closed_form.features import Features
from judge_train.closed_form.regression import (
    RubricHead,
    compute_feature_scale,
    compute_logits,
    compute_probs,
    fit_rubric_head,
)
from judge_train.data.contrasts import Contrast

# The fraction by which all constraints together may raise the cross-validated error.
MAX_ERROR_INCREASE = 0.04
# A distraction's direction then explains a fifth of the label variance. The error alone misses
# such a rubric, because a constrained head learns the training rows' own phrases instead.
MAX_LABEL_CORRELATION = 0.45


def constrain_head(
    head: RubricHead,
    examples: Sequence[Example],
    features: Features,
    layer_count: int,
    prior: np.ndarray | None,
    contrasts: Sequence[Contrast],
) -> tuple[RubricHead, dict[str, Any]]:
    """Refit `head` orthogonally to the mean effect of each distraction that it rewards.

    A distraction that the head penalises stays unconstrained, since the rubric may forbid it.

    Args:
        head: The unconstrained head of one rubric.
        examples: The rows that it was fitted on.
        features: The hidden states of `examples` and `contrasts`.
        layer_count: The depth that the head reads.
        prior: The `prior_weight` that it was fitted with.
        contrasts: Those of other rubrics are ignored.

    Returns:
        The head, and by distraction its `gain` and whether that was `removed`.
    """
    rubric, source_count = examples[0].item.rubric, len(head.weight)
    is_pointwise, scale = features.renderer.is_pointwise(rubric), LabelScale(rubric)
    # Each array has shape (2, prompts, sources, hidden size): the control, then the treatment.
    contrast_states: dict[str, list[np.ndarray]] = defaultdict(list)
    for distraction, *versions in contrasts:
        if versions[0].rubric == rubric:
            pair = features.stack_states(versions, layer_count, pooled=True)
            contrast_states[distraction].append(pair)
    if not contrast_states:
        return head, {}
    states = features.stack_states([row.item for row in examples], layer_count, pooled=True)
    label_values = scale.normalize_values(np.array(list(map(scale.encode_label, rubric.labels))))
    targets = np.array([row.target_probs for row in examples]) @ label_values
    # A response's mean state shows its style best. A joint prompt has only the last token's.
    style_source = 0 if rubric.is_pairwise and not is_pointwise else 1

    def compute_gain(name: str) -> float:
        control_probs, treatment_probs = (
            compute_probs(rubric, compute_logits(version, head.weight), is_pointwise)
            for version in np.stack(contrast_states[name], axis=1)[..., :source_count, :]
        )
        return float((treatment_probs - control_probs).mean(axis=0) @ label_values)

    max_error = head.relative_error * (1 + MAX_ERROR_INCREASE)
    directions: list[np.ndarray] = []
    record: dict[str, Any] = {}
    # One constraint can raise another distraction's gain, so gains are recomputed after each.
    while gains := {name: compute_gain(name) for name in contrast_states if name not in record}:
        name = max(gains, key=gains.__getitem__)
        record[name] = {"gain": gains[name], "removed": False}
        if gains[name] <= 0:
            continue
        control, treatment = np.mean(contrast_states[name], axis=0, dtype=np.float64)
        effect = treatment - control
        correlation = _compute_correlation(
            states[:, :, style_source], effect[0, style_source], targets
        )
        if correlation > MAX_LABEL_CORRELATION:
            continue
        new_directions = [*directions, *effect[:, :source_count]]
        candidate = fit_rubric_head(
            examples,
            states[:, :, :source_count],
            is_pointwise,
            prior,
            null_directions=np.array(new_directions),
        )
        if candidate.relative_error <= max_error:
            head, directions, record[name]["removed"] = candidate, new_directions, True
    return head, record


def _compute_correlation(states: np.ndarray, direction: np.ndarray, targets: np.ndarray) -> float:
    """Correlate `targets` with the projection of standardised `states` on `direction`.

    `states` has shape (rows, prompts, hidden size). A pair's second prompt is subtracted.
    """
    inputs = states.reshape(-1, len(direction)).astype(np.float64)
    projections = (inputs @ (direction * compute_feature_scale(inputs, 1) ** 2)).reshape(
        len(states), -1
    )
    values = projections[:, 0] - projections[:, 1:].sum(axis=1)
    return float(np.corrcoef(values, targets)[0, 1]) if np.ptp(values) and np.ptp(targets) else 0.0
