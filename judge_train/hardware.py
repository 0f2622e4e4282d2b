"""Measure the speed and the memory of the device that a fit runs on."""

import time
from dataclasses import dataclass

import psutil
import torch

from judge_core.errors import EngineError
from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.types import Precision

MEASUREMENT_SECONDS = 0.5
# A decoder's throughput as a fraction of a plain matrix product's. The CPU value is SmolLM3-3B's,
# and the GPU value is assumed.
CPU_EFFICIENCY = 0.8
GPU_EFFICIENCY = 0.3


@dataclass(frozen=True)
class Hardware:
    """The properties of a device that determine which plans fit the time budget."""

    device_type: str
    flops_per_second: float
    """The expected throughput of a decoder's forward pass."""
    memory_bytes: float


def measure_hardware(device: torch.device, precision: Precision) -> Hardware:
    """Time matrix products at `precision` on `device`, under the machine's current load."""
    is_cuda = device.type == "cuda"
    size = 4096 if is_cuda else 1024
    dtype = getattr(torch, resolve_precision(precision))
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    (matrix @ matrix)[0, 0].item()  # Warm up. `item` waits for the device.
    product_count, start_time = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start_time) < MEASUREMENT_SECONDS or not product_count:
        (matrix @ matrix)[0, 0].item()
        product_count += 1
    efficiency = CPU_EFFICIENCY if device.type == "cpu" else GPU_EFFICIENCY
    return Hardware(
        device.type,
        efficiency * product_count * 2 * size**3 / seconds,
        torch.cuda.mem_get_info(device)[0] if is_cuda else psutil.virtual_memory().available,
    )


def validate_cuda_driver() -> None:
    """Raise `EngineError` if a GPU is visible but unusable, instead of falling back to the CPU."""
    # `device_count` queries NVML, which also works with a driver that is too old for torch.
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise EngineError(
            f"A GPU is present, but its driver cannot run torch {torch.__version__} (CUDA "
            f"{torch.version.cuda}). Update the driver, install a torch build for an older CUDA "
            f'version, or set CUDA_VISIBLE_DEVICES="" to fit on the CPU. CUDA reported: {error}'
        ) from error
