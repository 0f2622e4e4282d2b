"""A Transformers attention implementation that calls a function passed with each forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION_NAME = "prefix_tree"
# Excludes cuDNN's kernel, which recompiles for every sequence length.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

AttentionFunction = Callable[..., Tensor]
"""Takes the attention module, query, key, value and the keywords of `compute_attention`."""


def register_attention(exclude_from_compilation: bool = False) -> None:
    """Register `IMPLEMENTATION_NAME` with Transformers.

    Attention's control flow depends on the tree, so a compiled layer must exclude it. That
    imports the compiler, which takes seconds, and holds for the rest of the process.
    """
    if exclude_from_compilation:
        function = torch.compiler.disable(_dispatch_attention)
        AttentionInterface.register(IMPLEMENTATION_NAME, function)
    elif IMPLEMENTATION_NAME not in AttentionInterface():
        AttentionInterface.register(IMPLEMENTATION_NAME, _dispatch_attention)
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, sdpa_mask)


def build_model_inputs(
    tokens: Tensor, positions: Tensor, attention_function: AttentionFunction
) -> dict[str, Any]:
    """Return the arguments of a forward pass whose layers call `attention_function`."""
    return {
        "input_ids": tokens,
        "position_ids": positions,
        # Any 4D mask stops Transformers from building a dense one.
        "attention_mask": tokens.new_ones(1, 1, 1, 1, dtype=torch.bool),
        "attention_function": attention_function,
    }


def build_additive_mask(visible: Tensor, reference: Tensor) -> Tensor:
    """Convert the boolean mask `visible` to an additive mask with the dtype of `reference`."""
    # The GPU kernel copies a mask in every layer unless its rows are aligned to 8 elements.
    *leading_shape, width = visible.shape
    mask = reference.new_zeros(*leading_shape, width + -width % 8)[..., :width]
    return mask.masked_fill_(~visible, torch.finfo(reference.dtype).min)


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> Tensor:
    """Return the attention output, of shape (batch, tokens, heads, head_dim).

    Args:
        query: Shape (batch, heads, tokens, head_dim).
        key: Shape (batch, KV heads, keys, head_dim).
        value: Same layout as `key`.
        mask: An additive mask. None means causal attention, aligned to the last key.
        scaling: The factor on the scores, by default `head_dim ** -0.5`.
        softcap: The tanh cap on the scores (Gemma 2).
        s_aux: The attention-sink logit of each head (gpt-oss).
        dropout: The dropout probability.
    """
    query_count, prefix_length = query.shape[2], key.shape[2] - query.shape[2]
    group_size = query.shape[1] // key.shape[1]
    needs_scores = bool(softcap) or s_aux is not None
    uses_flash = query.is_cuda and mask is None and query.dtype == torch.bfloat16
    if group_size > 1 and (needs_scores or not (uses_flash or query.is_cpu)):
        # The GPU kernel for masks and for float32 does not support grouped-query attention.
        key, value = (states.repeat_interleave(group_size, dim=1) for states in (key, value))
    if needs_scores:
        if mask is None:
            visible = query.new_ones(query_count, key.shape[2], dtype=torch.bool)
            mask = build_additive_mask(visible.tril(prefix_length), value)
        scores = query @ key.transpose(2, 3) * (scaling or query.shape[-1] ** -0.5)
        scores = (torch.tanh(scores / softcap) * softcap if softcap else scores) + mask
        if s_aux is not None:
            sinks = s_aux.view(1, query.shape[1], -1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], dim=-1)
        probs = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]]
        return (probs.to(value.dtype) @ value).transpose(1, 2)
    is_grouped = query.shape[1] != key.shape[1]
    if mask is None:  # The causal kernel aligns the first query with the first key.
        query = nn.functional.pad(query, (0, 0, prefix_length, 0))
    with sdpa_kernel(SDPA_BACKENDS):
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, mask is None, scale=scaling, enable_gqa=is_grouped
        )
    return output[:, :, -query_count:].transpose(1, 2)


def _dispatch_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    attention_function: AttentionFunction,
    **options: Any,
) -> tuple[Tensor, None]:
    return attention_function(module, query, key, value, **options), None
