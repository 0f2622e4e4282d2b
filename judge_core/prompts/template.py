"""Prompt text, for both local models and API judges."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from operator import not_
from typing import Self

from jinja2 import StrictUndefined, Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, ConfigDict, Field, model_validator

from judge_core.errors import InputError
from judge_core.filesystem import hash_json
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric

LabelWordsGetter = Callable[[Rubric], Sequence[str]]
"""Returns the text that the model writes for each of a rubric's labels."""

_LINE_BREAKS = r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029"
# Horizontal whitespace, and invisible formatting characters.
_BLANK = rf"(?:[^\S{_LINE_BREAKS}]|[\xad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff])"
_SECTION_HEADING = re.compile(
    rf"(?<![^{_LINE_BREAKS}])(?={_BLANK}*+#(?:#++|{_BLANK})(?:{_BLANK}|[*_])*+"
    r"(?:Rubric|Request|Turn by|Context|Reference answer|Response|Worked example"
    r"|Example (?:feedback|verdict)|Case to judge|Task)(?![^\W_]|_\w*[^\W_]))",
    re.IGNORECASE,
)
_DEFAULT_LEVELS = {
    "pass_fail": {"pass": "The response meets the rubric.", "fail": "It does not."},
    "pairwise": {
        "A": "Response A is better.",
        "B": "Response B is better.",
        "tie": "Neither is better.",
    },
}


def get_label_names(rubric: Rubric) -> list[str]:
    """Return the labels of `rubric` as strings."""
    return [str(label) for label in rubric.labels]


def _read_default_text() -> str:
    return (files(__package__) / "default.jinja").read_text(encoding="utf-8")


class PromptTemplate(BaseModel):
    """The prompt format. A fitted judge stores a copy, so a new default does not affect it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    text: str = Field(default_factory=_read_default_text)
    """The Jinja source of the user turn."""
    system: str | None = None
    """The system message."""
    verdict_cue: str = Field(default="Verdict:", min_length=1)
    """The text that precedes the label in the reply."""
    feedback_cue: str = Field(default="Feedback:", min_length=1)
    """The text that precedes the feedback in the reply."""
    label_words: dict[str, str] = {}
    """The text that the model writes for a label, if it differs, such as `pass: "Yes"`."""
    reasons_first: bool = False
    """Always generate feedback before the verdict, as some published judges require."""
    # The remaining fields are omitted when false or empty, so that stored fingerprints stay valid.
    rubric_in_cue: bool = Field(default=False, exclude_if=not_)
    """Start the reply with "Verdict on NAME:" if the prompt lists several rubrics."""
    pairs_alone: bool = Field(default=False, exclude_if=not_)
    """Compute a pair's direct verdict from a separate prompt for each response."""
    reasons_over_pairs: bool = Field(default=False, exclude_if=not_)
    """With `pairs_alone`: the model was also trained to reason over both responses first."""
    use_generation_prompt: bool = Field(default=False, exclude_if=not_)
    """Start the reply with the chat template's generation prompt. Always on for untuned models."""
    label_ids: dict[str, tuple[int, ...]] = Field(default={}, exclude_if=not_)
    """By rubric name, the rows of a closed-form judge's output head for the last token."""
    pooled_label_ids: dict[str, tuple[int, ...]] = Field(default={}, exclude_if=not_)
    """By rubric name, the rows of that head whose logits are averaged over the response."""
    omitted_tokens: dict[str, int] = Field(default={}, exclude_if=not_)
    """By rubric name, the number of a prompt's last tokens that such a head does not need."""

    @classmethod
    def for_tuning(cls, pairs_alone: bool = False, pair_critiques: bool = False) -> Self:
        """Return the default template without its final instruction, which rows cannot share.

        Args:
            pairs_alone: Score each response of a pair separately.
            pair_critiques: Whether the training data has critiques of pairs.
        """
        return cls(
            text=_read_default_text().rpartition("\n\n### Task")[0],
            label_words={"pass": "Yes", "fail": "No"},
            rubric_in_cue=True,
            pairs_alone=pairs_alone,
            reasons_over_pairs=pairs_alone and pair_critiques,
            use_generation_prompt=True,
        )

    @model_validator(mode="after")
    def _validate_text(self) -> Self:
        try:
            _compile_template(self.text)
        except TemplateError as error:
            raise ValueError(f"the template is not valid Jinja: {error}") from error
        return self

    @property
    def fingerprint(self) -> str:
        """A hash of all fields."""
        return hash_json(self.model_dump())

    def render(
        self,
        item: Item,
        rubrics: Sequence[Rubric] = (),
        get_words: LabelWordsGetter = get_label_names,
    ) -> str:
        """Return the user turn.

        Args:
            item: The item to judge.
            rubrics: The rubrics that the prompt lists, by default only the item's.
            get_words: Returns the text of a rubric's labels.
        """
        rubric = item.rubric
        fields = {
            name: getattr(item, name)
            for name in ("input", "context", "reference", "response", "response_a", "response_b")
        }
        values = {name: _escape_headings(value) for name, value in item.variables}
        originals = {listed.name: listed for listed in (*rubrics, rubric)}
        try:
            return _compile_template(self.text).render(
                item=fields,
                input=item.input_text,
                rubric=rubric.substitute_variables(values),
                rubrics=[listed.substitute_variables(values) for listed in rubrics or [rubric]],
                legend=lambda listed: _format_legend(listed, get_words(originals[listed.name])),
                word=lambda label: get_words(rubric)[get_label_names(rubric).index(str(label))],
            )
        except TemplateError as error:
            raise InputError(f"The prompt template failed on {item.id}: {error}") from error


def _escape_headings(text: str) -> str:
    """Put a backslash before each line that imitates a section heading of the prompt."""
    return _SECTION_HEADING.sub(r"\\", text) if "#" in text else text


@cache
def _compile_template(source: str) -> Template:
    # Sandboxed, because a downloaded judge includes its template.
    environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined)
    environment.filters["quoted"] = _escape_headings
    return environment.from_string(source)


def _format_legend(rubric: Rubric, words: Sequence[str]) -> str:
    """List the label `words` of `rubric` with their descriptions."""
    descriptions = _DEFAULT_LEVELS.get(rubric.kind, {}) | rubric.levels
    if rubric.kind == "score":
        lines = [f"The verdict is a score from {words[0]} (worst) to {words[-1]} (best)."]
    else:
        lines = ["The verdict is one of:"]
    for label, word in zip(get_label_names(rubric), words, strict=True):
        parts = [label if word != label else "", descriptions.get(label, "")]
        if any(parts):
            lines.append(f"{word}: {'. '.join(filter(None, parts))}")
    return "\n".join(lines)
