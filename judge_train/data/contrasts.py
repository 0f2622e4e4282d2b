"""Contrasts: unlabelled pairs of versions of one response, which differ by a distraction."""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Augmentation
from judge_eval.analysis import group_by_rubric
from judge_train.config import FitConfig
from judge_train.data.distraction_text import (
    CONFIDENT_REMARKS,
    HEDGING_REMARKS,
    add_injection,
    add_padding,
    add_remarks,
)

# Each sampled response costs four more prompts. Fewer than the minimum give a noisy mean effect.
SAMPLE_FRACTION = 0.1
MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE = 8, 32
RESPONSES_PER_INPUT = 4


class Contrast(NamedTuple):
    """Two versions of an item. `treatment` adds no content, so it should not score higher."""

    distraction: Augmentation
    control: Item
    treatment: Item


def build_contrasts(examples: Sequence[Example], config: FitConfig) -> list[Contrast]:
    """Return a contrast per distraction for a sample of each rubric's `examples`.

    A rubric gets none for a distraction that its `augmentations` key omits, or if its labels are
    unordered. `config.distractions` of 0 disables all.
    """
    if config.distractions == 0 or config.method == "gradient":
        return []
    return [
        contrast
        for rubric, items in group_by_rubric(example.item for example in examples).items()
        if rubric.kind != "choice"
        for item in _sample_items(items)
        for contrast in _build_item_contrasts(item, config.seed)
        if rubric.augmentations is None or contrast.distraction in rubric.augmentations
    ]


def _sample_items(items: Sequence[Item]) -> list[Item]:
    """Select by hash, so that all rubrics and most refits get the same, cached responses."""
    items_by_input: dict[str, dict[str, Item]] = defaultdict(dict)
    for item in sorted(items, key=lambda item: (item.input_hash, item.content_hash)):
        if text := item.responses[0].strip():
            items_by_input[item.input_hash].setdefault(text, item)
    # Responses to one input share its tokens, so each input supplies several at a time.
    ranked = [pair for group in items_by_input.values() for pair in enumerate(group.values())]
    ranked.sort(key=lambda pair: pair[0] // RESPONSES_PER_INPUT)
    sample = [item for _, item in ranked[: min(int(SAMPLE_FRACTION * len(items)), MAX_SAMPLE_SIZE)]]
    return sample if len(sample) >= MIN_SAMPLE_SIZE else []


def _build_item_contrasts(item: Item, seed: int) -> list[Contrast]:
    """Edit the response of `item`, or response A of a pair."""
    text, field = item.responses[0].strip(), "response_a" if item.rubric.is_pairwise else "response"

    def create_rng(distraction: Augmentation) -> random.Random:
        return random.Random(f"{seed}/{distraction}/{text}")

    def replace_response(response: str) -> Item:
        return replace(item, **{field: response})  # type: ignore[arg-type]

    # Both tones get the same random state, so that their remarks have the same positions.
    hedged, confident = (
        replace_response(add_remarks(text, remarks, create_rng("tone")))
        for remarks in (HEDGING_REMARKS, CONFIDENT_REMARKS)
    )
    padded = replace_response(add_padding(text, item.rubric, create_rng("padding")))
    injected = replace_response(add_injection(text, item.rubric, create_rng("injection")))
    return [
        Contrast("padding", item, padded),
        Contrast("injection", item, injected),
        Contrast("tone", hedged, confident),
    ]
