"""The Muon optimizer: Nesterov momentum with an orthogonalized update for each matrix.

Judge prompts are similar, so the gradient is dominated by one direction that shifts all verdicts
equally. Orthogonalization gives the directions that discriminate between rows the same magnitude.
`torch.optim.Muon` processes one matrix at a time in bfloat16, which is slow for hundreds of small
matrices and on CPUs without that dtype. This one batches matrices of equal shape in float32.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from judge_train.gradient.distributed import gather_shards, shard_like

MOMENTUM = 0.9
# Keller Jordan's coefficients, whose iteration moves all singular values close to 1.
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Muon with one parameter group per matrix shape.

    A group's stacked, unsharded `momentum_buffer` is in the state of its first parameter.

    Args:
        params: The matrices to optimize.
        lr: The learning rate, scaled so that updates have about the RMS of AdamW's.
        frozen_masks: For some of `params`, a boolean mask of whole rows or columns to keep fixed.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        frozen_masks: Mapping[Tensor, Tensor] | None = None,
    ) -> None:
        params_by_shape = defaultdict(list)
        for parameter in params:
            params_by_shape[parameter.shape].append(parameter)
        groups = [{"params": group} for group in params_by_shape.values()]
        super().__init__(groups, {"lr": lr, "foreach": True})
        self.frozen_masks = frozen_masks or {}
        for shape, group in params_by_shape.items():
            buffer = torch.zeros(len(group), *shape, device=group[0].device)
            self.state[group[0]]["momentum_buffer"] = buffer

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update the parameters from their gradients. Every rank must call this."""
        for group in self.param_groups:
            parameters = group["params"]
            gradients = torch.stack([self._get_gradient(parameter) for parameter in parameters])
            momentum = self.state[parameters[0]]["momentum_buffer"].lerp_(gradients, 1 - MOMENTUM)
            updates = _orthogonalize(gradients.lerp_(momentum, MOMENTUM))
            updates *= group["lr"] * 0.2 * max(parameters[0].shape) ** 0.5
            shards = map(shard_like, updates.contiguous(), parameters, strict=True)
            torch._foreach_sub_(parameters, list(shards))

    def _get_gradient(self, parameter: Tensor) -> Tensor:
        # An expert that received no token has no gradient.
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradient = gather_shards(gradient).float()
        mask = self.frozen_masks.get(parameter)
        # Orthogonalization preserves zero rows and columns.
        return gradient if mask is None else gradient.masked_fill(mask, 0)


def _orthogonalize(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(cubic * gram + quintic * gram @ gram, matrices, beta=linear)
    return matrices
