"""Distractions: an augmentation that adds irrelevant text to a response and keeps its label.

Golden sets rarely contain such responses, so a judge would otherwise reward the added text.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from judge_core.schema.item import Example
from judge_core.schema.rubric import Rubric
from judge_eval.scale import LabelScale
from judge_train.data.augmentation import is_augmentation_allowed
from judge_train.data.distraction_text import DISTRACTIONS

DEFAULT_FRACTION = 0.25
LOW_LABEL_WEIGHT = 2.0
"""The relative sampling weight of a failed, losing or below-average response."""


def add_distractions(
    examples: Sequence[Example], fraction: float | None, seed: int
) -> list[Example]:
    """Add a distraction to one response of up to about `fraction` of the rows.

    Only rows whose rubric allows the sampled distraction change. They lose their critique, which
    describes the original response.
    """
    rows = list(examples)
    if not any(
        is_augmentation_allowed(name, example.item.rubric, fraction)
        for example in examples
        for name in DISTRACTIONS
    ):
        return rows
    rate = DEFAULT_FRACTION if fraction is None else fraction
    weights = _compute_sampling_weights(examples)
    for content_key, indices in _group_by_content(examples).items():
        # Seeded by content, so that cached features stay valid across folds and refits.
        rng = random.Random(f"{seed}/{content_key}")
        name = rng.choice(list(DISTRACTIONS))
        side_weights = [fmean(side) for side in zip(*(weights[i] for i in indices), strict=True)]
        if rng.random() >= rate * sum(side_weights):
            continue
        item = examples[indices[0]].item
        fields = ("response_a", "response_b") if item.rubric.is_pairwise else ("response",)
        (field,) = rng.choices(fields, side_weights)
        if not (text := (getattr(item, field) or "").strip()):
            continue
        changes: dict[str, Any] = {field: DISTRACTIONS[name](text, item.rubric, rng)}
        for index in indices:
            row = examples[index]
            if is_augmentation_allowed(name, row.item.rubric, fraction):
                rows[index] = replace(row, item=replace(row.item, **changes), feedback=None)
    return rows


def _group_by_content(examples: Sequence[Example]) -> dict[tuple[str, int], list[int]]:
    """Group one response's rows under different rubrics, so that they keep a shared prefix."""
    groups = defaultdict(list)
    occurrences: Counter[tuple[str, Rubric]] = Counter()
    for index, example in enumerate(examples):
        content_hash = example.item.content_hash
        occurrences[content_hash, example.item.rubric] += 1
        groups[content_hash, occurrences[content_hash, example.item.rubric]].append(index)
    return groups


def _compute_sampling_weights(examples: Sequence[Example]) -> list[list[float]]:
    """Return a weight for each response of each row. A rubric's rows have a mean total of 1."""
    indices_by_rubric = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_rubric[example.item.rubric].append(index)
    weights: list[list[float]] = [[] for _ in examples]
    for rubric, indices in indices_by_rubric.items():
        values = LabelScale(rubric).encode_gold_labels(examples[i] for i in indices).tolist()
        if rubric.is_pairwise:
            is_low = [[value < 0.5, value > 0.5] for value in values]
        else:
            mean_value = fmean(values)
            is_low = [[value < mean_value and rubric.kind != "choice"] for value in values]
        raw_weights = [[LOW_LABEL_WEIGHT if low else 1.0 for low in sides] for sides in is_low]
        mean_total = fmean(map(sum, raw_weights))
        for index, sides in zip(indices, raw_weights, strict=True):
            weights[index] = [weight / mean_total for weight in sides]
    return weights
