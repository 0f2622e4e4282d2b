"""Rubrics: the evaluation criteria and their labels."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from judge_core.errors import InputError
from judge_core.filesystem import hash_json, read_yaml, validate_model
from judge_core.schema.pattern import validate_pattern

Label = str | int
"""Scores are integers and all other labels are strings."""
Augmentation = Literal["padding", "injection", "tone", "reference_dropout", "mirrored_critiques"]

MAX_LABELS = 128
_PLACEHOLDER = re.compile(r"(?P<escape>\\)?(?P<text>\{\{ *(?P<name>\w+) *\}\})")
SWAPPED_LABELS: dict[Any, Any] = {"A": "B", "B": "A", "tie": "tie", None: None}


class Message(BaseModel):
    """One turn of a conversation."""

    model_config = ConfigDict(frozen=True)

    role: str
    content: str


class FewShotExample(BaseModel):
    """A labelled row in the prompt. An equal golden row is never trained on or scored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    input: str | tuple[Message, ...] = ""
    response: str | None = None
    response_a: str | None = None
    response_b: str | None = None
    context: tuple[str, ...] = ()
    reference: tuple[str, ...] = ()
    label: str
    feedback: str | None = None

    @field_validator("context", "reference", mode="before")
    @classmethod
    def _wrap_single_text(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value or ()


class Rubric(BaseModel):
    """One evaluation criterion and its labels.

    Attributes:
        name: The name by which rows refer to the rubric.
        kind: The type of label. A `rule` needs no model: it passes if all its checks hold.
        criteria: What is evaluated, in natural language. Here and in `levels`, `{{ NAME }}` stands
            for the row's value of that column, unless a backslash precedes it.
        scale: The minimum and maximum of a score.
        levels: A description of each label. Its keys are the labels of a choice.
        ties: Whether a pairwise rubric has the label `tie`.
        examples: Few-shot examples for the prompt.
        scope: With `conversation`, all turns from the first assistant turn on are judged.
        augmentations: The training augmentations that keep this rubric's labels and critiques
            true. They are not part of `fingerprint`.
        placeholders: Whether `{{ NAME }}` is a placeholder. It is not part of `fingerprint`,
            because inserted values are part of the item's hashes.
        valid_json: Rule: the response must be valid JSON.
        pattern: Rule: the response must contain a match of this regular expression.
        min_length: Rule: the minimum response length in characters.
        max_length: Rule: the maximum response length in characters.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, populate_by_name=True
    )

    name: str
    kind: Literal["score", "pass_fail", "choice", "pairwise", "rule"]
    criteria: str = ""
    scale: tuple[int, int] = (1, 5)
    levels: dict[str, str] = {}
    ties: bool = True
    examples: tuple[FewShotExample, ...] = ()
    scope: Literal["response", "conversation"] = "response"
    augmentations: tuple[Augmentation, ...] | None = None
    placeholders: bool = True
    valid_json: bool = False
    pattern: str | None = None
    min_length: int | None = Field(default=None, ge=0)
    max_length: int | None = Field(default=None, ge=0)

    @cached_property
    def labels(self) -> tuple[Label, ...]:
        """The possible labels, in the order that every probability vector uses."""
        if self.kind == "score":
            return tuple(range(self.scale[0], self.scale[1] + 1))
        if self.kind == "choice":
            return tuple(self.levels)
        if self.kind == "pairwise":
            return ("A", "B", "tie") if self.ties else ("A", "B")
        return ("pass", "fail")

    @property
    def is_pairwise(self) -> bool:
        """Whether the rubric compares two responses."""
        return self.kind == "pairwise"

    @cached_property
    def fingerprint(self) -> str:
        """The hash of every field that affects a verdict."""
        fields = self.to_dict()
        fields.pop("augmentations", None)
        fields.pop("placeholders", None)
        return hash_json([fields, list(self.levels)])

    @cached_property
    def has_braces(self) -> bool:
        """Whether `placeholders` can affect this rubric's text."""
        return any("{{" in text for text in (self.criteria, *self.levels.values()))

    @cached_property
    def variable_names(self) -> tuple[str, ...]:
        """The names of the `{{ NAME }}` placeholders."""
        if not self.placeholders:
            return ()
        matches = _PLACEHOLDER.finditer("\n".join([self.criteria, *self.levels.values()]))
        return tuple(sorted({match["name"] for match in matches if not match["escape"]}))

    def substitute_variables(self, values: Mapping[str, str]) -> Self:
        """Return a copy for display, with `values` inserted as literal text."""

        def get_text(match: re.Match[str]) -> str:
            return match["text"] if match["escape"] else values.get(match["name"], match["text"])

        if not (self.placeholders and self.has_braces):
            return self
        texts = [self.criteria, *self.levels.values()]
        criteria, *descriptions = (_PLACEHOLDER.sub(get_text, text) for text in texts)
        levels = dict(zip(self.levels, descriptions, strict=True))
        return self.model_copy(update={"criteria": criteria, "levels": levels})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as in a rubric file."""
        return self.model_dump(mode="json", exclude_defaults=True)

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rubric) and self.fingerprint == other.fingerprint

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        self._validate_rule()
        if self.kind != "rule" and not self.criteria.strip():
            raise ValueError("`criteria` is missing; say in a sentence what is being judged")
        if self.kind == "choice" and len(self.levels) < 2:
            raise ValueError("a choice needs `levels`: two or more labels, each with a description")
        if self.scale[0] >= self.scale[1]:
            raise ValueError(f"`scale` must be [minimum, maximum], got {list(self.scale)}")
        if max(self.scale[1] - self.scale[0] + 1, len(self.levels)) > MAX_LABELS:
            raise ValueError(f"a rubric has at most {MAX_LABELS} labels; use a coarser scale")
        valid_labels = [str(label) for label in self.labels]
        for label in [*self.levels, *(example.label for example in self.examples)]:
            if label in valid_labels:
                continue
            message = f"{label[:60]!r} is not one of its labels; use {', '.join(valid_labels)}"
            if self.kind == "score" and label.endswith(".5"):
                message += (
                    ". Scores are integers: for half points, double the scale and map the values, "
                    "as in `scale: [0, 2]` with --label 0.5=1 --label 1=2"
                )
            raise ValueError(message)
        required_fields = ("response_a", "response_b") if self.is_pairwise else ("response",)
        if any(
            getattr(example, field) is None
            for example in self.examples
            for field in required_fields
        ):
            raise ValueError(f"each of its `examples` needs {' and '.join(required_fields)}")
        return self

    def _validate_rule(self) -> None:
        checks = (self.valid_json or None, self.pattern, self.min_length, self.max_length)
        if (self.kind == "rule") != any(check is not None for check in checks):
            raise ValueError(
                "valid_json, pattern, min_length and max_length require `kind: rule`, "
                "which needs at least one of them"
            )
        if self.pattern is not None:
            validate_pattern(self.pattern)


Rubrics = dict[str, Rubric]
RubricSource = str | Path | Mapping[str, Any] | None


def load_rubrics(source: RubricSource) -> Rubrics:
    """Load rubrics from `source`: a YAML file, or a mapping of names to rubrics or their fields."""
    if source is None:
        return {}
    location = "rubrics" if isinstance(source, Mapping) else source
    entries = source if isinstance(source, Mapping) else read_yaml(Path(source))
    if _is_project_content(entries):
        raise InputError(
            f"{location} has its rubrics under `rubrics:`, as a project file does. Commands read "
            "judgesmith.yaml from the working directory, without --rubrics. In a rubric file, "
            "put each rubric's name at the top level."
        )
    rubrics, errors = {}, []
    for name, fields in entries.items():
        if isinstance(fields, Rubric):
            fields = fields.to_dict()
        if not isinstance(fields, Mapping):
            errors.append(f"{location}: write {name!r} as `NAME: {{kind: ..., criteria: ...}}`")
            continue
        try:
            rubrics[name] = validate_model(
                Rubric, {**fields, "name": name}, f"{location}: rubric {name!r}"
            )
        except InputError as error:
            errors.append(str(error))
    if errors:
        raise InputError.from_messages(errors)
    return rubrics


def _is_project_content(entries: Mapping[str, Any]) -> bool:
    nested = entries.get("rubrics")
    return (
        isinstance(nested, Mapping)
        and "kind" not in nested
        and any(isinstance(fields, Mapping) and "kind" in fields for fields in nested.values())
    )


def parse_inline_rubric(fields: Mapping[str, Any], location: object) -> Rubric:
    """Validate the `fields` of a rubric written in a row. The default name is a content hash."""
    return validate_model(Rubric, {"name": f"inline-{hash_json(fields)[:8]}", **fields}, location)
