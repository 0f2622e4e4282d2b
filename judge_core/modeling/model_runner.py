"""Batches queries and runs forward passes, for the trainer and the Transformers backend."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from judge_core.modeling.architecture import get_final_norm
from judge_core.modeling.batch_executor import BatchExecutor
from judge_core.modeling.batching import QueryBatch, build_tree_batches, compute_segment_means
from judge_core.modeling.forward_pass import ForwardPass
from judge_core.modeling.fused_norms import fuse_norms
from judge_core.modeling.prefix_tree import pack_groups, pack_padded
from judge_core.modeling.tree_attention import KVCache, KVCallback
from judge_core.modeling.tree_check import select_fastest_exact_path
from judge_core.modeling.types import Query


@dataclass
class ForwardOutput:
    """The result of a forward pass, with a row for each query.

    Attributes:
        label_logits: The float32 logits of the query's `label_ids`, padded with -inf.
        text_loss: The mean loss per token of the query's `target_range`; 0 if that is empty.
    """

    label_logits: Tensor
    text_loss: Tensor


def get_default_batch_tokens(device: torch.device) -> int:
    """Return the token budget of an inference batch on `device`."""
    return 1024 if device.type == "cpu" else 8192


class ModelRunner:
    """Runs `model` on prefix trees if they reproduce its logits, else on padded batches.

    The model is configured once, here. All state of a forward pass is in its arguments.

    Args:
        model: A causal language model. peft may inject an adapter later.
        batch_tokens: The token budget of a batch.
    """

    def __init__(self, model: PreTrainedModel, batch_tokens: int | None = None) -> None:
        self.model = model
        self.device = model.device
        self.batch_tokens = batch_tokens or get_default_batch_tokens(self.device)
        # A checkpoint may set sampling defaults, which the vLLM backend also ignores.
        model.generation_config = GenerationConfig()
        if self.device.type == "cuda":
            fuse_norms(model)
        self._default_attention = model.config.get_text_config()._attn_implementation
        self.forward_pass = ForwardPass(model)
        self.executor = BatchExecutor(self.forward_pass, self.batch_tokens)
        self.uses_trees = select_fastest_exact_path(self.forward_pass)

    def disable_prefix_trees(self) -> None:
        """Use padded batches and the model's default attention from now on."""
        self.uses_trees = False
        self.model.get_decoder().set_attn_implementation(self._default_attention)

    def build_batches(self, queries: Sequence[Query]) -> Iterator[QueryBatch]:
        """Split `queries` into batches that must run in order, with a single `KVCache`."""
        if self.uses_trees:
            return build_tree_batches(queries, self.batch_tokens)
        return self.build_independent_batches([[query] for query in queries])

    def build_independent_batches(self, groups: Sequence[Sequence[Query]]) -> Iterator[QueryBatch]:
        """Pack whole `groups` into batches that need no cache. Indices count across groups."""
        queries = [query for group in groups for query in group]
        offsets = [0, *accumulate(map(len, groups))]
        sequences = [[query.tokens for query in group] for group in groups]
        pack = pack_groups if self.uses_trees else pack_padded
        for packed in pack(sequences, self.batch_tokens):
            indices = [i for group in packed for i in range(offsets[group], offsets[group + 1])]
            batch = QueryBatch(indices, [queries[index] for index in indices])
            if self.uses_trees:
                (batch,) = build_tree_batches(batch.queries, math.inf)
                batch.query_indices = [indices[index] for index in batch.query_indices]
            yield batch

    def forward_batch(self, batch: QueryBatch, kv_cache: KVCache | None = None) -> ForwardOutput:
        """Run `batch`, with gradients if they are enabled. See `build_batches` for `kv_cache`."""
        queries, to_device = batch.queries, self.forward_pass.to_device
        compute = self.forward_pass.compute_logits
        targets = [query.tokens[index] for query in queries for index in query.target_range]
        if not targets:
            label_logits, _ = self.executor.run_batch(compute, batch, kv_cache, prune=False)
            return ForwardOutput(label_logits, label_logits.new_zeros(len(queries)))
        target_indices = np.concatenate(
            [
                indices[np.array(query.target_range, np.int64) - 1]
                for query, indices in zip(queries, batch.token_indices, strict=True)
            ]
        )
        compute = partial(compute, target_indices=to_device(target_indices))
        label_logits, target_logits = self.executor.run_batch(compute, batch, kv_cache, prune=False)
        losses = nn.functional.cross_entropy(target_logits, to_device(targets), reduction="none")
        counts = [len(query.target_range) for query in queries]
        return ForwardOutput(label_logits, compute_segment_means(losses, counts))

    @torch.no_grad()
    def compute_label_probs(self, queries: Sequence[Query]) -> list[list[float]]:
        """Return the distribution over the `label_ids` of each of `queries`."""
        kv_cache: KVCache = {}
        # The logits stay on the device until the end, so batch preparation overlaps with compute.
        compute = self.forward_pass.compute_logits
        outputs = [
            (batch.query_indices, self.executor.run_batch(compute, batch, kv_cache)[0])
            for batch in self.build_batches(queries)
        ]
        probs: list[list[float]] = [[] for _ in queries]
        for indices, logits in outputs:
            for index, row in zip(indices, logits.cpu().double().softmax(-1).tolist(), strict=True):
                probs[index] = row[: len(queries[index].label_ids)]
        return probs

    @torch.no_grad()
    def iter_hidden_states(
        self, queries: Sequence[Query], layer_counts: Sequence[int]
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Yield the head inputs that the model would have if truncated to each of `layer_counts`.

        Every loaded layer runs, so load the model with `layer_count=max(layer_counts)`.

        Yields:
            For each batch, its indices in `queries`, and hidden states after the final norm:
            float32, on the model's device, of shape (queries, layer_counts, 2, hidden). Index 0
            is the last token; index 1 is the mean over `pooled_positions`, or 0 without any.
        """
        decoder, norm = self.model.get_decoder(), get_final_norm(self.model)
        depth = self.model.config.get_text_config().num_hidden_layers

        def compute_states(batch: QueryBatch, inputs: Any, output_indices: Tensor) -> Tensor:
            outputs = decoder(**inputs, use_cache=False, output_hidden_states=list(layer_counts))
            input_indices = self.forward_pass.to_device(batch.output_indices)
            states = []
            for count in layer_counts:
                if count == depth:
                    hidden = outputs.last_hidden_state.flatten(0, 1)[output_indices]
                else:
                    hidden = norm(outputs.hidden_states[count].flatten(0, 1)[input_indices])
                states.append(torch.stack(batch.pool_outputs(hidden.float()), dim=1))
            return torch.stack(states, dim=1)

        kv_cache: KVCache = {}
        for batch in self.build_batches(queries):
            yield batch.query_indices, self.executor.run_batch(compute_states, batch, kv_cache)

    @torch.no_grad()
    def prefill(self, batch: QueryBatch, kv_cache: KVCache, kv_callback: KVCallback) -> None:
        """Run the tree `batch` only to pass each layer's keys and values to `kv_callback`."""
        inputs, _ = self.forward_pass.prepare_inputs(batch, kv_cache, kv_callback, prune=True)
        self.model.get_decoder()(**inputs, use_cache=False)
