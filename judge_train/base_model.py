"""Resolve `--base`: a base model, a published judge, or a fitted judge."""

import logging
from dataclasses import dataclass
from pathlib import Path

from judge_core.filesystem import read_yaml, validate_model
from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_core.modeling.weights import Weights
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import Rubrics
from judge_serve.judges.local import ModelJudgeConfig, find_fitted_judge
from judge_train.config import FitConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseModelSpec:
    """The initial weights of a fit, and what it inherits if they belong to a judge."""

    weights: Weights
    inherited_template: PromptTemplate | None = None
    """The prompt template that the weights were trained with."""
    manifest: JudgeManifest | None = None
    """The manifest of a fitted judge."""

    @property
    def rubrics(self) -> Rubrics:
        """The rubrics that the weights were trained on."""
        return self.manifest.rubrics if self.manifest else {}

    @property
    def seen(self) -> TrainingDataHashes:
        """The rows that the weights were trained on."""
        return self.manifest.seen if self.manifest else TrainingDataHashes()

    @property
    def solved_ranks(self) -> int:
        """The number of leading LoRA ranks that hold a closed-form solution."""
        training = self.manifest.training if self.manifest and self.weights.adapter else {}
        return training.get("solved_ranks", 0)

    @property
    def has_tuned_layers(self) -> bool:
        """Whether gradient steps have adapted the decoder layers."""
        return bool(self.manifest and self.manifest.training.get("kept") != "solve")

    def resolve_untuned_weights(self) -> Weights:
        """Return the whole base model, without an adapter or a closed-form head."""
        if self.manifest and self.manifest.layer_count is not None:
            return Weights.resolve(self.manifest.base, self.manifest.revision)
        return self.weights.without_adapter()

    def merge_config(self, config: FitConfig) -> FitConfig:
        """Return `config` with the adapter's shape and prompt, and defaults from `manifest`."""
        keys = {"max_tokens", "shorten", "distractions"} - config.model_fields_set
        if self.weights.adapter and (self.has_tuned_layers or not self.weights.layer_count):
            keys |= {"rank", "top_layers"}
        fit_config = self.manifest.training.get("config", {}) if self.manifest else {}
        inherited = {key: value for key, value in fit_config.items() if key in keys}
        if inherited.get("distractions") == 0.25:  # Older judges store this implicit default.
            del inherited["distractions"]
        if self.inherited_template:
            inherited["pairs"] = "alone" if self.inherited_template.pairs_alone else "together"
        if self.weights.layer_count is not None:  # A truncated model cannot generate text.
            inherited["feedback_weight"] = 0
        for key in inherited.keys() & config.model_fields_set:
            if inherited[key] != getattr(config, key):
                logger.warning(
                    f"Ignoring `{key}: {getattr(config, key)}`: the --base judge was trained "
                    f"with `{key}: {inherited[key]}`, which cannot change."
                )
        return config.model_copy(update=inherited)

    def get_template(self, pairs_alone: bool, pair_critiques: bool = False) -> PromptTemplate:
        """Return the inherited template, or `PromptTemplate.for_tuning` of the arguments."""
        return self.inherited_template or PromptTemplate.for_tuning(pairs_alone, pair_critiques)


def resolve_base_model(base: str) -> BaseModelSpec:
    """Resolve `base` (a model id, a directory or a YAML file) without loading weights."""
    path = Path(base).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        model = validate_model(ModelJudgeConfig, read_yaml(path).get("model"), f"{path}: model")
        return BaseModelSpec(model.resolve_weights(path.parent), model.prompt)
    if fitted_judge := find_fitted_judge(path.as_posix()):
        weights, manifest = fitted_judge
        return BaseModelSpec(weights, manifest.template, manifest)
    return BaseModelSpec(Weights.resolve(path.as_posix()))
