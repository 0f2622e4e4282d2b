"""Compiles decoder layers, which fuses the elementwise operations before and after attention."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from judge_core.modeling.attention import register_attention
from judge_core.modeling.types import COMPILE


def install_compiled_forward(layers: Iterable[nn.Module]) -> None:
    """Make `layers` run compiled whenever their attention function's `optimizations` say so."""
    for layer in layers:
        if "forward" not in vars(layer):
            register_attention(exclude_from_compilation=True)
            # With dynamic shapes, one compilation serves every layer and every token count.
            compiled = torch.compile(layer.forward, dynamic=True)
            layer.forward = partial(_dispatch_forward, layer.forward, compiled)


def _dispatch_forward(eager: Callable, compiled: Callable, *args: Any, **kwargs: Any) -> Any:
    optimizations = getattr(kwargs.get("attention_function"), "optimizations", ())
    return (compiled if COMPILE in optimizations else eager)(*args, **kwargs)
