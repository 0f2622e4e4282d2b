"""Converts one batch to model inputs, and the model's outputs to label logits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from transformers import PreTrainedModel

from judge_core.modeling.architecture import get_decoder_layers
from judge_core.modeling.attention import build_model_inputs
from judge_core.modeling.batching import QueryBatch
from judge_core.modeling.compiled_layers import install_compiled_forward
from judge_core.modeling.cuda_graphs import PADDED_SIZES, GraphedDecoder
from judge_core.modeling.device import copy_to_device
from judge_core.modeling.scoring import ScoringModule
from judge_core.modeling.tree_attention import KVCache, KVCallback, TreeAttention
from judge_core.modeling.types import COMPILE, CUDA_GRAPHS, Optimizations


class ForwardPass:
    """The steps of a forward pass of `model` on a prefix tree or a padded batch."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = model.device
        self.scoring_module = ScoringModule(model)
        self.module: nn.Module = self.scoring_module
        """The module that `compute_logits` calls. The trainer wraps it with DDP or FSDP."""
        self.prunes_last_layer = False
        self.graphed_decoder = GraphedDecoder(model.get_decoder())

    @property
    def rounding_tolerance(self) -> float:
        """The relative error that rounding can explain."""
        return 1e-4 if self.model.dtype == torch.float32 else 0.1

    def to_device(self, indices: ArrayLike) -> Tensor:
        """Return `indices` as a tensor on the model's device."""
        return copy_to_device(indices, self.device)

    def prepare_inputs(
        self,
        batch: QueryBatch,
        kv_cache: KVCache | None = None,
        kv_callback: KVCallback | None = None,
        prune: bool = False,
        optimizations: Optimizations = frozenset(),
    ) -> tuple[Any, Tensor]:
        """Return the `inputs` of `ScoringModule`, and the output rows of `batch.output_indices`."""
        output_indices = batch.output_indices
        if not (tree := batch.tree):
            # Right padding needs no mask, because no token attends to a later one.
            width = max(len(query.tokens) for query in batch.queries)
            rows = [query.tokens + [0] * (width - len(query.tokens)) for query in batch.queries]
            return {"input_ids": self.to_device(rows)}, self.to_device(output_indices)
        if COMPILE in optimizations:
            install_compiled_forward(get_decoder_layers(self.model))
        if CUDA_GRAPHS in optimizations and len(tree.tokens) <= PADDED_SIZES[-1]:
            hidden = self.graphed_decoder.compute_hidden_states(tree, optimizations)
            return hidden, self.to_device(output_indices)
        computed_indices = None
        if prune and self.prunes_last_layer:
            unique_indices, output_indices = np.unique(output_indices, return_inverse=True)
            computed_indices = self.to_device(unique_indices)
        inputs = build_model_inputs(
            self.to_device(tree.tokens[None, tree.inherited_length :]),
            self.to_device(tree.positions[None, tree.inherited_length :]),
            TreeAttention(
                tree, self.device, kv_cache, kv_callback, computed_indices, optimizations
            ),
        )
        return inputs, self.to_device(output_indices)

    def compute_logits(
        self,
        batch: QueryBatch,
        inputs: dict[str, Any] | Tensor,
        output_indices: Tensor,
        target_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return each query's label logits, padded with -inf, and those at `target_indices`."""
        label_ids = [query.label_ids for query in batch.queries]
        pooled_ids = [query.pooled_label_ids for query in batch.queries]
        unique_ids = sorted({token for ids in label_ids + pooled_ids for token in ids})
        logits, target_logits = self.module(
            inputs, output_indices, self.to_device(unique_ids), target_indices
        )
        column_by_id = {token: column for column, token in enumerate(unique_ids)}
        width = max(map(len, label_ids))

        def gather_logits(values: Tensor, rows: list[tuple[int, ...]], padding: float) -> Tensor:
            columns = [[column_by_id[t] for t in ids] + [-1] * (width - len(ids)) for ids in rows]
            indices = self.to_device(columns)
            return values.gather(1, indices.clamp(min=0)).masked_fill(indices < 0, padding)

        if not any(query.pooled_positions for query in batch.queries):
            return gather_logits(logits, label_ids, -torch.inf), target_logits
        last_logits, mean_logits = batch.pool_outputs(logits)
        label_logits = gather_logits(last_logits, label_ids, -torch.inf)
        return label_logits + gather_logits(mean_logits, pooled_ids, 0.0), target_logits
