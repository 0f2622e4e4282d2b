"""The settings of a fit."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from judge_core.errors import InputError
from judge_core.filesystem import read_yaml, validate_model
from judge_core.modeling.types import Precision
from judge_core.schema.item import Example
from judge_train.bundled import get_bundled_directory

DEFAULT_TIME_BUDGET = "1h"
# These keys change speed, memory or logging but not the result, so a resumed fit may change them.
RUNTIME_KEYS = {"batch_tokens", "activation_checkpointing", "autotune", "sharding", "report_to"}

Method = Literal["both", "gradient", "solve"]


class FitConfig(BaseModel):
    """The keys of a `--config` file. None selects a value from the data and the hardware."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    base: str | None = None
    """A model id or directory, a model's YAML file, or a fitted judge to continue training."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds initialization, augmentation, row order and the calibration split."""

    method: Method | None = None
    """LoRA training, closed-form regression, or both. By default it depends on the time budget."""
    epochs: float | None = Field(None, gt=0, le=100)
    """Passes over the training split. By default 1 to 4, more for smaller sets."""
    learning_rate: float | None = Field(None, gt=0, le=0.1)
    """The peak learning rate. By default it is scaled to the base model's hidden size."""
    rows_per_step: int = Field(8, ge=1)
    """The minimum number of examples in an optimizer step."""
    rank: int = Field(16, ge=1, le=512)
    """The LoRA rank."""
    top_layers: int | None = Field(None, ge=1)
    """Adapt only this many of the last decoder layers. By default all are adapted."""
    feedback_weight: float = Field(0.5, ge=0)
    """The loss weight of a critique, relative to 1 for the verdict. 0 ignores critiques."""
    reference_dropout: float | None = Field(None, ge=0, le=1)
    """The fraction of training inputs whose reference answer is removed. None means 0.15, only
    under the rubrics whose `augmentations` allow it."""
    distractions: float | None = Field(None, ge=0, le=0.5)
    """The maximum fraction of training rows that get irrelevant text. None means 0.25, only under
    the rubrics whose `augmentations` allow it. 0 also disables a closed-form fit's constraints."""
    pairs: Literal["alone", "together"] = "alone"
    """Score each response of a pair in its own prompt, or both in one prompt in both orders."""
    derive_pairs: bool = False
    """Also train on pairs derived from differently scored responses to the same input."""
    calibration_share: float = Field(0.15, gt=0, le=0.5)
    """The fraction of groups held out for checkpoint selection and calibration."""
    max_tokens: int | None = Field(None, ge=64)
    """The maximum prompt length. By default 8,192, or less if the model's context is shorter."""
    shorten: bool = False
    """Keep the most relevant passages of a row over `max_tokens` instead of rejecting it."""

    precision: Precision = "auto"
    """The compute dtype. `auto` is bfloat16 where the hardware supports it, else float32."""
    quantize: bool = False
    """Train on a 4-bit base model (QLoRA)."""
    batch_tokens: int | None = Field(None, ge=16)
    """The tokens in a forward pass. By default 4,096, or 2,048 on a CPU."""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass. By default only if memory is insufficient."""
    autotune: bool = True
    """On a GPU, try CUDA graphs, FlexAttention and compiled layers, and use those that win."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """With several processes, replicate the base model (`ddp`) or shard it (`fsdp`)."""
    report_to: Literal["none", "tensorboard", "wandb"] = "none"
    """The experiment tracker that receives the loss curve."""

    def learns_from_critiques(self, examples: Sequence[Example]) -> bool:
        """Return whether gradient steps on `examples` would train on any critique."""
        return bool(self.feedback_weight) and any(example.feedback for example in examples)


ConfigSource = str | Path | Mapping[str, Any] | FitConfig | None


def load_config(source: ConfigSource, **overrides: Any) -> FitConfig:
    """Return the validated settings of a fit.

    Args:
        source: A YAML file, a preset's name, a mapping, a `FitConfig`, or None for the defaults.
        **overrides: Values that take precedence over `source`. None values are ignored.
    """
    location: object = "config"
    if isinstance(source, FitConfig):
        source = source.model_dump(exclude_unset=True)
    elif isinstance(source, str | Path):
        location = _resolve_config_path(source)
        source = read_yaml(location)
    overrides = {name: value for name, value in overrides.items() if value is not None}
    return validate_model(FitConfig, {**(source or {}), **overrides}, location)


def parse_time_budget(time_budget: str) -> float:
    """Return the seconds of a duration such as `2h`, `90m` or `1h30m`."""
    match = re.fullmatch(r"(?:(\d*\.?\d+)h)?(?:(\d*\.?\d+)m(?:in)?)?", str(time_budget))
    hours, minutes = map(float, match.groups("0")) if match else (0, 0)
    if not hours + minutes:
        raise InputError(f"--time-budget must be a duration like 2h or 90m, got {time_budget!r}.")
    return 3600 * hours + 60 * minutes


def _resolve_config_path(name: str | Path) -> Path:
    if Path(name).is_file():
        return Path(name)
    presets = {path.stem: path for path in sorted(get_bundled_directory("configs").glob("*.yaml"))}
    if preset := presets.get(str(name).removeprefix("configs/").removesuffix(".yaml")):
        return preset
    raise InputError(
        f"--config {name} is neither a file nor a preset. The presets: {', '.join(presets)}."
    )
