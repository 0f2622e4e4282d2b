"""Judges that run an open model: fitted, exported or untuned."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.manifest import MANIFEST_FILENAME, JudgeManifest
from judge_core.modeling.weights import Weights
from judge_core.prompts.template import PromptTemplate
from judge_core.prompts.token_limit import DEFAULT_MAX_TOKENS
from judge_core.schema.calibration import Calibration
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.engines.local.calibration_check import check_calibrated_model
from judge_serve.engines.local.closed_form import ClosedFormEngine
from judge_serve.engines.local.engine import LocalEngine
from judge_serve.engines.local.sharing import share_backends
from judge_serve.hub import download_judge
from judge_serve.judges.base import Judge
from judge_serve.judges.engine import EngineJudge
from judge_serve.options import FeedbackMode, JudgeOptions


class LocalJudge(EngineJudge):
    """A judge whose model runs in this process or on a vLLM server.

    Attributes:
        local_engine: The engine without the cache that may wrap `engine`.
    """

    def __init__(
        self,
        engine: LocalEngine,
        rubrics: Rubrics,
        manifest: JudgeManifest | None = None,
        calibration: Mapping[str, Calibration] | None = None,
    ) -> None:
        super().__init__(engine, rubrics, manifest, calibration)
        self.local_engine = engine
        weights = engine.weights
        self.source_paths = tuple(Path(path) for path in (weights.base, weights.adapter) if path)
        self._is_calibrated_model = not manifest or check_calibrated_model(manifest, engine)

    @property
    def is_alive(self) -> bool:
        return self.local_engine.is_alive

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        verdicts = super().judge_batch(items, feedback, sample)
        if not self._is_calibrated_model:
            for verdict in verdicts:
                if verdict.calibrated:
                    verdict.calibrated = False
        return verdicts


class ModelJudgeConfig(BaseModel):
    """The `model:` mapping of a YAML judge.

    Attributes:
        name: A hub id, or a directory relative to the YAML file.
        revision: A hub branch, tag or commit.
        prompt: The prompt template that the model was trained with.
    """

    model_config = ConfigDict(extra="forbid")

    name: str
    revision: str | None = None
    prompt: PromptTemplate = PromptTemplate()

    def resolve_name(self, base_directory: Path) -> str:
        """Return `name`, as a path under `base_directory` if that exists."""
        path = base_directory / self.name
        return str(path) if path.exists() else self.name

    def resolve_weights(self, base_directory: Path) -> Weights:
        """Locate the model's weights. A relative `name` starts at `base_directory`."""
        return Weights.resolve(self.resolve_name(base_directory), self.revision)


def find_fitted_judge(
    spec: str, revision: str | None = None
) -> tuple[Weights, JudgeManifest] | None:
    """Return the weights and manifest of the directory or hub id `spec`, or None if it has none."""
    directory = Path(spec).expanduser()
    if directory.is_dir():
        if not (directory / MANIFEST_FILENAME).is_file():
            return None
        manifest = JudgeManifest.load(directory)
        return resolve_fitted_weights(directory, manifest), manifest
    snapshot_directory = download_judge(spec, revision)
    if snapshot_directory is None:
        return None
    manifest = JudgeManifest.load(snapshot_directory)
    if manifest.adapter_hash is None:
        return Weights.resolve(spec, snapshot_directory.name), manifest
    return resolve_fitted_weights(snapshot_directory, manifest), manifest


def load_local_judge(
    spec: str, rubrics: Rubrics, options: JudgeOptions, revision: str | None = None
) -> LocalJudge:
    """Create a judge from the directory or hub id `spec`, using its manifest if it has one."""
    if fitted := find_fitted_judge(spec, revision):
        return load_fitted_judge(*fitted, rubrics, options)
    engine = LocalEngine(Weights.resolve(spec, revision), PromptTemplate(), rubrics, options)
    return LocalJudge(engine, rubrics)


def load_fitted_judge(
    weights: Weights, manifest: JudgeManifest, rubrics: Rubrics, options: JudgeOptions
) -> LocalJudge:
    """Create a judge from `weights` and `manifest`, whose settings are the default `options`."""
    # A limit from the training machine's memory is recomputed, unless it shortened rows.
    is_automatic = manifest.max_tokens > DEFAULT_MAX_TOKENS and not (
        manifest.shorten or manifest.training.get("config", {}).get("max_tokens")
    )
    fitted_options = {
        "max_tokens": options.max_tokens or (None if is_automatic else manifest.max_tokens),
        "shorten": manifest.shorten if options.shorten is None else options.shorten,
    }
    options = options.model_copy(update=fitted_options)
    engine = (
        LocalEngine(weights, manifest.template, manifest.rubrics, options, manifest.probes)
        if manifest.layer_count is None
        else ClosedFormEngine(weights, manifest, options)
    )
    judge = LocalJudge(engine, manifest.rubrics, manifest, manifest.calibration_by_fingerprint)
    judge.rubrics = judge.merge_rubrics(rubrics)
    return judge


def resolve_fitted_weights(directory: Path, manifest: JudgeManifest) -> Weights:
    """Locate the weights of the judge in `directory`, and check them against `manifest`."""
    if manifest.adapter_hash is None:
        return replace(Weights.resolve(str(directory)), layer_count=manifest.layer_count)
    weights = Weights.resolve(manifest.base, manifest.revision).with_adapter(directory)
    if weights.adapter_hash != manifest.adapter_hash:
        raise InputError(
            f"The adapter in {directory} is not the one that {MANIFEST_FILENAME} describes. "
            "Copy the whole directory again, or fit again."
        )
    return replace(weights, layer_count=manifest.layer_count)


def load_model_config(body: Any, path: Path, rubrics: Rubrics, options: JudgeOptions) -> LocalJudge:
    """Create the judge that `body`, the `model:` mapping of the file at `path`, describes."""
    config = validate_model(ModelJudgeConfig, body, path)
    if "prompt" not in config.model_fields_set:
        return load_local_judge(config.resolve_name(path.parent), rubrics, options, config.revision)
    engine = LocalEngine(config.resolve_weights(path.parent), config.prompt, rubrics, options)
    return LocalJudge(engine, rubrics)


def share_base_models(judges: Iterable[Judge]) -> None:
    """Make `judges` that have the same base model and backend share one copy of the model."""
    share_backends(judge.local_engine for judge in judges if isinstance(judge, LocalJudge))
