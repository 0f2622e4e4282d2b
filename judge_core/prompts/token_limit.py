"""The default prompt length limit, and token counts without a tokenizer."""

from typing import TYPE_CHECKING

import psutil

from judge_core.modeling.hardware import has_gpu_driver
from judge_core.modeling.weights import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DEFAULT_MAX_TOKENS = 8192
"""The limit where the model or the memory is unknown, and the lowest that memory can cause."""
MEMORY_FRACTION = 0.5
"""Of the memory left after the weights. The remainder covers batching and other processes."""
BYTES_PER_VALUE = 2
BYTES_PER_MASK_ENTRY = 4
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def estimate_token_count(text: str) -> float:
    """Estimate the tokens in `text`: 4 ASCII, 2 Cyrillic or 1 Chinese character per token."""
    ascii_count = len(text.encode("ascii", errors="ignore"))
    continuation_byte_count = len(text.encode(errors="replace")) - len(text)
    return ascii_count / 4 + continuation_byte_count / 2


def get_default_max_tokens(weights: Weights) -> int:
    """Return the longest prompt that this machine's memory holds for the model `weights`.

    It depends on the total memory, not the free memory, so that every run has the same limit.
    """
    if weights.get_context_length() <= DEFAULT_MAX_TOKENS:
        return DEFAULT_MAX_TOKENS
    memory_bytes = psutil.virtual_memory().total
    if has_gpu_driver():
        import torch

        if torch.cuda.is_available():
            memory_bytes = torch.cuda.get_device_properties(0).total_memory
    config = weights.load_pretrained("AutoConfig").get_text_config()
    return compute_memory_token_limit(config, memory_bytes)


def compute_memory_token_limit(config: PreTrainedConfig, memory_bytes: float) -> int:
    """Return the longest prompt, as a power of two, that fits in `memory_bytes`.

    The estimate covers the weights of the decoder `config`, the KV cache, a dense attention mask
    and the activations of checkpointed training, so that one limit serves training and inference.
    """
    hidden_size, layer_count = config.hidden_size, config.num_hidden_layers
    mlp_size = getattr(config, "intermediate_size", None)
    mlp_size = mlp_size if isinstance(mlp_size, int) else 4 * hidden_size
    expert_count = max(getattr(config, name, None) or 1 for name in _EXPERT_COUNT_KEYS)
    expert_size = getattr(config, "moe_intermediate_size", None) or mlp_size
    layer_size = hidden_size * (4 * hidden_size + 3 * expert_count * expert_size)
    weight_count = layer_count * layer_size + 2 * config.vocab_size * hidden_size
    # The KV cache is counted without grouped-query attention, which also covers the checkpoints.
    values_per_token = 2 * layer_count * hidden_size + 2 * (16 * hidden_size + 4 * mlp_size)
    budget = MEMORY_FRACTION * (memory_bytes - BYTES_PER_VALUE * weight_count)

    def estimate_bytes(length: int) -> int:
        return BYTES_PER_VALUE * values_per_token * length + BYTES_PER_MASK_ENTRY * length**2

    limit = DEFAULT_MAX_TOKENS
    while estimate_bytes(2 * limit) <= budget:
        limit *= 2
    return limit
