"""`judge doctor`"""

import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from judge_core.errors import EngineError
from judge_core.formatting import format_count

PACKAGES = ("judgesmith", "torch", "transformers", "peft", "accelerate", "bitsandbytes", "vllm")


def run_command() -> None:
    """Check the GPU driver, the memory and both engines, and print what a bug report needs."""
    checks: dict[str, Callable[[], str]] = {
        "Platform": lambda: f"{platform.platform()}, Python {platform.python_version()}",
        "Packages": _describe_packages,
        "Memory": _describe_memory,
        "GPU driver": _describe_driver,
        "Device": _describe_device,
        "Transformers engine": partial(_check_engine, "transformers"),
        "vLLM engine": partial(_check_engine, "vllm"),
    }
    failed_names = []
    for name, check in checks.items():
        try:
            result = check()
        except Exception as error:  # A broken installation can raise anything.
            result = f"FAILED: {type(error).__name__}: {error}"
            failed_names.append(name)
        print(f"{name}: {result}", flush=True)
    if failed_names:
        raise EngineError(f"These checks failed: {', '.join(failed_names)}.")


def _describe_packages() -> str:
    from importlib.metadata import distributions

    versions = {package.name: package.version for package in distributions()}
    return ", ".join(f"{name} {versions.get(name, 'not installed')}" for name in PACKAGES)


def _describe_memory() -> str:
    import psutil

    from judge_core.filesystem import get_cache_directory

    memory, directory = psutil.virtual_memory(), get_cache_directory()
    return (
        f"{memory.available / 1e9:.1f} of {memory.total / 1e9:.1f} GB available; "
        f"{shutil.disk_usage(directory).free / 1e9:.1f} GB of disk free in {directory}"
    )


def _describe_driver() -> str:
    from judge_train.hardware import validate_cuda_driver

    validate_cuda_driver()
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi not found"
    query = "--query-gpu=name,driver_version,memory.free,memory.total"
    command = ["nvidia-smi", query, "--format=csv,noheader"]
    return "; ".join(subprocess.check_output(command, text=True, timeout=30).splitlines())


def _describe_device() -> str:
    import torch

    from judge_core.modeling.device import get_default_device
    from judge_core.modeling.hardware import resolve_precision

    return (
        f"{get_default_device()}, precision {resolve_precision('auto')}, "
        f"{format_count(torch.get_num_threads(), 'CPU thread')}, torch built for CUDA "
        f"{torch.version.cuda}"
    )


def _check_engine(backend_name: str) -> str:
    from judge_serve.engines.local.diagnostics import check_backend, save_test_model
    from judge_serve.engines.local.vllm_process import find_vllm

    details = ""
    if backend_name == "vllm":
        if not (command := find_vllm()):
            return "skipped, because the `vllm` command was not found"
        details = f" ({command})"
    with tempfile.TemporaryDirectory() as directory:
        difference = check_backend(backend_name, save_test_model(Path(directory)))
    return f"OK, probabilities within {difference:.0e} of the reference{details}"
