"""Load the base model and add a trainable LoRA adapter."""

from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from safetensors.torch import load_file
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from judge_core.modeling.architecture import get_decoder_linear_names
from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.loader import load_base_model
from judge_core.modeling.weights import Weights
from judge_train.closed_form.adapter import HEAD_MODULE, LORA_A, LORA_B, WEIGHTS_FILENAME
from judge_train.config import FitConfig

# The projections whose first ranks hold the solution in an older `method: solve` adapter.
SOLVED_PROJECTIONS = {"q_proj", "o_proj", "down_proj"}


def load_trainable_base(
    weights: Weights, config: FitConfig, device: torch.device
) -> PreTrainedModel:
    """Load the base model of `weights` onto `device`, in 4 bits if `config.quantize` is set."""
    options: dict[str, Any] = {}
    if config.quantize:
        dtype = getattr(torch, resolve_precision(config.precision))
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            # FSDP shards only weights that are stored as floats.
            bnb_4bit_quant_storage=dtype if config.sharding == "fsdp" else torch.uint8,
        )
    model = load_base_model(weights, config.precision, device, **options)
    for module in model.modules():
        # Otherwise evaluation repacks 4-bit weights into a format without a backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def add_adapter(model: PreTrainedModel, weights: Weights, config: FitConfig) -> Any:
    """Inject `weights.adapter`, or a new adapter shaped by `config`, and return the `PeftModel`.

    An adapter that holds only a closed-form head is extended to the decoder. The head is frozen.
    """
    torch.manual_seed(config.seed)
    peft_model: Any
    if weights.adapter is None:
        peft_model = get_peft_model(model, _build_lora_config(model, weights, config))
    elif (saved := LoraConfig.from_pretrained(weights.adapter)).target_modules == {HEAD_MODULE}:
        lora_config = _build_lora_config(model, weights, config)
        lora_config.target_modules.add(HEAD_MODULE)
        lora_config.rank_pattern = {HEAD_MODULE: saved.r}
        lora_config.alpha_pattern = {HEAD_MODULE: saved.lora_alpha}
        peft_model = get_peft_model(model, lora_config)
        head_tensors = load_file(weights.adapter / WEIGHTS_FILENAME)
        for name, matrix in (("lora_A", LORA_A), ("lora_B", LORA_B)):
            weight = getattr(model.get_output_embeddings(), name)["default"].weight
            weight.data.copy_(head_tensors[matrix])
    else:
        peft_model = PeftModel.from_pretrained(model, weights.adapter, is_trainable=True)
    model.get_output_embeddings().requires_grad_(False)
    for module in peft_model.modules():
        if type(module) is LoraLinear:
            module.forward = partial(_forward_fused_lora, module)
    return peft_model


def build_frozen_masks(parameters: dict[str, Tensor], solved_ranks: int) -> dict[Tensor, Tensor]:
    """Return masks of the first `solved_ranks` ranks of the `SOLVED_PROJECTIONS` in `parameters`.

    Those ranks hold weights of a much larger scale, which a gradient step would corrupt.
    """
    masks = {}
    for name, parameter in parameters.items():
        if solved_ranks and SOLVED_PROJECTIONS.intersection(name.split(".")):
            rank_dimension = int("lora_B" in name)
            ranks = torch.arange(parameter.shape[rank_dimension], device=parameter.device)
            masks[parameter] = (ranks < solved_ranks).unsqueeze(1 - rank_dimension)
    return masks


def _build_lora_config(model: PreTrainedModel, weights: Weights, config: FitConfig) -> LoraConfig:
    # The output head is excluded because vLLM ignores an adapter on it, with only a warning.
    names = get_decoder_linear_names(model, config.top_layers)
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=config.rank,
        lora_alpha=2 * config.rank,
        target_modules=names,
        fan_in_fan_out=isinstance(model.get_submodule(names[0]), Conv1D),
        revision=weights.hub_revision,
    )


def _forward_fused_lora(layer: Any, inputs: Tensor) -> Tensor:
    """Compute peft's forward pass in the dtype of `inputs`, fusing the scale and the addition."""
    if layer.disable_adapters:
        return layer.base_layer(inputs)
    flat_inputs = inputs.flatten(0, -2)
    down_weight = layer.lora_A["default"].weight.to(inputs.dtype)
    up_weight = (layer.lora_B["default"].weight * layer.scaling["default"]).to(inputs.dtype)
    output = torch.addmm(layer.base_layer(flat_inputs), flat_inputs @ down_weight.T, up_weight.T)
    return output.unflatten(0, inputs.shape[:-1])
