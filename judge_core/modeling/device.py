"""Device selection and memory."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from numpy.typing import ArrayLike

from judge_core.errors import EngineError
from judge_core.modeling.errors import is_out_of_memory


def get_default_device() -> torch.device:
    """Return CUDA if it is available, else MPS, else the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def get_device_name(device: torch.device) -> str:
    """Return the model name of a CUDA `device`, and otherwise its type."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def copy_to_device(indices: ArrayLike, device: torch.device) -> torch.Tensor:
    """Copy integer `indices` to `device` without synchronizing with queued kernels."""
    tensor = torch.as_tensor(indices, dtype=torch.long)
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def get_kv_cache_budget(device: torch.device) -> float:
    """Return the bytes on `device` that the KV cache of a generation batch may use."""
    if device.type != "cuda":
        return min(2e9, psutil.virtual_memory().available / 4)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached_bytes) / 3


def release_memory() -> None:
    """Collect garbage and return cached GPU memory to the driver."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@contextmanager
def translate_out_of_memory(remedy: str) -> Iterator[None]:
    """Raise `EngineError` with `remedy` if an allocation fails."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise EngineError(f"Out of memory. {remedy}") from error
        raise
