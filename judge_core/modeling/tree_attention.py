"""Block-sparse attention over a prefix tree.

In depth-first order, a block of tokens attends only to itself and to the ancestors of its first
token, so the cost grows with the tree's size and not with its square.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from judge_core.modeling.attention import compute_attention
from judge_core.modeling.device import copy_to_device
from judge_core.modeling.prefix_tree import PrefixTree
from judge_core.modeling.tree_mask import TreeMask, supports_flex
from judge_core.modeling.types import FLEX_ATTENTION, Optimizations

# Large blocks save kernel launches on a GPU; small blocks skip more masked work on a CPU.
CPU_BLOCK_SIZE, GPU_BLOCK_SIZE = 128, 1024

KVCache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each attention module's keys and values along the last path of the previous tree."""
KVCallback = Callable[[nn.Module, Tensor, Tensor], None]
"""Receives each attention module with its keys and values for the whole tree."""


class TreeAttention:
    """The attention function of one forward pass. All layers share its blocks and masks.

    Args:
        tree: The tree whose new tokens are the model's input.
        device: The model's device.
        kv_cache: Supplies the inherited keys and values, and is updated for the next tree.
        kv_callback: Called by each layer.
        output_indices: If set, `prune_last_layer` computes the last layer only at these indices
            of the model's input.
        optimizations: The optional implementations that the pass uses.
    """

    def __init__(
        self,
        tree: PrefixTree,
        device: torch.device,
        kv_cache: KVCache | None = None,
        kv_callback: KVCallback | None = None,
        output_indices: Tensor | None = None,
        optimizations: Optimizations = frozenset(),
    ) -> None:
        self.tree = tree
        self.optimizations = optimizations
        self.output_indices = output_indices
        self.layer_windows: list[tuple[nn.Module, int | None]] = []
        """Each attention module that has run, with its sliding window."""
        self._kv_cache = kv_cache
        self._kv_callback = kv_callback
        block_size = CPU_BLOCK_SIZE if device.type == "cpu" else GPU_BLOCK_SIZE
        self._query_blocks = list(_iter_blocks(tree, block_size))
        key_blocks = [
            np.concatenate([np.flatnonzero(tree.subtree_ends[: block[0]] > block[0]), block])
            for block in self._query_blocks
        ]
        self._key_counts = [len(block) for block in key_blocks]
        self._key_indices = copy_to_device(np.concatenate(key_blocks), device)
        self._last_path = copy_to_device(tree.paths[-1], device)
        self._tree_mask = TreeMask(
            copy_to_device(tree.positions, device), copy_to_device(tree.subtree_ends, device)
        )
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def __call__(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sliding_window: int | None = None,
        query_indices: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Return the attention output at `query_indices`, by default at every input token."""
        self.layer_windows.append((module, sliding_window))
        key, value = self._update_cache(module, key, value)
        if query_indices is not None:
            key_indices = torch.arange(key.shape[2], device=key.device)
            tree_indices = query_indices + self.tree.inherited_length
            mask = self._tree_mask.build_additive(tree_indices, key_indices, sliding_window, value)
            return compute_attention(query[:, :, query_indices], key, value, mask, **options)
        if FLEX_ATTENTION in self.optimizations and supports_flex(query, options):
            return self._tree_mask.compute_whole_attention(
                query, key, value, sliding_window, True, **options
            )
        if sliding_window not in self._masks:
            self._masks[sliding_window] = self._build_block_masks(sliding_window, value)
        blocks = zip(
            query.split([len(block) for block in self._query_blocks], dim=2),
            key.index_select(2, self._key_indices).split(self._key_counts, dim=2),
            value.index_select(2, self._key_indices).split(self._key_counts, dim=2),
            self._masks[sliding_window],
            strict=True,
        )
        return torch.cat([compute_attention(*block, **options) for block in blocks], dim=1)

    def _update_cache(self, module: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values of the whole tree, including the inherited ones."""
        if self._kv_cache is not None:
            if length := self.tree.inherited_length:
                cached_key, cached_value = self._kv_cache[module]
                key = torch.cat([cached_key[:, :, :length], key], dim=2)
                value = torch.cat([cached_value[:, :, :length], value], dim=2)
            self._kv_cache[module] = (
                key.index_select(2, self._last_path),
                value.index_select(2, self._last_path),
            )
        if self._kv_callback:
            self._kv_callback(module, key, value)
        return key, value

    def _build_block_masks(self, window: int | None, reference: Tensor) -> list[Tensor | None]:
        key_blocks = self._key_indices.split(self._key_counts)
        return [
            None
            if _is_causal(self.tree, block) and len(keys) <= (window or len(keys))
            else self._tree_mask.build_additive(keys[-len(block) :], keys, window, reference)
            for block, keys in zip(self._query_blocks, key_blocks, strict=True)
        ]


def _iter_blocks(tree: PrefixTree, block_size: int) -> Iterator[np.ndarray]:
    """Yield each long branch as a block, and split the tokens between them by `block_size`."""
    token_count = len(tree.tokens)
    branch_ends = np.flatnonzero(tree.subtree_ends == np.arange(1, token_count + 1)) + 1
    start = tree.inherited_length
    for branch in starmap(np.arange, pairwise([start, *branch_ends[branch_ends > start]])):
        if len(branch) >= block_size and _is_causal(tree, branch):
            yield from _split_range(tree, start, branch[0], block_size)
            yield branch
            start = branch[-1] + 1
    yield from _split_range(tree, start, token_count, block_size)


def _split_range(tree: PrefixTree, start: int, stop: int, block_size: int) -> Iterator[np.ndarray]:
    while start < stop:
        # After a long prefix few scores are masked, so a larger block is faster.
        end = min(stop, start + max(block_size, tree.positions[start] // 2))
        yield np.arange(start, end)
        start = end


def _is_causal(tree: PrefixTree, block: np.ndarray) -> bool:
    """Return whether `block` is a single branch that is at least as long as its prefix.

    The causal kernel, which needs no mask but also computes the prefix's rows, is faster then.
    """
    first_position, last_position = tree.positions[block[[0, -1]]]
    return bool(last_position - first_position == len(block) - 1 and first_position <= len(block))
