"""Runs batches with the optimizations that the autotuner selects, and supplies its trials."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from judge_core.modeling.autotuner import Autotuner
from judge_core.modeling.batching import QueryBatch
from judge_core.modeling.cuda_graphs import PADDED_SIZES
from judge_core.modeling.forward_pass import ForwardPass
from judge_core.modeling.tree_attention import KVCache
from judge_core.modeling.tree_mask import FLEX_BLOCK_SIZE
from judge_core.modeling.types import COMPILE, CUDA_GRAPHS, FLEX_ATTENTION, Optimizations

AUTOTUNED_DEVICE_TYPES = {"cuda"}
# The seconds of work after which each optimization is tried.
AUTOTUNE_DELAYS = {CUDA_GRAPHS: 0.0, FLEX_ATTENTION: 20.0, COMPILE: 60.0}


class BatchExecutor:
    """Runs `forward_pass` on batches of up to `batch_tokens` tokens."""

    def __init__(self, forward_pass: ForwardPass, batch_tokens: int) -> None:
        self._forward_pass, self._batch_tokens = forward_pass, batch_tokens
        self.autotuner = Autotuner({}, 0)
        self._autotunes_training = False

    def enable_autotuning(self, for_training: bool, excluded: Collection[str] = ()) -> None:
        """On a GPU, try the optimizations that are not `excluded` on the batches to come.

        They apply only to passes with gradients if `for_training`, and otherwise only to those
        without, because the two compile to different code.
        """
        excluded = {*excluded} if for_training else {*excluded, CUDA_GRAPHS}
        if self._forward_pass.device.type in AUTOTUNED_DEVICE_TYPES:
            delays = {name: d for name, d in AUTOTUNE_DELAYS.items() if name not in excluded}
            self.autotuner = Autotuner(delays, self._forward_pass.rounding_tolerance)
            self._autotunes_training = for_training

    def run_batch[Result](
        self,
        compute: Callable[[QueryBatch, Any, Tensor], Result],
        batch: QueryBatch,
        kv_cache: KVCache | None,
        prune: bool = True,
    ) -> Result:
        """Call `compute` with `batch` and its inputs, using the autotuner's selection."""
        forward_pass = self._forward_pass
        is_training, tuner = torch.is_grad_enabled(), self.autotuner
        if batch.tree and is_training == self._autotunes_training:
            count = len(batch.tree.tokens) - batch.tree.inherited_length
            # A pause for compilation is acceptable in bulk work, and not in an interactive call.
            if count > FLEX_BLOCK_SIZE and (is_training or 2 * count >= self._batch_tokens):
                deferred = [CUDA_GRAPHS] if count > PADDED_SIZES[-1] else []
                tuner.run_due_trials(
                    partial(self._run_trial_batch, batch, kv_cache, prune), deferred
                )
            forward_pass.graphed_decoder.release_other_graphs(tuner.enabled)
            if tuner.enabled:
                previous_entries = dict(kv_cache or {})
                try:
                    inputs = forward_pass.prepare_inputs(
                        batch, kv_cache, None, prune, tuner.enabled
                    )
                    return compute(batch, *inputs)
                except Exception as error:  # A new shape can need a new compilation or capture.
                    tuner.disable_all(error)
                (kv_cache or {}).update(previous_entries)
                forward_pass.graphed_decoder.release_other_graphs(tuner.enabled)
        return compute(batch, *forward_pass.prepare_inputs(batch, kv_cache, prune=prune))

    def _run_trial_batch(
        self, batch: QueryBatch, kv_cache: KVCache | None, prune: bool, optimizations: Optimizations
    ) -> list[Tensor]:
        """Return the hidden states that `batch` reads and, in training, a gradient of them."""
        forward_pass, decoder = self._forward_pass, self._forward_pass.model.get_decoder()
        kv_cache = None if kv_cache is None else dict(kv_cache)
        hidden, indices = forward_pass.prepare_inputs(batch, kv_cache, None, prune, optimizations)
        if not isinstance(hidden, Tensor):
            hidden = decoder(**hidden, use_cache=False).last_hidden_state
        hidden = hidden.flatten(0, 1)[indices].float()
        if not torch.is_grad_enabled():
            return [hidden]
        parameters = [p for p in decoder.parameters() if p.requires_grad]
        gradients = torch.autograd.grad(hidden[:, ::2].sum(), parameters, materialize_grads=True)
        return [hidden.detach(), torch.cat([gradient.flatten() for gradient in gradients])]
