"""Checks at load time which shortcuts of a forward pass reproduce a model's own logits."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from judge_core.modeling.architecture import get_decoder_layers
from judge_core.modeling.attention import IMPLEMENTATION_NAME, register_attention
from judge_core.modeling.batching import QueryBatch, build_tree_batches
from judge_core.modeling.forward_pass import ForwardPass
from judge_core.modeling.last_layer import prune_last_layer
from judge_core.modeling.tree_attention import TreeAttention
from judge_core.modeling.types import Query

TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}


@torch.no_grad()
def select_fastest_exact_path(forward_pass: ForwardPass) -> bool:
    """Enable each shortcut that reproduces the model's logits on random tokens.

    Returns:
        Whether the model now runs on prefix trees.
    """
    model = forward_pass.model
    config = model.config.get_text_config()
    tokens = np.random.default_rng(0).integers(min(config.vocab_size, 1000), size=64).tolist()
    queries = [Query([*tokens[:4], *tokens[i : i + 6]], tuple(tokens)) for i in (4, 10, 16)]
    (batch,) = build_tree_batches(queries, math.inf)
    input_ids = forward_pass.to_device([query.tokens for query in batch.queries])
    expected = model(input_ids=input_ids, use_cache=False).logits[:, -1, tokens].float()

    layer_types = set(getattr(config, "layer_types", None) or ())
    if layer_types <= TREE_LAYER_TYPES and model.is_backend_compatible():
        default_attention = config._attn_implementation
        register_attention()
        model.get_decoder().set_attn_implementation(IMPLEMENTATION_NAME)
        get_decoder_layers(model)[-1].register_forward_pre_hook(prune_last_layer, with_kwargs=True)
        for prunes in (True, False):
            forward_pass.prunes_last_layer = prunes
            if _matches_logits(forward_pass, batch, expected):
                return True
        model.get_decoder().set_attn_implementation(default_attention)
    is_exact = _matches_logits(forward_pass, replace(batch, tree=None), expected)
    forward_pass.scoring_module.uses_full_logits = not is_exact
    return False


def _matches_logits(forward_pass: ForwardPass, batch: QueryBatch, expected: Tensor) -> bool:
    try:
        inputs, output_indices = forward_pass.prepare_inputs(batch, prune=True)
        logits, _ = forward_pass.compute_logits(batch, inputs, output_indices)
    except AttributeError, RuntimeError, TypeError, ValueError, IndexError:
        return False
    if batch.tree and not _has_valid_layers(forward_pass.model, inputs["attention_function"]):
        return False
    return bool((logits - expected).norm() < forward_pass.rounding_tolerance * expected.norm())


def _has_valid_layers(model: PreTrainedModel, attention: TreeAttention) -> bool:
    """Check the conditions for tree attention that the logits of short sequences cannot show."""
    config = model.config.get_text_config()
    modules = [module for module, _ in attention.layer_windows]
    if layer_types := getattr(config, "layer_types", None):
        needs_window = "sliding_attention" in layer_types
    else:
        needs_window = bool(getattr(config, "sliding_window", None))
    # The KV cache is keyed by module, so each module must run exactly once.
    runs_once = len(modules) == len(set(modules)) == config.num_hidden_layers
    return runs_once and (not needs_window or any(window for _, window in attention.layer_windows))
