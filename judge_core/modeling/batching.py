"""Batches of queries, and the indices of their tokens in a forward pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from judge_core.modeling.device import copy_to_device
from judge_core.modeling.prefix_tree import PrefixTree, build_prefix_trees
from judge_core.modeling.types import Query


@dataclass
class QueryBatch:
    """The `queries` of a forward pass and their indices in the input. Padded if `tree` is None."""

    query_indices: list[int]
    queries: list[Query]
    tree: PrefixTree | None = None

    @property
    def token_indices(self) -> list[np.ndarray]:
        """For each query, the indices of its tokens in the model's flattened input."""
        if self.tree:
            return [path - self.tree.inherited_length for path in self.tree.paths]
        lengths = [len(query.tokens) for query in self.queries]
        width = max(lengths)
        return [row * width + np.arange(length) for row, length in enumerate(lengths)]

    @property
    def last_token_indices(self) -> list[int]:
        """For each query, the index of its last token in the model's flattened input."""
        return [int(indices[-1]) for indices in self.token_indices]

    @property
    def output_indices(self) -> np.ndarray:
        """`last_token_indices`, followed by the indices of each query's `pooled_positions`."""
        token_indices = self.token_indices
        pooled_indices = [
            indices[list(query.pooled_positions)]
            for query, indices in zip(self.queries, token_indices, strict=True)
        ]
        return np.concatenate([[indices[-1] for indices in token_indices], *pooled_indices])

    def pool_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Split `outputs`, a row for each of `output_indices`, into last-token and mean rows."""
        last_outputs, pooled_outputs = outputs[: len(self.queries)], outputs[len(self.queries) :]
        counts = [len(query.pooled_positions) for query in self.queries]
        return last_outputs, compute_segment_means(pooled_outputs, counts)


def compute_segment_means(values: Tensor, counts: Sequence[int]) -> Tensor:
    """Average consecutive segments of `counts` rows of `values`. An empty segment gives 0."""
    segment_indices = copy_to_device(np.repeat(np.arange(len(counts)), counts), values.device)
    sums = values.new_zeros(len(counts), *values.shape[1:]).index_add(0, segment_indices, values)
    divisors = copy_to_device(np.maximum(counts, 1), values.device)
    return sums / divisors.view(-1, *[1] * (values.ndim - 1))


def build_tree_batches(queries: Sequence[Query], token_budget: float) -> Iterator[QueryBatch]:
    """Split `queries` into prefix trees of about `token_budget` new tokens."""
    output_positions = [min(q.pooled_positions, default=len(q.tokens) - 1) for q in queries]
    for tree in build_prefix_trees([q.tokens for q in queries], token_budget, output_positions):
        indices = tree.sequence_indices
        yield QueryBatch(indices, [queries[index] for index in indices], tree)
