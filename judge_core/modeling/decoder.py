"""Incremental decoding for a batch of prompts whose shared prefixes are computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from judge_core.modeling.attention import build_additive_mask, build_model_inputs, compute_attention
from judge_core.modeling.device import copy_to_device
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.prefix_tree import PrefixTree
from judge_core.modeling.tree_attention import KVCache, KVCallback
from judge_core.modeling.types import Query


class Decoder:
    """Decodes with a preallocated KV cache, so that a step copies no keys or values.

    Args:
        runner: A runner that uses prefix trees.
        prompts: Token ids. Each prompt's last token is left for the first `decode_step`.
        max_new_tokens: The maximum number of steps.
    """

    def __init__(
        self, runner: ModelRunner, prompts: Sequence[list[int]], max_new_tokens: int
    ) -> None:
        self._model = runner.model
        self._max_length = max(map(len, prompts)) - 1
        self._buffer_shape = (len(prompts), self._max_length + max_new_tokens)
        self._positions = copy_to_device([len(prompt) - 1 for prompt in prompts], runner.device)
        self._buffers: dict[nn.Module, list[Tensor]] = {}
        self._masks: dict[int | None, Tensor] = {}
        kv_cache: KVCache = {}
        for batch in runner.build_batches([Query(prompt[:-1]) for prompt in prompts]):
            assert batch.tree is not None
            runner.prefill(batch, kv_cache, self._build_kv_writer(batch.tree))

    def decode_step(self, tokens: Tensor) -> Tensor:
        """Append one of `tokens` to each row, and return the next token's logits."""
        self._max_length += 1
        self._masks = {}
        inputs = build_model_inputs(tokens[:, None], self._positions[:, None], self._attend)
        logits = self._model(**inputs, use_cache=False).logits[:, -1]
        self._positions = self._positions + 1
        return logits.float()

    def select_rows(self, row_indices: list[int]) -> None:
        """Drop every row but those at `row_indices`."""
        self._positions = self._positions[row_indices]
        self._max_length = int(self._positions.max())
        for module, buffers in self._buffers.items():
            self._buffers[module] = [buffer[row_indices] for buffer in buffers]

    def _build_kv_writer(self, tree: PrefixTree) -> KVCallback:
        tree_indices = np.concatenate(tree.paths)
        row_indices = np.repeat(tree.sequence_indices, [len(path) for path in tree.paths])
        rows, columns, sources = (
            copy_to_device(indices, self._positions.device)
            for indices in (row_indices, tree.positions[tree_indices], tree_indices)
        )

        def write_kv(module: nn.Module, key: Tensor, value: Tensor) -> None:
            row_count, length = self._buffer_shape
            if module not in self._buffers:
                self._buffers[module] = [
                    states.new_zeros(row_count, states.shape[1], length, states.shape[3])
                    for states in (key, value)
                ]
            for buffer, states in zip(self._buffers[module], (key, value), strict=True):
                buffer[rows, :, columns] = states[0].transpose(0, 1)[sources]

        return write_kv

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        window = options.pop("sliding_window", None)
        if window not in self._masks:
            distances = self._positions[:, None] - torch.arange(self._max_length, device=key.device)
            visible = (distances >= 0) & (distances < (window or self._max_length))
            self._masks[window] = build_additive_mask(visible[:, None, None], value)
        rows = torch.arange(len(query), device=key.device)
        for buffer, states in zip(self._buffers[module], (key, value), strict=True):
            buffer[rows, :, self._positions] = states[:, :, 0]
        keys, values = (buffer[:, :, : self._max_length] for buffer in self._buffers[module])
        # The query heads of a KV head become its query rows, so its keys are loaded once.
        grouped_query = query.reshape(len(query), key.shape[1], -1, query.shape[3])
        output = compute_attention(grouped_query, keys, values, self._masks[window], **options)
        return output.transpose(1, 2).flatten(1, 2)[:, None]
