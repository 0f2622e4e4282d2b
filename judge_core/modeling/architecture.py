"""Locates the parts of a model's text decoder, and truncates a model's config."""

from copy import deepcopy

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from judge_core.errors import InputError

FINAL_NORM_NAMES = (
    "norm",
    "embedding_norm",
    "final_layernorm",
    "final_layer_norm",
    "ln_f",
    "norm_f",
)


def get_decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers of the text decoder of `model`, without any vision or audio tower."""
    layer_count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == layer_count:
            return list(module)
    raise InputError(f"Cannot locate the decoder layers of {type(model).__name__}.")


def get_decoder_linear_names(
    model: PreTrainedModel, top_layer_count: int | None = None
) -> list[str]:
    """Return the full paths of the text decoder's linear modules, as LoRA targets.

    Args:
        model: A model without an adapter.
        top_layer_count: Include only this many of the last layers. None includes all.
    """
    layers = get_decoder_layers(model)[-(top_layer_count or 0) :]
    layer_modules = {module for layer in layers for module in layer.modules()}
    return [
        name
        for name, module in model.named_modules()
        if module in layer_modules and isinstance(module, nn.Linear | Conv1D)
    ]


def get_final_norm(model: PreTrainedModel) -> nn.Module:
    """Return the norm between the last decoder layer of `model` and its output head."""
    children = dict(model.get_decoder().named_children())
    for name in FINAL_NORM_NAMES:
        if name in children:
            return children[name]
    raise InputError(f"Cannot locate the final norm of {type(model).__name__}.")


def get_valid_layer_counts(config: PreTrainedConfig) -> list[int]:
    """Return the depths to which a model with `config` can be truncated, in ascending order."""
    text_config = config.get_text_config()
    depth = text_config.num_hidden_layers
    # Per-layer embeddings and KV sharing make the lower layers' shapes depend on the depth.
    if any(
        getattr(text_config, name, None)
        for name in ("hidden_size_per_layer_input", "num_kv_shared_layers")
    ):
        return [depth]
    layer_types = getattr(text_config, "layer_types", None) or ["full_attention"] * depth
    # Gemma 4's config converts the last layer to full attention.
    ends_with_any_type = not text_config.model_type.startswith("gemma4")
    return [
        count
        for count in range(1, depth + 1)
        # The KV caches of hybrid models require a layer of each type.
        if set(layer_types[:count]) == set(layer_types)
        and (ends_with_any_type or layer_types[count - 1] == "full_attention")
    ]


def truncate_config(config: PreTrainedConfig, layer_count: int) -> PreTrainedConfig:
    """Return a copy of `config` that describes only the first `layer_count` decoder layers."""
    valid_counts = get_valid_layer_counts(config)
    if layer_count not in valid_counts:
        raise InputError(f"layer_count must be one of {valid_counts}, got {layer_count}.")
    config = deepcopy(config)
    text_config = config.get_text_config()
    depth = text_config.num_hidden_layers
    layer_overrides = text_config.to_dict().get("per_layer_config", {})
    text_config.per_layer_config = None
    for name, value in list(vars(text_config).items()):
        is_per_layer = isinstance(value, list | tuple) and len(value) == depth
        if is_per_layer and name != "architectures" and not name.endswith("token_id"):
            setattr(text_config, name, value[:layer_count])
    text_config.num_hidden_layers = layer_count
    if layer_overrides:
        text_config.per_layer_config = {
            index: values for index, values in layer_overrides.items() if int(index) < layer_count
        }
    return config
