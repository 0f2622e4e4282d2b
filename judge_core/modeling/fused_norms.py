"""Replaces Transformers' RMS norms, which launch eight kernels, with torch's fused one."""

from typing import Any

import torch
from torch import nn


@torch.no_grad()
def fuse_norms(model: nn.Module) -> None:
    """Replace each RMS norm of `model` that gives the same output as `nn.RMSNorm`."""
    for name, norm in list(model.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and (fused := _build_fused_norm(norm)):
            model.set_submodule(name, fused)


def _build_fused_norm(norm: Any) -> nn.RMSNorm | None:
    try:
        fused = nn.RMSNorm(len(norm.weight), norm.variance_epsilon)
        fused.weight = norm.weight
        inputs = torch.linspace(-1, 3, len(norm.weight)).to(norm.weight)[None, None]
        is_equal = torch.allclose(fused(inputs), norm(inputs), rtol=0.02, atol=1e-4)
    except AttributeError, RuntimeError, TypeError, ValueError:  # The norm has another interface.
        return None
    return fused if is_equal else None
