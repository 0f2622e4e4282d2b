"""Data-parallel training: accelerator setup, DDP, FSDP and sharded tensors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor

from judge_core.modeling.architecture import get_decoder_layers
from judge_core.modeling.batching import QueryBatch
from judge_core.modeling.device import get_default_device
from judge_core.modeling.model_runner import ModelRunner
from judge_train.config import FitConfig
from judge_train.data.tokenization import TrainingSample

# The other ranks wait at a barrier while the main process calibrates and tests.
PROCESS_GROUP_TIMEOUT = timedelta(hours=12)


class MicroBatch(NamedTuple):
    """The input of one forward pass on one rank."""

    queries: QueryBatch
    samples: list[TrainingSample]
    is_padding: bool
    """Whether it repeats another rank's batch so that all ranks run equally many passes."""
    is_last: bool


def create_accelerator(config: FitConfig, log_directory: str) -> Accelerator:
    """Return an `Accelerator` whose `config.report_to` tracker writes to `log_directory`."""
    return Accelerator(
        cpu=get_default_device().type == "cpu",
        mixed_precision="no",  # The base model is loaded in its compute dtype.
        log_with=None if config.report_to == "none" else config.report_to,
        project_dir=log_directory,
        kwargs_handlers=[
            InitProcessGroupKwargs(timeout=PROCESS_GROUP_TIMEOUT),
            DistributedDataParallelKwargs(broadcast_buffers=False),
        ],
    )


def wrap_model(model_runner: ModelRunner, accelerator: Accelerator, config: FitConfig) -> Any:
    """Return the scoring module of `model_runner`, sharded over the ranks by `config.sharding`."""
    model = model_runner.forward_pass.module
    if accelerator.num_processes == 1:
        return model
    if config.sharding == "ddp":
        return accelerator.prepare_model(model, device_placement=False)
    # accelerate's FSDP wrapper requires GPUs; `fully_shard` also runs, and is tested, on CPUs.
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(accelerator.device.type, (accelerator.num_processes,))
    for layer in get_decoder_layers(model_runner.model):
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def iter_rank_batches(
    model_runner: ModelRunner, samples: Sequence[TrainingSample], accelerator: Accelerator | None
) -> Iterator[MicroBatch]:
    """Yield this rank's shard of `samples`, packed by `model_runner`.

    The two samples of a pointwise pair stay in one batch. If `accelerator` is None, this process
    gets all samples.
    """
    units_by_row = defaultdict(list)
    for sample in samples:
        units_by_row[min(sample.row_index, sample.row_index + sample.pair_offset)].append(sample)
    # Sorting by tokens puts shared prefixes on the same rank.
    units = sorted(units_by_row.values(), key=lambda unit: min(s.query.tokens for s in unit))
    world_size = accelerator.num_processes if accelerator else 1
    bounds = [rank * len(units) // world_size for rank in range(world_size + 1)]
    batches_by_rank = [
        _pack_units(model_runner, units[bounds[rank] : bounds[rank + 1]])
        for rank in range(world_size)
    ]
    batches = batches_by_rank[accelerator.process_index if accelerator else 0]
    padded_batches = batches + max(batches_by_rank, key=len)[len(batches) :]
    for index, batch in enumerate(padded_batches):
        yield MicroBatch(*batch, index >= len(batches), index == len(padded_batches) - 1)


def _pack_units(
    model_runner: ModelRunner, units: list[list[TrainingSample]]
) -> list[tuple[QueryBatch, list[TrainingSample]]]:
    samples = [sample for unit in units for sample in unit]
    queries = [[sample.query for sample in unit] for unit in units]
    return [
        (batch, [samples[index] for index in batch.query_indices])
        for batch in model_runner.build_independent_batches(queries)
    ]


def gather_shards(tensor: Any) -> Tensor:
    """Return the full value of a `Tensor` or `DTensor`. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gather_to_cpu(tensor: Tensor) -> Tensor:
    """Return a full, detached CPU copy of `tensor`. Every rank must call this."""
    return gather_shards(tensor).detach().to("cpu", copy=True)


def shard_like(tensor: Tensor, reference: Any) -> Tensor:
    """Give `tensor`, which is equal on all ranks, the device and sharding of `reference`."""
    if not hasattr(reference, "full_tensor"):
        return tensor.to(reference.device)
    return torch.distributed.tensor.distribute_tensor(
        tensor.contiguous(), reference.device_mesh, reference.placements, src_data_rank=None
    )
