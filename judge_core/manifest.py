"""`judge.json`: everything that defines a fitted judge, apart from its weights."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, computed_field, field_serializer

from judge_core.errors import InputError
from judge_core.filesystem import validate_model, write_text_atomic
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.calibration import Calibration
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric, Rubrics

MANIFEST_FILENAME = "judge.json"
FORMAT_VERSION = 1
OPTIONAL_TEXT_FIELDS = ("input", "context", "reference")
TEXT_FIELDS = (*OPTIONAL_TEXT_FIELDS, "response", "response_a", "response_b")


class Probe(BaseModel):
    """A synthetic item that verifies that an engine serves the tuned weights.

    Attributes:
        rubric: The rubric's name.
        fields: The item's text fields.
        tuned: The label probabilities of the tuned model, as the trainer computed them.
        base: The label probabilities of the base model. Empty for a closed-form judge.
    """

    rubric: str
    fields: dict[str, str]
    tuned: list[float]
    base: list[float]


class TrainingDataHashes(BaseModel):
    """Hashes of the items used for training, checkpoint selection or calibration.

    Attributes:
        rows: Each item's `row_hash`.
        inputs: Each item's `input_hash`.
    """

    rows: frozenset[str] = frozenset()
    inputs: frozenset[str] = frozenset()

    @classmethod
    def from_items(cls, items: Sequence[Item]) -> TrainingDataHashes:
        """Hash `items`."""
        rows = frozenset(item.row_hash for item in items)
        return cls(rows=rows, inputs=frozenset(item.input_hash for item in items))

    def __or__(self, other: TrainingDataHashes) -> TrainingDataHashes:
        return TrainingDataHashes(rows=self.rows | other.rows, inputs=self.inputs | other.inputs)

    def has_row(self, item: Item) -> bool:
        """Return whether `item` has the input and responses of a training row."""
        return item.row_hash in self.rows

    def has_input(self, item: Item) -> bool:
        """Return whether `item` shares its input with a training row.

        If all training rows had the same input, or none, the responses are compared too.
        """
        return self.has_row(item) if len(self.inputs) == 1 else item.input_hash in self.inputs

    @field_serializer("rows", "inputs")
    def _serialize_hashes(self, hashes: frozenset[str]) -> list[str]:
        return sorted(hashes)


class JudgeManifest(BaseModel):
    """The content of `judge.json`.

    Attributes:
        format_version: The version of this schema.
        base: The base model's hub id or directory.
        revision: The base model's hub commit, or a hash of its directory.
        base_hash: The hash of a local base model's weight files at the time of the fit.
        precision: The precision at which the judge was calibrated, if recorded.
        adapter_hash: The hash of the adapter's files. None if the adapter is merged.
        layer_count: The number of decoder layers that a closed-form judge runs. None for all.
        writes_feedback: False if a closed-form judge's base model is too small for feedback.
        rubrics: The rubrics that the judge was fitted on.
        template: The prompt template.
        max_tokens: The maximum prompt length in training.
        shorten: Whether training shortened longer prompts.
        columns: The fit's column mapping for text fields, which is the default when judging.
        required_fields: By rubric name, the optional text fields that every training row had.
        reasoning_rubrics: The rubrics trained to write feedback before the verdict. None if the
            manifest does not record them.
        calibration: The calibration parameters by rubric name.
        probes: Synthetic items with their expected probabilities.
        seen: Hashes of the training data. No text is stored.
        training: `config`, `rows`, `seconds`, the selected method (`kept`), and its `curve` or
            `solve` statistics.
        metrics: `judges.tuned` of the fit's report, the baseline for drift checks.
    """

    format_version: int = FORMAT_VERSION
    base: str
    revision: str | None = None
    base_hash: str | None = None
    precision: str | None = None
    adapter_hash: str | None = None
    layer_count: int | None = None
    writes_feedback: bool = True
    rubrics: Rubrics
    template: PromptTemplate
    max_tokens: int
    shorten: bool = False
    columns: dict[str, str] = {}
    required_fields: dict[str, list[str]] = {}
    reasoning_rubrics: list[str] | None = None
    calibration: dict[str, Calibration] = {}
    probes: list[Probe] = []
    seen: TrainingDataHashes = TrainingDataHashes()
    training: dict[str, Any] = {}
    metrics: dict[str, Any] = {}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def prompt_fingerprint(self) -> str:
        """The template's fingerprint, which run records store as `prompt`."""
        return self.template.fingerprint

    @property
    def calibration_by_fingerprint(self) -> dict[str, Calibration]:
        """The calibration parameters by rubric fingerprint."""
        return {self.rubrics[name].fingerprint: value for name, value in self.calibration.items()}

    def can_reason_first(self, rubric: Rubric) -> bool:
        """Return whether the judge was trained to write feedback before a verdict on `rubric`."""
        if self.reasoning_rubrics is not None:
            return rubric.name in self.reasoning_rubrics
        is_gradient_fit = self.training.get("kept") not in ("solve", "start")
        return is_gradient_fit and self.training.get("config", {}).get("feedback_weight") != 0

    def find_missing_fields(self, item: Item) -> list[str]:
        """Return the fields that `item` lacks and every training row of its rubric had."""
        required_fields = self.required_fields.get(item.rubric.name)
        if not required_fields or self.rubrics.get(item.rubric.name) != item.rubric:
            return []
        return [name for name in required_fields if not getattr(item, name, None)]

    @classmethod
    def load(cls, directory: Path) -> JudgeManifest:
        """Read and validate the manifest in `directory`."""
        path = directory / MANIFEST_FILENAME
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}. Restore it or fit again.") from error
        version = content.get("format_version") if isinstance(content, dict) else None
        if version != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {version}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade judgesmith."
            )
        manifest = validate_model(cls, content, path)
        # A judge that was saved without the `placeholders` key was trained on literal braces.
        for name, rubric in manifest.rubrics.items():
            if rubric.has_braces and "placeholders" not in rubric.model_fields_set:
                manifest.rubrics[name] = Rubric(**rubric.to_dict(), placeholders=False)
        return manifest

    def save(self, directory: Path) -> None:
        """Write the manifest to `directory`."""
        content = self.model_dump(mode="json")
        for name, rubric in self.rubrics.items():
            content["rubrics"][name] = rubric.to_dict()
            if rubric.has_braces:
                content["rubrics"][name]["placeholders"] = rubric.placeholders
        write_text_atomic(directory / MANIFEST_FILENAME, json.dumps(content, indent=1))


def select_text_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    """Return the entries of the column mapping `columns` that determine what a judge is shown."""
    return {name: column for name, column in (columns or {}).items() if name in TEXT_FIELDS}


def find_required_fields(items: Sequence[Item]) -> dict[str, list[str]]:
    """Return, by rubric name, the optional text fields that all of its `items` have."""
    required_fields: dict[str, list[str]] = {}
    for item in items:
        candidates = required_fields.get(item.rubric.name, OPTIONAL_TEXT_FIELDS)
        required_fields[item.rubric.name] = [name for name in candidates if getattr(item, name)]
    return required_fields
