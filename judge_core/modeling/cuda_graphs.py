"""Replays the decoder's forward and backward passes from CUDA graphs.

A training step of a few short rows launches thousands of small kernels, and the launches take
longer than the arithmetic. A graph needs fixed shapes, so trees are padded to a few sizes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from judge_core.modeling.attention import build_model_inputs
from judge_core.modeling.device import copy_to_device, release_memory
from judge_core.modeling.prefix_tree import PrefixTree
from judge_core.modeling.tree_mask import TreeMask, supports_flex
from judge_core.modeling.types import FLEX_ATTENTION, Optimizations

# A larger tree has enough arithmetic to hide the launches.
PADDED_SIZES = (256, 384, 512, 640, 768, 1024, 1280, 1536, 2048)


class GraphedDecoder:
    """Runs `decoder` with gradients on trees that inherit no tokens.

    The graphs share their memory, so each backward pass must finish before the next call.
    """

    def __init__(self, decoder: nn.Module) -> None:
        self._decoder = decoder
        self._graphs: dict[tuple[int, Optimizations], _GraphPair] = {}

    def compute_hidden_states(self, tree: PrefixTree, optimizations: Optimizations) -> Tensor:
        """Return the decoder's output for `tree`, followed by that of the padding."""
        size = next(size for size in PADDED_SIZES if size >= len(tree.tokens))
        padded = _build_padding(size)
        padded[:, : len(tree.tokens)] = tree.tokens, tree.positions, tree.subtree_ends
        parameters = list(self._trainable_parameters.values())
        tree_tensor = copy_to_device(padded, parameters[0].device)
        function = partial(self._run_decoder, optimizations)
        if not tree_tensor.is_cuda:
            return function(tree_tensor, parameters)
        if (size, optimizations) not in self._graphs:
            earlier = next(iter(self._graphs.values()), None)
            self._graphs[size, optimizations] = _GraphPair(function, size, parameters, earlier)
        for parameter in parameters:
            # Otherwise autograd may adopt the graph's buffer, which the next replay overwrites.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return _Replay.apply(self._graphs[size, optimizations], tree_tensor, *parameters)

    def release_other_graphs(self, optimizations: Optimizations) -> None:
        """Free the graphs that were not captured with exactly `optimizations`."""
        if unused_keys := [key for key in self._graphs if key[1] != optimizations]:
            for key in unused_keys:
                del self._graphs[key]
            release_memory()

    @cached_property
    def _trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self._decoder.named_parameters() if p.requires_grad}

    def _run_decoder(
        self, optimizations: Optimizations, tree_tensor: Tensor, parameters: Sequence[Tensor]
    ) -> Tensor:
        tokens, positions, subtree_ends = tree_tensor
        attention = _WholeTreeAttention(TreeMask(positions, subtree_ends), optimizations)
        inputs = build_model_inputs(tokens[None], positions[None], attention)
        named_parameters = dict(zip(self._trainable_parameters, parameters, strict=True))
        return torch.func.functional_call(
            self._decoder, named_parameters, (), inputs | {"use_cache": False}
        ).last_hidden_state


def _build_padding(size: int) -> np.ndarray:
    """Return the tokens, positions and subtree ends of tokens that attend only to themselves."""
    return np.stack([np.zeros(size, int), np.zeros(size, int), np.arange(size) + 1])


class _GraphPair:
    """The graphs of `function`'s forward and backward passes at `size`, with their buffers.

    `torch.cuda.make_graphed_callables` captures each call on a new stream, and so cannot reuse
    the memory of an `earlier` pair.
    """

    def __init__(
        self,
        function: Callable[[Tensor, Sequence[Tensor]], Tensor],
        size: int,
        parameters: Sequence[Tensor],
        earlier: _GraphPair | None,
    ) -> None:
        self.stream: torch.cuda.Stream = earlier.stream if earlier else torch.cuda.Stream()
        self.pool: Any = earlier.pool if earlier else torch.cuda.graph_pool_handle()
        self.tree_tensor = copy_to_device(_build_padding(size), parameters[0].device)
        # New leaves on the same storage: an autograd node from another stream breaks a capture.
        leaves = [nn.Parameter(parameter.detach()) for parameter in parameters]
        torch.cuda.synchronize()
        # The first pass compiles. The second rejects a model that synchronizes with the host,
        # because a failed capture is not recoverable.
        try:
            for mode in ("default", "error"):
                torch.cuda.set_sync_debug_mode(mode)
                with torch.cuda.stream(self.stream):
                    loss = function(self.tree_tensor, leaves).sum()
                    torch.autograd.grad(loss, leaves, materialize_grads=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        self.forward_graph, self.backward_graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward_graph, self.pool, self.stream):
            output = function(self.tree_tensor, leaves)
        self.output, self.output_gradient = output.detach(), torch.empty_like(output)
        with torch.cuda.graph(self.backward_graph, self.pool, self.stream):
            self.gradients = torch.autograd.grad(
                output, leaves, self.output_gradient, materialize_grads=True
            )


class _Replay(torch.autograd.Function):
    """Replays a `_GraphPair`. The graphs read the parameters from their storage."""

    @staticmethod
    def forward(ctx: Any, graphs: _GraphPair, tree_tensor: Tensor, *parameters: Tensor) -> Tensor:
        ctx.graphs = graphs
        graphs.tree_tensor.copy_(tree_tensor)
        graphs.forward_graph.replay()
        return graphs.output.detach()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.graphs.output_gradient.copy_(output_gradients[0])
        ctx.graphs.backward_graph.replay()
        return None, None, *ctx.graphs.gradients


@dataclass
class _WholeTreeAttention:
    mask: TreeMask
    optimizations: Optimizations

    def __call__(
        self, module: nn.Module, *states: Tensor, sliding_window: int | None = None, **options: Any
    ) -> Tensor:
        use_flex = FLEX_ATTENTION in self.optimizations and supports_flex(states[0], options)
        query, key, value = states
        return self.mask.compute_whole_attention(
            query, key, value, sliding_window, use_flex, **options
        )
