"""Properties of prefix trees and of block-sparse attention over them."""

import math

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from judge_core.modeling.attention import build_additive_mask, compute_attention
from judge_core.modeling.prefix_tree import build_prefix_trees, pack_groups
from judge_core.modeling.tree_attention import TreeAttention

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


def count_prefixes(sequences):
    return len({tuple(tokens[: end + 1]) for tokens in sequences for end in range(len(tokens))})


@given(SEQUENCES, st.integers(1, 30))
def test_each_token_attends_to_exactly_its_prefix(sequences, token_budget):
    trees = list(build_prefix_trees(sequences, token_budget))
    indices = [index for tree in trees for index in tree.sequence_indices]
    assert sorted(indices) == list(range(len(sequences)))
    for tree in trees:
        for index, path in zip(tree.sequence_indices, tree.paths, strict=True):
            assert tree.tokens[path].tolist() == sequences[index]
            assert tree.positions[path].tolist() == list(range(len(path)))
            assert path[-1] >= tree.inherited_length
            for position, node in enumerate(path):
                visible = [j for j in range(node + 1) if node < tree.subtree_ends[j]]
                assert visible == path[: position + 1].tolist()


@given(SEQUENCES, st.integers(1, 30))
def test_trees_compute_each_prefix_once(sequences, token_budget):
    trees = build_prefix_trees(sequences, token_budget)
    computed_count = sum(len(tree.tokens) - tree.inherited_length for tree in trees)
    assert computed_count == count_prefixes(sequences)


@given(SEQUENCES, st.integers(1, 30))
def test_no_tree_inherits_a_token_whose_output_is_needed(sequences, token_budget):
    positions = [len(tokens) // 2 for tokens in sequences]
    for tree in build_prefix_trees(sequences, token_budget, positions):
        for index, path in zip(tree.sequence_indices, tree.paths, strict=True):
            assert path[positions[index]] >= tree.inherited_length


@given(st.lists(SEQUENCES, max_size=8), st.integers(1, 60))
def test_packing_splits_no_group_and_stays_near_the_budget(groups, token_budget):
    def get_tree_size(indices):
        return count_prefixes([tokens for index in indices for tokens in groups[index]])

    ranges = list(pack_groups(groups, token_budget))
    assert [index for indices in ranges for index in indices] == list(range(len(groups)))
    limit = 2.2 * max([token_budget, *map(count_prefixes, groups)])
    assert all(get_tree_size(indices) <= limit for indices in ranges)
    assert len(ranges) <= 1 or get_tree_size(range(len(groups))) > token_budget


@given(SEQUENCES, st.integers(1, 30), st.sampled_from([None, 3]), st.sampled_from([None, 2.0]))
def test_block_attention_equals_dense_attention(sequences, repeat_count, window, softcap):
    sequences = [np.repeat(tokens, repeat_count).tolist() for tokens in sequences]
    (tree,) = build_prefix_trees(sequences, math.inf)
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 1, 2, len(tree.tokens), 4)
    rows, columns = np.ogrid[: len(tree.tokens), : len(tree.tokens)]
    visible = (columns <= rows) & (rows < tree.subtree_ends[columns])
    visible &= tree.positions[rows] - tree.positions[columns] < (window or math.inf)
    mask = build_additive_mask(torch.from_numpy(visible), value)
    attention = TreeAttention(tree, torch.device("cpu"))
    torch.testing.assert_close(
        attention(None, query, key, value, sliding_window=window, softcap=softcap),
        compute_attention(query, key, value, mask, softcap=softcap),
    )
