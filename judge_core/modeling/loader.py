"""Loads base models and merges adapters into them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from judge_core.errors import InputError
from judge_core.modeling.architecture import get_decoder_layers, truncate_config
from judge_core.modeling.errors import translate_load_errors
from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.types import Precision
from judge_core.modeling.upcast import UpcastLinear, convert_to_float32_compute, should_upcast
from judge_core.modeling.weights import Weights

# vLLM reads these for a multimodal architecture, even if it serves only text.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# Transformers can dequantize these formats while loading. Their kernels have no backward pass.
DEQUANTIZED_METHODS = ("mxfp4", "fp8", "compressed-tensors")


def load_config(weights: Weights) -> PreTrainedConfig:
    """Return the base model's config, truncated to `weights.layer_count`."""
    config = weights.load_pretrained("AutoConfig")
    return config if weights.layer_count is None else truncate_config(config, weights.layer_count)


def build_empty_model(weights: Weights) -> PreTrainedModel:
    """Build the base model of `weights` on the meta device, without reading its checkpoint."""
    config = load_config(weights)
    with translate_load_errors(f"{weights.base} as a causal language model"), torch.device("meta"):
        return getattr(transformers, _get_auto_class(config)).from_config(config)


def validate_base_model(weights: Weights) -> None:
    """Raise `InputError` if no adapter can be trained on, and merged into, `weights.base`."""
    method = _get_quantization(load_config(weights)).get("quant_method")
    if method not in (None, "bitsandbytes", *DEQUANTIZED_METHODS):
        raise InputError(
            f"{weights.base} is quantized with {method}, so an adapter cannot be merged into it. "
            "Pass the unquantized model as `base`, with `quantize: true` to train in 4 bits."
        )
    get_decoder_layers(build_empty_model(weights))


def load_base_model(
    weights: Weights,
    precision: Precision,
    device: torch.device,
    *,
    allow_upcast: bool = True,
    dequantize: bool = True,
    **options: Any,
) -> PreTrainedModel:
    """Load the base model of `weights`, without its adapter.

    Args:
        weights: The model to load.
        precision: The compute precision.
        device: The target device.
        allow_upcast: Keep 16-bit weights where `should_upcast` is true.
        dequantize: Dequantize a checkpoint in one of `DEQUANTIZED_METHODS`, as an adapter requires.
        **options: Arguments of `from_pretrained`.
    """
    config = load_config(weights)
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The SDPA kernel has no soft cap.
    if dequantize and _get_quantization(config).get("quant_method") in DEQUANTIZED_METHODS:
        config.quantization_config["dequantize"] = True
        options.pop("quantization_config", None)
    upcast = (
        allow_upcast
        and "quantization_config" not in options
        and should_upcast(config, precision, device)
    )
    with _suppress_load_report():
        model, loading_info = weights.load_pretrained(
            _get_auto_class(config),
            config=config,
            dtype=config.dtype if upcast else getattr(torch, resolve_precision(precision)),
            device_map={"": device},
            output_loading_info=True,
            **options,
        )
    if missing_names := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"The checkpoint of {weights.base} lacks {len(missing_names)} tensors of a causal "
            f"language model, such as {missing_names[0]}. Download it again or use another model."
        )
    if upcast:
        convert_to_float32_compute(model)
    if weights.layer_count is not None:
        _untie_head(model)
    return model


def load_merged_model(
    weights: Weights, precision: Precision, device: torch.device
) -> PreTrainedModel:
    """Load `weights` for inference at `precision` on `device`, with the adapter applied.

    The adapter stays unmerged in the output head and in upcast layers, which compute in float32:
    merging would round it to 16 bits there.
    """
    model = load_base_model(weights, precision, device, dequantize=weights.adapter is not None)
    _merge_adapter(model, weights, keep_float32=True)
    return model.eval()


def save_merged_model(weights: Weights, precision: Precision, directory: Path) -> None:
    """Write `weights` to `directory` as a standard model at `precision`, with its tokenizer."""
    model = load_base_model(weights, precision, torch.device("cpu"), allow_upcast=False)
    _merge_adapter(model, weights, keep_float32=False)
    tokenizer = weights.load_pretrained("AutoTokenizer")
    try:
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    except Exception as error:  # safetensors and tokenizers do not raise OSError.
        raise InputError(
            f"Cannot write the merged model to {directory}: {error}. Free some disk space."
        ) from error
    if model.config.get_text_config() is not model.config:
        _copy_processor_files(weights, directory)


def round_stochastically(values: Tensor) -> Tensor:
    """Round float32 `values` to the bfloat16 grid without bias, using a fixed random dither.

    Base weights already lie on that grid, so rounding to nearest would erase every update below
    half a step, which is much of what an adapter learns.
    """
    bits = values.contiguous().view(torch.int32) + _get_dither(values.shape, values.device)
    return bits.bitwise_and_(-(1 << 16)).view(torch.float32)


@lru_cache(16)
def _get_dither(shape: torch.Size, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(1 << 16, shape, generator=generator, dtype=torch.int32).to(device)


@torch.no_grad()
def _merge_adapter(model: PreTrainedModel, weights: Weights, keep_float32: bool) -> None:
    if weights.adapter is None:
        return
    from peft import PeftModel
    from peft.tuners.lora import LoraLayer, ParamWrapper

    if _get_quantization(model.config).get("quant_method") == "bitsandbytes":
        model.dequantize()
    with translate_load_errors(f"the adapter in {weights.adapter}"):
        PeftModel.from_pretrained(model, weights.adapter, torch_device="cpu")
    head = model.get_output_embeddings()
    # Reversed, because peft nests the wrappers of a module's expert tensors.
    for name, layer in reversed(list(model.named_modules())):
        if not isinstance(layer, LoraLayer):
            continue
        base_layer = layer.get_base_layer()
        if keep_float32 and (layer is head or isinstance(base_layer, UpcastLinear)):
            continue
        is_expert_tensor = isinstance(layer, ParamWrapper)
        weight = getattr(base_layer, layer.parameter_name if is_expert_tensor else "weight")
        merged = weight.float() + layer.get_delta_weight("default").float()
        weight.copy_(round_stochastically(merged) if weight.dtype == torch.bfloat16 else merged)
        model.set_submodule(name, base_layer)
    _get_dither.cache_clear()


def _get_auto_class(config: PreTrainedConfig) -> str:
    # Some multimodal models, such as Mistral 3, are not registered as causal language models.
    is_multimodal_only = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return "AutoModelForImageTextToText" if is_multimodal_only else "AutoModelForCausalLM"


def _get_quantization(config: PreTrainedConfig) -> dict[str, Any]:
    return dict(getattr(config, "quantization_config", None) or {})


def _untie_head(model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _copy_processor_files(weights: Weights, directory: Path) -> None:
    for name in PROCESSOR_FILES:
        try:
            source = cached_file(weights.base, name, revision=weights.hub_revision)
        except OSError:  # A model has only some of these files.
            continue
        if source:
            Path(source).copy(directory / name)


@contextmanager
def _suppress_load_report() -> Iterator[None]:
    """Hide Transformers' table of unused tensors, which would list every truncated layer."""

    def is_other_record(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    transformers_logger = logging.getLogger("transformers.modeling_utils")
    transformers_logger.addFilter(is_other_record)
    try:
        yield
    finally:
        transformers_logger.removeFilter(is_other_record)
