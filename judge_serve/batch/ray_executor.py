"""Distributes a run with Ray Data. Workers judge, and only the driver writes."""

import logging
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from judge_core.errors import EngineError, InputError, JudgeError, import_extra
from judge_core.formatting import format_count
from judge_core.schema.rubric import Rubrics
from judge_serve.batch.run_record import diff_identities
from judge_serve.batch.spool import BatchFactory, BatchResults
from judge_serve.judges.base import Judge
from judge_serve.options import FeedbackMode


@dataclass(frozen=True)
class RayConfig:
    """Workers on the cluster at RAY_ADDRESS, or else on a temporary local cluster.

    Attributes:
        workers: The number of workers, each with one copy of the judge.
        gpus: The number of GPUs per worker. Defaults to 1 if the cluster has any.
    """

    workers: int = 2
    gpus: float | None = None

    def __post_init__(self) -> None:
        if self.workers < 1:
            raise InputError(f"`--ray-workers` must be at least 1, got {self.workers}.")
        if (self.gpus or 0) < 0:
            raise InputError(f"`--ray-gpus` must be at least 0, got {self.gpus}.")


@dataclass(frozen=True)
class _WorkerConfig:
    spec: str
    rubrics: Rubrics
    options: dict[str, Any]
    identity: dict[str, Any]
    feedback: FeedbackMode


class _Worker:
    """A Ray Data actor. Each dataset row is a whole batch, so Ray cannot split a group."""

    def __init__(self, worker_config: _WorkerConfig) -> None:
        self.worker_config = worker_config
        self.judge: Judge | None = None

    def __call__(self, block: Any) -> dict[str, list[bytes]]:
        return {"result": [pickle.dumps(self._judge_batch(items)) for items in block["items"]]}

    def _judge_batch(self, items: bytes) -> Any:
        # An error is returned as a value, so that the user gets its message without a traceback.
        try:
            self.judge = self.judge or self._load_judge()
            return self.judge.judge_batch(pickle.loads(items), self.worker_config.feedback)
        except JudgeError as error:
            return error

    def _load_judge(self) -> Judge:
        judge = Judge.load(
            self.worker_config.spec, self.worker_config.rubrics, **self.worker_config.options
        )
        if differing_keys := diff_identities(judge.identity, self.worker_config.identity):
            raise InputError(
                f"A Ray worker's judge differs from the driver's in {differing_keys}. Start the "
                "run on a machine like the workers, with the judge at the same path on all."
            )
        return judge

    def __del__(self) -> None:
        if self.judge:
            self.judge.close()


def judge_on_ray(
    config: RayConfig,
    spec: str,
    judge: Judge,
    options: dict[str, Any],
    iter_batches: BatchFactory,
    feedback: FeedbackMode,
) -> BatchResults:
    """Yield each batch with its verdicts, in order. Workers load `spec` with `options`."""
    import pyarrow

    spec = str(Path(spec).absolute()) if Path(spec).exists() else spec
    worker_config = _WorkerConfig(spec, judge.rubrics, options, judge.identity, feedback)
    with _connect_to_ray(config) as ray:
        gpus = _get_gpus_per_worker(config, ray.cluster_resources())
        # Blocks go to Ray's object store one by one, and it spills them to disk as it fills.
        blocks = [
            ray.put(pyarrow.table({"items": [pickle.dumps([entry.item for entry in batch])]}))
            for batch in iter_batches()
        ]
        dataset = ray.data.from_arrow_refs(blocks).map_batches(
            _Worker,
            fn_constructor_args=[worker_config],
            compute=ray.data.ActorPoolStrategy(size=config.workers),
            batch_size=1,
            batch_format="numpy",
            num_gpus=gpus,
        )
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        try:
            for batch, row in zip(iter_batches(), dataset.iter_rows(), strict=True):
                result = pickle.loads(row["result"])
                if isinstance(result, JudgeError):
                    raise result
                yield batch, result
        except ray.exceptions.RayError as error:
            raise EngineError(f"Ray failed: {error}\nThe same command resumes.") from error


def _get_gpus_per_worker(config: RayConfig, resources: dict[str, float]) -> float:
    available_gpus = resources.get("GPU", 0)
    gpus = min(available_gpus, 1) if config.gpus is None else config.gpus
    if gpus * config.workers > available_gpus:
        raise InputError(
            f"{format_count(config.workers, 'worker')} with {gpus:g} GPUs each cannot be "
            f"scheduled: the cluster has {available_gpus:g}. Lower --ray-workers or --ray-gpus."
        )
    return gpus


@contextmanager
def _connect_to_ray(config: RayConfig) -> Iterator[ModuleType]:
    address = os.environ.get("RAY_ADDRESS", "local")
    # Ray reads these at import. The last keeps a local cluster on loopback.
    settings = {"RAY_USAGE_STATS_ENABLED": "0"}
    settings["RAY_BACKEND_LOG_LEVEL"] = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
    if address == "local":
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with patch.dict(os.environ, settings):
        ray = import_extra("ray", "ray")
        import_extra("ray.data", "ray")
        if ray.is_initialized():
            yield ray
            return
        try:
            _init_ray(ray, address, config)
            yield ray
        finally:
            ray.shutdown()


def _init_ray(ray: ModuleType, address: str, config: RayConfig) -> None:
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    logging_options = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address != "local":
        try:
            ray.init(address, **logging_options)
        except (ConnectionError, ValueError) as error:
            raise EngineError(f"Cannot join the Ray cluster at RAY_ADDRESS: {error}") from error
        return
    # Even with the dashboard and usage statistics off, Ray starts a process for them, which
    # queries the cloud providers' metadata addresses. No public setting prevents that, or keeps
    # the cluster on loopback once Ray has been imported.
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        cpu_count = max(os.cpu_count() or 1, config.workers + 1)
        ray.init("local", num_cpus=cpu_count, include_dashboard=False, **logging_options)
