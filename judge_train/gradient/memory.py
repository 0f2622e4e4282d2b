"""Estimate the peak memory of training from the model config, before loading any weights."""

from dataclasses import dataclass

import psutil
import torch

from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.loader import build_empty_model
from judge_core.modeling.upcast import should_upcast
from judge_core.modeling.weights import Weights
from judge_train.config import FitConfig

RUNTIME_BYTES = 1e9
BYTES_PER_QUANTIZED_PARAMETER = 0.6
# The parameter, its gradient, momentum, update and best value, all in float32.
BYTES_PER_ADAPTER_PARAMETER = 20
# A critique token's logit, its float32 copies and its gradient.
BYTES_PER_LOGIT = 14


@dataclass(frozen=True)
class MemoryEstimate:
    """Memory per process, in bytes."""

    training_bytes: float
    checkpointed_bytes: float
    """For training with activation checkpointing."""
    inference_bytes: float
    """For the unquantized base model, which calibration loads on one device."""
    available_bytes: float

    def needs_checkpointing(self) -> bool:
        """Return whether training without activation checkpointing risks running out of memory."""
        return self.training_bytes > 0.8 * self.available_bytes


def estimate_memory(
    weights: Weights,
    config: FitConfig,
    token_count: int,
    critique_token_count: int,
    device: torch.device,
    world_size: int,
) -> MemoryEstimate:
    """Return the approximate peak memory of a training process.

    Args:
        weights: The base model.
        config: The fit's settings.
        token_count: The tokens in a forward pass.
        critique_token_count: How many of them need logits over the whole vocabulary.
        device: The device whose free memory is reported.
        world_size: The number of processes.
    """
    model = build_empty_model(weights)
    text_config = model.config.get_text_config()
    hidden_size, layer_count = text_config.hidden_size, text_config.num_hidden_layers
    intermediate_size = getattr(text_config, "intermediate_size", None) or 4 * hidden_size
    element_size = 2 if resolve_precision(config.precision) == "bfloat16" else 4
    weight_size = 2 if should_upcast(model.config, config.precision, device) else element_size

    base_bytes: float = model.num_parameters() * weight_size
    inference_bytes = RUNTIME_BYTES + base_bytes
    if config.quantize:
        saving_per_parameter = weight_size - BYTES_PER_QUANTIZED_PARAMETER
        base_bytes -= model.num_parameters(exclude_embeddings=True) * saving_per_parameter
    adapted_layers = min(layer_count, config.top_layers or layer_count)
    adapter_parameters = adapted_layers * config.rank * (11 * hidden_size + 3 * intermediate_size)
    parameter_bytes = base_bytes + adapter_parameters * BYTES_PER_ADAPTER_PARAMETER
    fixed_bytes = RUNTIME_BYTES + parameter_bytes / (world_size if config.sharding == "fsdp" else 1)
    fixed_bytes += critique_token_count * text_config.vocab_size * BYTES_PER_LOGIT

    layer_activation_bytes = token_count * element_size * (16 * hidden_size + 4 * intermediate_size)
    layer_input_bytes = token_count * element_size * hidden_size
    if device.type == "cuda":
        available_bytes = torch.cuda.mem_get_info(device)[0]
    else:
        available_bytes = psutil.virtual_memory().available / world_size
    return MemoryEstimate(
        fixed_bytes + adapted_layers * layer_activation_bytes,
        fixed_bytes + adapted_layers * layer_input_bytes + 2 * layer_activation_bytes,
        inference_bytes,
        available_bytes,
    )
