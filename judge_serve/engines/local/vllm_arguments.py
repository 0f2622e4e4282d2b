"""Builds the command line of `vllm serve`, and the merged models that it loads."""

import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from judge_core.errors import EngineError, InputError
from judge_core.filesystem import get_cache_directory
from judge_core.modeling.device import get_default_device, release_memory
from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.loader import build_empty_model, save_merged_model
from judge_core.modeling.types import Precision
from judge_core.modeling.weights import Weights
from judge_serve.engines.local.identity import parse_vllm_flags
from judge_serve.options import JudgeOptions

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
MAX_CACHED_MODELS = 3
MAX_GPU_FRACTION = 0.9
# The server's CUDA context is allocated before vLLM checks the free memory.
GPU_FRACTION_MARGIN = 0.04
MIN_GPU_FRACTION = 0.08


def build_vllm_arguments(
    served_weights: Sequence[Weights],
    options: JudgeOptions,
    context_length: int,
    other_models: Sequence[Weights] = (),
) -> list[str]:
    """Return the arguments of `vllm serve`.

    Args:
        served_weights: The weights to serve, all with the same base model.
        options: The engine settings. Its `vllm_args` come last, so they take precedence.
        context_length: The maximum sequence length.
        other_models: The models of other servers that need memory on the same GPU.
    """
    weights, precision = served_weights[0], resolve_precision(options.precision)
    adapters = {served.name: served.adapter for served in served_weights if served.adapter}
    is_merged = weights.layer_count is not None or (
        bool(adapters) and len(served_weights) == 1 and not options.vllm_lora
    )
    if get_default_device().type == "cuda":
        _validate_gpu_precision(precision, uses_lora=bool(adapters) and not is_merged)
        # In bfloat16, the logits of two labels can round to the same value.
        device_arguments = ["--hf-overrides", json.dumps({"head_dtype": "float32"})]
        if "--gpu-memory-utilization" not in parse_vllm_flags(options.vllm_args):
            fraction = _get_gpu_fraction(weights, precision, other_models)
            device_arguments += ["--gpu-memory-utilization", f"{fraction:.2f}"]
    else:
        # The prefix cache holds whole blocks, and the CPU default of 128 exceeds many responses.
        device_arguments = ["--enforce-eager", "--block-size", "32"]
    if is_merged:
        directory = _get_merged_directory(weights, precision)
        arguments = [str(directory), "--served-model-name", weights.name]
    else:
        arguments = [weights.base, "--served-model-name", weights.without_adapter().name]
        if revision := weights.hub_revision:
            arguments += ["--revision", revision, "--tokenizer-revision", revision]
        arguments += _build_lora_arguments(adapters)
    arguments += ["--dtype", precision, "--max-model-len", str(context_length)]
    arguments += ["--generation-config", "vllm", "--language-model-only"]
    return [*arguments, *device_arguments, *options.vllm_args]


def _validate_gpu_precision(precision: Precision, uses_lora: bool) -> None:
    if precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise InputError("vLLM cannot use bfloat16 on this GPU. Set precision to auto or float32.")
    if precision == "float32" and uses_lora:
        raise InputError("vLLM cannot apply an adapter in float32 on a GPU. Drop --vllm-lora.")


def _get_gpu_fraction(
    weights: Weights, precision: Precision, other_models: Sequence[Weights]
) -> float:
    """Give each model the memory of its weights and an equal part of the remainder."""
    release_memory()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    free_fraction = free_bytes / total_bytes - GPU_FRACTION_MARGIN
    if free_fraction < MIN_GPU_FRACTION:
        raise EngineError(
            f"Only {free_bytes / 1e9:.1f} GB of the GPU's {total_bytes / 1e9:.1f} GB are free. "
            "Close other local judges, or load each with --vllm-arg=--gpu-memory-utilization=F."
        )
    if not other_models:
        return min(MAX_GPU_FRACTION, free_fraction)
    bytes_per_parameter = 2 if precision == "bfloat16" else 4
    weight_fractions = [
        build_empty_model(model).num_parameters() * bytes_per_parameter / total_bytes
        for model in (weights, *other_models)
    ]
    remaining_fraction = max(0, MAX_GPU_FRACTION - sum(weight_fractions))
    return min(weight_fractions[0] + remaining_fraction / len(weight_fractions), free_fraction)


def _build_lora_arguments(adapters: dict[str, Path]) -> list[str]:
    if not adapters:
        return []
    max_rank = max(
        json.loads((path / "adapter_config.json").read_bytes())["r"] for path in adapters.values()
    )
    return [
        *("--enable-lora", "--max-loras", str(len(adapters))),
        *("--max-lora-rank", str(next(rank for rank in LORA_RANKS if rank >= max_rank))),
        "--lora-modules",
        *(json.dumps({"name": name, "path": str(path)}) for name, path in adapters.items()),
    ]


def _get_merged_directory(weights: Weights, precision: Precision) -> Path:
    """Merge `weights` into a least-recently-used cache. vLLM serves merged weights faster."""
    root = get_cache_directory() / "merged"
    directory = root / f"{weights.name}-{precision}"
    if not directory.exists():
        root.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as temporary_directory:
            model_directory = Path(temporary_directory) / "model"
            save_merged_model(weights, precision, model_directory)
            with suppress(OSError):  # Another process has merged the same weights.
                model_directory.rename(directory)
    os.utime(directory)
    for stale_directory in sorted(root.glob("judge-*"), key=os.path.getmtime)[:-MAX_CACHED_MODELS]:
        shutil.rmtree(stale_directory, ignore_errors=True)
    return directory
