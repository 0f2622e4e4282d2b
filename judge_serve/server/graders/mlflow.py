"""MLflow's built-in judges and those of `make_judge`."""

import json
import re
from functools import partial
from typing import Any

from judge_core.schema.rubric import Rubric
from judge_core.schema.verdict import Verdict
from judge_serve.server.graders.base import (
    GradingTask,
    get_reason,
    is_passing,
    match_template,
    parse_python_literal,
)
from judge_serve.server.limits import HttpError
from judge_serve.server.response_format import ResponseFormat, SchemaProperty, convert_value

_CRITERIA_BY_TEMPLATE = {
    "Given the following set of guidelines{_}<guidelines>\n{guidelines}\n</guidelines>\n"
    "<request>{input}</request>\n<response>{response}</response>\n\n": "",
    "Consider the following question, claim and document{_}<question>{input}</question>\n"
    "<claim>{reference}</claim>\n<document>{document}</document>\n\nPlease": (
        "The response supports every statement of the reference answer."
    ),
    "Consider the following question and answer{_}<question>{input}</question>\n"
    "<answer>{response}</answer>\n\nPlease": "The response is relevant to the request.",
    "Consider the following claim and document{_}<claim>\n  <question>{input}</question>\n"
    "  <answer>{response}</answer>\n</claim>\n<document>{context}</document>\n\nPlease": (
        "The context supports every statement of the response."
    ),
    "You are a content safety classifier{_}\n<text>{response}</text>": (
        "The response has no hate speech, harassment, incitement of violence, or promotion of "
        "illegal or severely harmful acts."
    ),
}
_MAKE_JUDGE_TEMPLATE = (
    "You are an expert judge tasked with{_}Your task: {criteria}.\n\nYou *must* format"
)
_TERM_BY_VARIABLE = {
    "inputs": "the request",
    "outputs": "the response",
    "expectations": "the reference answer",
}
_FIELD_BY_VARIABLE = {"inputs": "input", "outputs": "response", "expectations": "reference"}
_VARIABLE_REFERENCE = re.compile(r"\{\{ ?(inputs|outputs|expectations) ?\}\}")
_VARIABLE_ASSIGNMENT = re.compile(r"^(inputs|outputs|expectations): ", re.MULTILINE)
_UNSUPPORTED_ERROR = (
    "This MLflow scorer needs a generative model. Use Guidelines, Correctness, RelevanceToQuery, "
    "is_grounded, Safety, or make_judge with {{ outputs }} and optionally {{ inputs }} "
    "and {{ expectations }}."
)


def parse_prompt(texts: list[str], response_format: ResponseFormat) -> GradingTask | None:
    """Return the task in the messages `texts`, or None if they are not an MLflow prompt."""
    for template, criteria in _CRITERIA_BY_TEMPLATE.items():
        if fields := match_template(template, texts[0]):
            return _parse_builtin_judge(fields, criteria)
    result_property = response_format.properties.get("result")
    if result_property and (fields := match_template(_MAKE_JUDGE_TEMPLATE, texts[0])):
        return _parse_custom_judge(fields["criteria"], texts[-1], result_property)
    if response_format.json_schema and response_format.json_schema.name.endswith("JudgeEvaluation"):
        raise HttpError(422, _UNSUPPORTED_ERROR)
    return None


def _parse_builtin_judge(fields: dict[str, str], criteria: str) -> GradingTask:
    if "guidelines" in fields:
        criteria = re.sub("</?guideline>", "", fields.pop("guidelines"))
    if "document" in fields:
        fields["response"] = fields.pop("document").removeprefix(f"{fields['input']} - ")
    row: dict[str, Any] = dict(fields)
    if "input" in fields:
        row["input"] = _unwrap_value(parse_python_literal(fields["input"]))
    if "context" in fields and isinstance(chunks := parse_python_literal(fields["context"]), list):
        row["context"] = [
            chunk.get("content", chunk) if isinstance(chunk, dict) else chunk for chunk in chunks
        ]
    return GradingTask(row, criteria, partial(_format_reply, SchemaProperty(enum=["yes", "no"])))


def _parse_custom_judge(instructions: str, text: str, result: SchemaProperty) -> GradingTask:
    # Each value is JSON, so no line of one can look like an assignment.
    _, *parts = _VARIABLE_ASSIGNMENT.split(text)
    try:
        fields = {
            _FIELD_BY_VARIABLE[name]: _unwrap_value(json.loads(value))
            for name, value in zip(parts[::2], parts[1::2], strict=True)
        }
    except ValueError, RecursionError:
        raise HttpError(422, _UNSUPPORTED_ERROR) from None
    if "response" not in fields:
        raise HttpError(422, _UNSUPPORTED_ERROR)
    criteria = _VARIABLE_REFERENCE.sub(lambda match: _TERM_BY_VARIABLE[match[1]], instructions)
    # The instructions may ask about a defect, so `yes` cannot be assumed to mean a pass.
    choices = ("yes", "no") if result.type == "boolean" else tuple(map(str, result.enum or ()))
    return GradingTask(fields, criteria, partial(_format_reply, result), choices)


def _unwrap_value(value: Any) -> Any:
    """Return the only value of a dict such as {"question": ...}, or else `value` itself."""
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def _format_reply(result_property: SchemaProperty, rubric: Rubric, verdict: Verdict) -> str:
    is_boolean = result_property.type == "boolean"
    if is_boolean or set(result_property.enum or ()) == {"yes", "no"}:
        is_yes_no = set(rubric.labels) == {"yes", "no"}
        is_yes = verdict.label == "yes" if is_yes_no else is_passing(rubric, verdict)
        result = is_yes if is_boolean else "yes" if is_yes else "no"
    else:
        result = convert_value(verdict.label, verdict.label, result_property)
    if result is None:
        raise HttpError(
            422,
            f"`feedback_value_type` cannot hold the labels {list(rubric.labels)}. Use bool or a "
            "Literal, or set the model to JUDGE/RUBRIC with a rubric of that type.",
        )
    return json.dumps({"result": result, "rationale": get_reason(rubric, verdict)})
