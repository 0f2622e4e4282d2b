"""Resumable training state, saved atomically to one safetensors file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from judge_core.filesystem import atomic_write_path
from judge_train.gradient.distributed import gather_to_cpu, shard_like
from judge_train.gradient.muon import Muon


@dataclass
class TrainingState:
    """Everything that a resumed run needs to reproduce an uninterrupted one."""

    parameters: dict[str, Tensor]
    optimizer: Muon
    step: int = 0
    seconds: float = 0.0
    curve: list[dict[str, Any]] = field(default_factory=list)
    """One entry per evaluation: `step`, `train_loss` and `held_out_loss`."""
    losses: list[float] = field(default_factory=list)
    """The training loss of each step since the last evaluation."""
    best_parameters: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_evaluation(self) -> dict[str, Any]:
        """The entry of `curve` with the lowest validation loss."""
        return min(self.curve, key=lambda evaluation: evaluation["held_out_loss"])

    def copy_parameters(self) -> dict[str, Tensor]:
        """Return unsharded CPU copies of the parameters. Every rank must call this."""
        return {name: gather_to_cpu(parameter) for name, parameter in self.parameters.items()}

    @torch.no_grad()
    def set_parameters(self, values: dict[str, Tensor]) -> None:
        """Overwrite the parameters with the unsharded `values`."""
        for name, parameter in self.parameters.items():
            parameter.copy_(shard_like(values[name], parameter))

    def save(self, path: Path, is_main_process: bool) -> None:
        """Write a checkpoint to `path` if `is_main_process`. Every rank must call this."""
        tensors = {f"best/{name}": value for name, value in self.best_parameters.items()}
        tensors |= {f"now/{name}": value for name, value in self.copy_parameters().items()}
        tensors |= {key: buffer.cpu() for key, buffer in self._get_momentum_buffers().items()}
        if is_main_process:
            progress = json.dumps([self.step, self.seconds, self.curve, self.losses])
            with atomic_write_path(path) as temporary_path:
                temporary_path.write_bytes(save(tensors, {"progress": progress}))

    def load(self, path: Path) -> None:
        """Restore the state from the checkpoint at `path`."""
        with safe_open(path, "pt") as file:
            progress = json.loads(file.metadata()["progress"])
            self.step, self.seconds, self.curve, self.losses = progress
            self.best_parameters = {key: file.get_tensor(f"best/{key}") for key in self.parameters}
            self.set_parameters({key: file.get_tensor(f"now/{key}") for key in self.parameters})
            for key, buffer in self._get_momentum_buffers().items():
                buffer.copy_(file.get_tensor(key))

    def _get_momentum_buffers(self) -> dict[str, Tensor]:
        buffers = [state["momentum_buffer"] for state in self.optimizer.state.values()]
        return {"momentum/{}x{}".format(*buffer.shape[1:]): buffer for buffer in buffers}
