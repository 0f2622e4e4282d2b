"""Data augmentation for the training split: derived pairs and reference dropout."""

import random
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from judge_core.filesystem import hash_json
from judge_core.schema.item import Example
from judge_core.schema.rubric import Augmentation, Rubric

DEFAULT_REFERENCE_DROPOUT = 0.15
MIN_SCORE_GAP = 0.2
"""The fraction of the scale by which two scores must differ to count as a preference."""
PAIRS_PER_SCORED_ROW = 0.25
"""A pair trains in both orders, so derived prompts are at most half of the scored prompts."""


def is_augmentation_allowed(
    augmentation: Augmentation, rubric: Rubric, fraction: float | None
) -> bool:
    """Return whether the user declared that `augmentation` preserves the labels of `rubric`.

    No edit of a row is label-preserving under every rubric, so none is applied by default.

    Args:
        augmentation: The name of the augmentation.
        rubric: Its `augmentations` key decides, if it is set.
        fraction: The augmentation's config value. If set, it enables all other rubrics.
    """
    if rubric.augmentations is None:
        return fraction is not None
    return augmentation in rubric.augmentations


def drop_references(
    examples: Sequence[Example], fraction: float | None, seed: int
) -> list[Example]:
    """Remove the reference from about `fraction` of the inputs, under the rubrics that allow it.

    The choice is seeded by the input, so its rows still share a prefix and are the same in every
    fold. Their critiques are removed too, because a critique may cite the reference.
    """
    rate = DEFAULT_REFERENCE_DROPOUT if fraction is None else fraction
    return [
        replace(example, item=replace(example.item, reference=()), feedback=None)
        if example.item.reference
        and is_augmentation_allowed("reference_dropout", example.item.rubric, fraction)
        and random.Random(f"{seed}/{example.item.input_hash}").random() < rate
        else example
        for example in examples
    ]


def derive_pairs(examples: Sequence[Example], seed: int) -> list[Example]:
    """Return pairwise rows made from differently scored responses to the same input.

    A score rubric NAME yields the rubric `NAME-pair`, which asks which response scores higher, so
    the derived labels are true by definition. A pair keeps its input's group.
    """
    scored = [
        example
        for example in examples
        if example.item.rubric.kind == "score" and not example.item.is_few_shot_example
    ]
    rows_by_input: dict[tuple[Rubric, Hashable], dict[str | None, list[Example]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for example in scored:
        item = example.item
        input_key = item.group, item.input, item.context, item.reference, item.variables
        rows_by_input[item.rubric, input_key][item.response].append(example)
    pair_rubrics = {rubric: _make_pair_rubric(rubric) for rubric in {k[0] for k in rows_by_input}}
    labelled_pairs = {
        (example.item.rubric, example.item.row_hash)
        for example in examples
        if example.item.rubric.is_pairwise
    }
    rng = random.Random(seed)
    pairs = [
        pair if rng.random() < 0.5 else pair.swap_responses()
        for (rubric, _), rows_by_response in rows_by_input.items()
        for pair in _sample_pairs(list(rows_by_response.values()), pair_rubrics[rubric], rng)
        if (pair.item.rubric, pair.item.row_hash) not in labelled_pairs
    ]
    max_count = max(1, round(PAIRS_PER_SCORED_ROW * len(scored)))
    return pairs if len(pairs) <= max_count else rng.sample(pairs, max_count)


def _make_pair_rubric(rubric: Rubric) -> Rubric:
    criteria = f"Which response would score higher on this? {rubric.criteria}"
    if top_level := rubric.levels.get(str(rubric.scale[1])):
        criteria += f" The top score means: {top_level}"
    return Rubric(
        name=f"{rubric.name}-pair",
        kind="pairwise",
        criteria=criteria,
        ties=False,
        augmentations=rubric.augmentations,
    )


def _compute_normalized_score(rows: Sequence[Example]) -> float:
    """Return the mean score of one response's `rows`, scaled to [0, 1]."""
    low, high = rows[0].item.rubric.scale
    return (fmean(row.gold_label for row in rows) - low) / (high - low)


def _sample_pairs(
    responses: list[list[Example]], rubric: Rubric, rng: random.Random
) -> Iterator[Example]:
    """Pair each response with one lower-scored response, so that the count grows linearly."""
    responses = sorted(responses, key=_compute_normalized_score)
    scores = [_compute_normalized_score(rows) for rows in responses]
    for winner_rows, score in zip(responses, scores, strict=True):
        if not (lower_count := bisect_right(scores, score - MIN_SCORE_GAP + 1e-9)):
            continue
        loser_rows = responses[rng.randrange(lower_count)]
        winner, loser = winner_rows[0].item, loser_rows[0].item
        item = replace(
            winner,
            id=f"pair-{hash_json([winner.key, loser.key])}",
            rubric=rubric,
            response=None,
            response_a=winner.response,
            response_b=loser.response,
            system=None,
            system_a=winner.system,
            system_b=loser.system,
        )
        is_model_labelled = any(row.label_source == "model" for row in winner_rows + loser_rows)
        yield Example(
            item=item,
            label="A",
            label_source="model" if is_model_labelled else "human",
            location=winner_rows[0].location,
        )
