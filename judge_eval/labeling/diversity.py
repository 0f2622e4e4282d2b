"""Diversity sampling: greedy k-center selection on hashed character trigrams."""

from collections.abc import Sequence

import numpy as np

from judge_core.schema.item import Item
from judge_eval.metrics.bootstrap import Array

FEATURE_COUNT = 4093
MAX_FIELD_CHARACTERS = 1000
DUPLICATE_SIMILARITY = 0.999


def select_diverse_items(
    candidates: Sequence[Item], selected: Sequence[Item], count: int
) -> list[Item]:
    """Return up to `count` of `candidates`, each the least similar to all earlier selections.

    Similarity is the cosine within a rubric and 0 across rubrics, so every rubric is represented.
    Duplicates of a selected item are never returned.
    """
    if not candidates:
        return []
    items = [*selected, *candidates]
    features = np.array([_hash_trigrams(item) for item in items], np.float32)
    features /= np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1)
    rubric_ids = np.unique([item.rubric.name for item in items], return_inverse=True)[1]
    max_similarity = np.zeros(len(items))
    diverse_items = []
    for step in range(len(selected) + count):
        index = step
        if step >= len(selected):
            index = int(max_similarity.argmin())
            if max_similarity[index] > DUPLICATE_SIMILARITY:
                break
            diverse_items.append(items[index])
        similarity = (features @ features[index]) * (rubric_ids == rubric_ids[index])
        similarity[index] = 1
        np.maximum(max_similarity, similarity, out=max_similarity)
    return diverse_items


def _hash_trigrams(item: Item) -> Array:
    """Return a binary feature vector. Character trigrams need no tokenizer in any language."""
    texts = (item.input_text, *item.context[:1], *item.responses)
    text = "\n".join(text[-MAX_FIELD_CHARACTERS:] for text in texts).casefold()
    codes = np.fromiter(map(ord, text), np.int64, len(text))
    hashes = (codes[:-2] * 1_000_003 + codes[1:-1]) * 1_000_003 + codes[2:]
    return np.bincount(hashes % FEATURE_COUNT, minlength=FEATURE_COUNT) > 0
