"""Merges token sequences into prefix trees, so that each shared prefix is computed once."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass
class PrefixTree:
    """Tokens in depth-first order. Token `i` attends to token `j` if `j <= i < subtree_ends[j]`.

    Attributes:
        tokens: The token ids.
        positions: Each token's position in its sequence.
        subtree_ends: For each token, the index after its last descendant.
        sequence_indices: Indices of the input sequences that this tree contains.
        paths: For each of those sequences, the indices of its tokens.
        inherited_length: The number of leading tokens shared with the previous tree's last path.
    """

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    sequence_indices: list[int]
    paths: list[np.ndarray]
    inherited_length: int


class _Branch(NamedTuple):
    sequence_index: int
    tokens: np.ndarray
    prefix_length: int


def build_prefix_trees(
    sequences: Sequence[list[int]],
    token_budget: float,
    first_output_positions: Sequence[int] | None = None,
) -> Iterator[PrefixTree]:
    """Split `sequences` into trees of about `token_budget` new tokens. No sequence is split.

    A tree does not inherit a sequence's tokens from its entry in `first_output_positions` on,
    because their outputs are needed. By default that is the last token.
    """
    output_positions = first_output_positions or [len(sequence) - 1 for sequence in sequences]
    branches: list[_Branch] = []
    previous_tokens = np.empty(0, np.int64)
    tree_size = inherited_length = 0
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        tokens = np.asarray(sequences[index], np.int64)
        prefix_length = get_common_prefix_length(previous_tokens, tokens)
        new_count = len(tokens) - prefix_length
        recomputed_count = prefix_length - output_positions[index]
        should_split = new_count > recomputed_count or tree_size > 2 * max(
            token_budget, len(tokens)
        )
        if branches and new_count and tree_size + new_count > token_budget and should_split:
            yield _assemble_tree(branches, inherited_length, output_positions)
            branches, inherited_length, tree_size, prefix_length = [], prefix_length, 0, 0
        branches.append(_Branch(index, tokens, prefix_length))
        tree_size += new_count
        previous_tokens = tokens
    if branches:
        yield _assemble_tree(branches, inherited_length, output_positions)


def pack_groups(groups: Sequence[Sequence[list[int]]], token_budget: int) -> Iterator[range]:
    """Yield index ranges of `groups` that each form an independent tree of about `token_budget`."""
    packed_sequences: list[list[int]] = []
    start = tree_size = 0
    for index, group in enumerate(groups):
        new_count = _insert_sorted(packed_sequences, group)
        group_size = _insert_sorted([], group)
        # A new tree recomputes the shared prefix, so a short branch stays in the current tree.
        should_split = new_count * 5 > group_size or tree_size > 2 * max(token_budget, group_size)
        if tree_size and new_count and tree_size + new_count > token_budget and should_split:
            yield range(start, index)
            packed_sequences, start, tree_size, new_count = sorted(group), index, 0, group_size
        tree_size += new_count
    if groups:
        yield range(start, len(groups))


def pack_padded(
    groups: Sequence[Sequence[list[int]]], token_budget: int
) -> Iterator[Sequence[int]]:
    """Yield index lists of `groups` that each form a padded batch of about `token_budget`."""
    widths = [max(map(len, group)) for group in groups]
    max_group_size = max(map(len, groups), default=1)
    order = sorted(range(len(groups)), key=lambda index: -widths[index])
    while order:
        group_count = max(1, token_budget // (max_group_size * widths[order[0]]))
        yield order[:group_count]
        order = order[group_count:]


def get_common_prefix_length(first: np.ndarray, second: np.ndarray) -> int:
    """Return the number of leading elements that `first` and `second` share."""
    length = min(len(first), len(second))
    mismatches = np.flatnonzero(first[:length] != second[:length])
    return int(mismatches[0]) if len(mismatches) else length


def _insert_sorted(sorted_sequences: list[list[int]], sequences: Sequence[list[int]]) -> int:
    """Insert `sequences`, and return the number of tokens that they add to the prefix tree."""
    new_count = 0
    for tokens in sequences:
        index = bisect(sorted_sequences, tokens)
        prefix_lengths = [
            get_common_prefix_length(np.array(neighbor), np.array(tokens))
            for neighbor in sorted_sequences[max(0, index - 1) : index + 1]
        ]
        new_count += len(tokens) - max(prefix_lengths, default=0)
        sorted_sequences.insert(index, tokens)
    return new_count


def _assemble_tree(
    branches: list[_Branch], inherited_length: int, output_positions: Sequence[int]
) -> PrefixTree:
    tokens = np.concatenate([branch.tokens[branch.prefix_length :] for branch in branches])
    positions, subtree_ends = np.empty_like(tokens), np.full_like(tokens, len(tokens))
    paths, path, start = [], np.empty(0, np.int64), 0
    for index, sequence, prefix_length in branches:
        subtree_ends[path[prefix_length:]] = start
        stop = start + len(sequence) - prefix_length
        positions[start:stop] = np.arange(prefix_length, len(sequence))
        path = np.concatenate([path[:prefix_length], np.arange(start, stop)])
        paths.append(path)
        inherited_length = min(inherited_length, int(path[output_positions[index]]))
        start = stop
    sequence_indices = [branch.sequence_index for branch in branches]
    return PrefixTree(tokens, positions, subtree_ends, sequence_indices, paths, inherited_length)
