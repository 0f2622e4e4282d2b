"""Float32 computation on 16-bit weights, which halves a large model's memory on a CPU."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.types import Precision

MIN_DECODER_PARAMETERS = 5e8
# A tile is 16 MB in float32. A larger buffer is remapped, and page-faults, on every allocation.
# It is square because a product with few weight rows spends its time on packing the inputs.
TILE_SIZE = 2048


def should_upcast(config: PreTrainedConfig, precision: Precision, device: torch.device) -> bool:
    """Return whether a model with `config` keeps 16-bit weights at `precision` on `device`."""
    text_config = config.get_text_config()
    approximate_parameters = 12 * text_config.num_hidden_layers * text_config.hidden_size**2
    return (
        device.type == "cpu"
        and resolve_precision(precision) == "float32"
        and config.dtype in (torch.bfloat16, torch.float16)
        and not getattr(config, "quantization_config", None)
        and approximate_parameters >= MIN_DECODER_PARAMETERS
    )


class UpcastLinear(nn.Linear):
    """A frozen linear layer that stores a 16-bit weight and computes in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight = nn.Parameter(linear.weight.data, requires_grad=False)
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the float32 linear projection of `inputs`."""
        outputs = _UpcastMatmul.apply(inputs.flatten(0, -2), self.weight)
        outputs = outputs.unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


def convert_to_float32_compute(model: PreTrainedModel) -> None:
    """Make the 16-bit `model` compute in float32. Only its linear weights stay 16-bit."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Linear:
            model.set_submodule(name, UpcastLinear(module))
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not (isinstance(module, UpcastLinear) and name == "weight"):
                parameter.data = parameter.data.float()
    # Buffers that the constructor computes, such as Gemma's embedding scale, were rounded.
    with init_empty_weights(include_buffers=False):
        reference = type(model)(model.config)
    checkpoint_names = model.state_dict().keys()
    for name, buffer in model.named_buffers():
        if buffer.is_floating_point():
            source = buffer if name in checkpoint_names else reference.get_buffer(name)
            buffer.data = source.float()


class _UpcastMatmul(torch.autograd.Function):
    """`inputs @ weight.float().T`, without storing a float32 copy of `weight`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        outputs = inputs.new_empty(len(inputs), len(weight))
        for rows, columns, tile in _iter_float32_tiles(weight):
            outputs[:, rows].addmm_(inputs[:, columns], tile.T, beta=int(columns.start > 0))
        return outputs

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor, None]:
        (output_grad,), (weight,) = output_grads, ctx.saved_tensors
        input_grad = output_grad.new_zeros(len(output_grad), weight.shape[1])
        for rows, columns, tile in _iter_float32_tiles(weight):
            input_grad[:, columns].addmm_(output_grad[:, rows], tile)
        return input_grad, None


def _iter_float32_tiles(weight: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the rows, the columns and the values of each tile. The tiles share one buffer."""
    buffer = weight.new_empty([min(size, TILE_SIZE) for size in weight.shape], dtype=torch.float32)
    for starts in product(*(range(0, size, TILE_SIZE) for size in weight.shape)):
        rows, columns = (slice(start, start + TILE_SIZE) for start in starts)
        tile = weight[rows, columns]
        yield rows, columns, buffer[: tile.shape[0], : tile.shape[1]].copy_(tile)
