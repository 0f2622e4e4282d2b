"""The attention mask of a prefix tree, and attention over the whole tree in one kernel."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from judge_core.modeling.attention import build_additive_mask, compute_attention

FLEX_BLOCK_SIZE = 128


@dataclass
class TreeMask:
    """The `positions` and `subtree_ends` of a `PrefixTree`, on the model's device.

    No method reads a tensor's values on the host, so a CUDA graph can capture them.
    """

    positions: Tensor
    subtree_ends: Tensor
    _whole_masks: dict[tuple[bool, int | None], Any] = field(default_factory=dict)

    def is_visible(self, query_indices: Tensor, key_indices: Tensor, window: int | None) -> Tensor:
        """Return whether each token at `query_indices` attends to the one at `key_indices`."""
        visible = (key_indices <= query_indices) & (query_indices < self.subtree_ends[key_indices])
        if window is None:
            return visible
        return visible & (self.positions[query_indices] - self.positions[key_indices] < window)

    def build_additive(
        self, query_indices: Tensor, key_indices: Tensor, window: int | None, reference: Tensor
    ) -> Tensor:
        """Return the additive mask of the given tokens, with the dtype of `reference`."""
        visible = self.is_visible(query_indices[:, None], key_indices, window)
        return build_additive_mask(visible, reference)

    def compute_whole_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        use_flex: bool,
        **options: Any,
    ) -> Tensor:
        """Return the attention of the tree's last tokens, `query`, to all of its tokens.

        `use_flex` selects FlexAttention, which skips masked blocks, instead of a dense mask.
        """
        offset = key.shape[2] - query.shape[2]
        if (use_flex, window) not in self._whole_masks:
            indices = torch.arange(key.shape[2], device=key.device)
            self._whole_masks[use_flex, window] = (
                self._build_block_mask(offset, window)
                if use_flex
                else self.build_additive(indices[offset:], indices, window, value)
            )
        mask = self._whole_masks[use_flex, window]
        if not use_flex:
            return compute_attention(query, key, value, mask, **options)
        output = _compile_flex_attention()(
            query, key, value, block_mask=mask, scale=options.get("scaling"), enable_gqa=True
        )
        return output.transpose(1, 2)

    def _build_block_mask(self, offset: int, window: int | None) -> Any:
        from torch.nn.attention.flex_attention import BlockMask

        key_count, size, device = len(self.positions), FLEX_BLOCK_SIZE, self.positions.device
        # The kernel may evaluate the mask beyond the last token, up to a whole block.
        pad = partial(nn.functional.pad, pad=(0, size))
        padded = TreeMask(pad(self.positions), pad(self.subtree_ends))
        query_starts = torch.arange(offset, key_count, size, device=device)[:, None]
        key_starts = torch.arange(0, key_count, size, device=device)
        max_ends = padded.subtree_ends[: len(key_starts) * size].view(-1, size).amax(1)
        is_needed = ((key_starts < query_starts + size) & (query_starts < max_ends)).int()
        # As a Python integer, each new offset would cause a recompilation.
        offset_tensor = self.positions.new_full((), offset)
        return BlockMask.from_kv_blocks(
            is_needed.sum(1).int()[None, None],
            is_needed.argsort(dim=1, descending=True, stable=True).int()[None, None],
            BLOCK_SIZE=size,
            mask_mod=lambda _, __, row, column: padded.is_visible(
                row + offset_tensor, column, window
            ),
            seq_lengths=(key_count - offset, key_count),
        )


def supports_flex(query: Tensor, options: dict[str, Any]) -> bool:
    """Return whether FlexAttention supports `query` and the attention `options`."""
    needs_scores = options.get("softcap") or options.get("s_aux") is not None
    # Fewer tokens select a decoding kernel, which would need its own compilation.
    return query.shape[2] > FLEX_BLOCK_SIZE and not (needs_scores or options.get("dropout"))


@cache
def _compile_flex_attention() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # With dynamic shapes, the autotuner's trial checks the kernel that all later batches use.
    # `fullgraph` raises at the recompilation limit, instead of materializing all scores.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
