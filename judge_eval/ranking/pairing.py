"""Pair the outputs of systems for comparison."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from judge_core.errors import InputError
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric
from judge_eval.analysis import get_systems
from judge_eval.metrics.bootstrap import Array
from judge_eval.ranking.bradley_terry import Comparisons

MAX_SYSTEMS = 500
MAX_COMPARISONS = 5_000_000


def list_system_names(items: Sequence[Item]) -> list[str]:
    """Return the sorted system names of `items`. Raise InputError if they cannot be ranked."""
    names: set[str] = set()
    for item in items:
        if not all(systems := get_systems(item)):
            fields = "`system_a` and `system_b`" if item.rubric.is_pairwise else "`system`"
            raise InputError(
                f"Row {item.id!r} has no system name. Set {fields} on every row, or map the "
                "column with --column."
            )
        names.update(map(str, systems))
    if not 2 <= len(names) <= MAX_SYSTEMS:
        raise InputError(
            f"A ranking needs 2 to {MAX_SYSTEMS} systems, got {len(names):,}. "
            "Check the system column."
        )
    return sorted(names)


def schedule_pairs(
    outputs: Sequence[Item], rubric: Rubric, pairs_per_input: int | None = None, seed: int = 0
) -> list[Item]:
    """Pair the n `outputs` of each input along a random chain, under the pairwise `rubric`.

    `pairs_per_input` defaults to n - 1. Every system is compared on every input, which cancels
    input difficulty, and against random opponents, so the win rates are unbiased.
    """
    list_system_names(outputs)
    rng = random.Random(seed)
    pairs = []
    for indices in _group_by_input(outputs):
        chain = rng.sample([outputs[index] for index in indices], len(indices))
        pairs += [
            replace(
                first,
                id=f"{first.id} vs {second.id}",
                rubric=rubric,
                extra={},
                response=None,
                response_a=first.response,
                response_b=second.response,
                system=None,
                system_a=first.system,
                system_b=second.system,
            )
            for first, second in islice(_iter_chain_pairs(chain), pairs_per_input or len(chain) - 1)
        ]
    return pairs


def build_comparisons(items: Sequence[Item], values: Array, names: Sequence[str]) -> Comparisons:
    """Return the comparisons between the systems `names` that `items` imply.

    For pairs, `values` are the outcomes. For single responses, the higher value wins on each input.
    """
    system_indices = {name: index for index, name in enumerate(names)}
    systems = np.array(
        [[system_indices[str(name)] for name in get_systems(item)] for item in items]
    )
    lengths = np.array([[len(text) for text in item.responses] for item in items])
    groups = np.unique([item.group for item in items], return_inverse=True)[1]
    if not items[0].rubric.is_pairwise:
        indices_by_input = _group_by_input(items)
        count = sum(math.comb(len(indices), 2) for indices in indices_by_input)
        if count > MAX_COMPARISONS:
            raise InputError(
                f"These outputs make {count:,} comparisons; the limit is {MAX_COMPARISONS:,}. "
                "Rank fewer systems, or use a sample of the inputs."
            )
        pairs = np.concatenate(
            [
                np.array(indices)[np.c_[np.triu_indices(len(indices), 1)]]
                for indices in indices_by_input
            ]
        )
        systems, lengths, groups = systems[pairs, 0], lengths[pairs, 0], groups[pairs[:, 0]]
        values = (1 + np.sign(values[pairs[:, 0]] - values[pairs[:, 1]])) / 2
    comparisons = Comparisons(
        systems[:, 0], systems[:, 1], values, lengths[:, 0], lengths[:, 1], groups
    )
    return comparisons.take(comparisons.system_a != comparisons.system_b)


def _group_by_input(outputs: Sequence[Item]) -> list[list[int]]:
    indices_by_input = defaultdict(list)
    for index, output in enumerate(outputs):
        indices_by_input[output.group, output.input_hash].append(index)
    max_count = max(map(len, indices_by_input.values()))
    if not 2 <= max_count <= MAX_SYSTEMS:
        raise InputError(
            "Outputs are compared when they share their input, context and group. The largest "
            f"such set must have 2 to {MAX_SYSTEMS} outputs, got {max_count:,}. Check the columns."
        )
    return list(indices_by_input.values())


def _iter_chain_pairs(chain: Sequence[Item]) -> Iterator[tuple[Item, Item]]:
    """Yield the pairs of different systems in `chain`, by increasing distance."""
    for distance in range(1, len(chain)):
        for first, second in zip(chain, chain[distance:], strict=False):
            if first.system != second.system:
                yield first, second
