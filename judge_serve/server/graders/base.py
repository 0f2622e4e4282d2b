"""The parsed form of an evaluation tool's grading prompt, and helpers for parsing one."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from judge_core.schema.rubric import Rubric, Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.server.limits import HttpError

MAX_LITERAL_LENGTH = 200_000
ITEM_REMEDY = 'Send the item as one user message, {"input": ..., "response": ..., "rubric": ...}.'


@dataclass(frozen=True)
class GradingTask:
    """A tool's request for a verdict.

    Attributes:
        fields: The item's fields, without a rubric.
        criteria: The assertion's criteria, which may be the name of a served rubric.
        format_reply: Renders a verdict in the format that the tool parses. It raises HttpError if
            the rubric's labels cannot be expressed in that format.
        choices: If set, unserved `criteria` become a choice among these instead of pass/fail.
    """

    fields: Mapping[str, Any]
    criteria: str
    format_reply: Callable[[Rubric, Verdict], str]
    choices: tuple[str, ...] = ()

    def resolve_rubric(self, served_rubrics: Rubrics) -> str | dict[str, Any]:
        """Return the served rubric whose name or criteria match, or else an inline rubric."""
        criteria = self.criteria.strip()
        for name, rubric in served_rubrics.items():
            if criteria in (name, rubric.criteria.strip()):
                return name
        if self.choices:
            levels = {choice: f"The result is {choice}." for choice in self.choices}
            return {"kind": "choice", "criteria": criteria, "levels": levels}
        return {"kind": "pass_fail", "criteria": criteria}


def match_template(template: str, text: str) -> dict[str, str] | None:
    """Return the text at each `{name}` of `template`, or None if `text` has another form.

    `{_}` skips fixed text, and anything may follow the template's end. This runs in linear time.

    Raises:
        HttpError: A field contains its closing delimiter, so the split is ambiguous.
    """
    prefix, *parts = re.split(r"\{(\w+)\}", template)
    if not text.startswith(prefix):
        return None
    fields, position = {}, len(prefix)
    for name, delimiter in zip(parts[::2], parts[1::2], strict=True):
        end = text.find(delimiter, position)
        if end < 0:
            return None
        if name != "_":
            if text.find(delimiter, end + 1) >= 0:
                raise HttpError(
                    422,
                    f"The judged text contains the prompt's delimiter {delimiter!r}. {ITEM_REMEDY}",
                )
            fields[name] = text[position:end]
        position = end + len(delimiter)
    return fields


def parse_python_literal(text: str) -> Any:
    """Return the list or dict of which `text` is the `repr`, or else `text` itself."""
    if not text.startswith(("[", "{")) or len(text) > MAX_LITERAL_LENGTH:
        return text
    try:
        return json.loads(json.dumps(ast.literal_eval(text), allow_nan=False))
    except SyntaxError, ValueError, TypeError, MemoryError, RecursionError:
        return text


def compute_unit_score(rubric: Rubric, verdict: Verdict) -> float:
    """Return the verdict on a scale from 0 to 1, where a pass is 1."""
    if rubric.labels == ("pass", "fail"):
        return float(verdict.label == "pass")
    if rubric.kind != "score":
        raise HttpError(
            422,
            f"This assertion needs a pass_fail or score rubric, but {rubric.name!r} is a "
            f"{rubric.kind} rubric. Set the model to JUDGE/RUBRIC with another rubric.",
        )
    minimum, maximum = rubric.scale
    score = float(verdict.label or 0) if verdict.score is None else verdict.score
    return (score - minimum) / (maximum - minimum)


def is_passing(rubric: Rubric, verdict: Verdict) -> bool:
    """Return whether the verdict is a pass, or a score in the upper half of the scale."""
    return compute_unit_score(rubric, verdict) >= 0.5


def get_reason(rubric: Rubric, verdict: Verdict) -> str:
    """Return the feedback, or the label if there is none, since tools reject an empty reason."""
    return verdict.feedback or f"The verdict is {verdict.label}."


def format_scaled_score(minimum: int, maximum: int, rubric: Rubric, verdict: Verdict) -> str:
    """Return a G-Eval reply with the verdict mapped to the range from `minimum` to `maximum`."""
    score = minimum + (maximum - minimum) * compute_unit_score(rubric, verdict)
    return json.dumps({"score": score, "reason": get_reason(rubric, verdict)})
