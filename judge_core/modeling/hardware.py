"""Hardware detection that avoids importing torch, so that a fully cached run starts quickly."""

import os
import shutil
from pathlib import Path

from judge_core.modeling.types import Precision

CPU_INFO_PATH = Path("/proc/cpuinfo")
CPU_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}
# NVIDIA, AMD and WSL.
GPU_DEVICE_PATHS = (Path("/dev/nvidiactl"), Path("/dev/kfd"), Path("/dev/dxg"))


def has_gpu_driver() -> bool:
    """Return whether a CUDA or ROCm driver is installed."""
    has_tool = any(map(shutil.which, ("nvidia-smi", "rocm-smi")))
    return has_tool or any(path.exists() for path in GPU_DEVICE_PATHS)


def limit_openmp_spinning() -> None:
    """Make idle OpenMP threads sleep. Takes effect only before torch is first imported.

    By default they spin for milliseconds after each operation, so if another process needs a
    core, every operation waits for a descheduled thread.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        # GNU OpenMP still spins for this many iterations, which spans consecutive operations.
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def resolve_precision(precision: Precision) -> Precision:
    """Resolve `auto` to bfloat16 if the hardware supports it. Emulation is slower than float32."""
    if precision != "auto":
        return precision
    return "bfloat16" if _supports_bfloat16() else "float32"


def _supports_bfloat16() -> bool:
    if CPU_INFO_PATH.exists() and not has_gpu_driver():
        return not CPU_BFLOAT16_FLAGS.isdisjoint(CPU_INFO_PATH.read_text().split())
    import torch

    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if torch.backends.mps.is_available():
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return any(map(torch.cpu.get_capabilities().get, CPU_BFLOAT16_FLAGS))
