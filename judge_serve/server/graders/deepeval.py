"""DeepEval's `GEval` metric."""

import json
import re
from collections.abc import Callable
from functools import partial

from judge_core.schema.rubric import Rubric
from judge_core.schema.verdict import Verdict
from judge_serve.server.graders.base import (
    GradingTask,
    compute_unit_score,
    format_scaled_score,
    get_reason,
    match_template,
    parse_python_literal,
)
from judge_serve.server.limits import HttpError

_FIELD_BY_PARAMETER = {
    "Input": "input",
    "Actual Output": "response",
    "Expected Output": "reference",
    "Context": "context",
    "Retrieval Context": "retrieval_context",
}
_STEPS_TEMPLATE = (
    "Given an evaluation criteria which outlines{_}Evaluation Criteria:\n{criteria}"
    "\n\n**\nIMPORTANT"
)
_SCORE_TEMPLATE = (
    "You are an evaluator. Given the following evaluation steps{instructions}"
    "\n---\n\nEvaluation Steps:\n{steps}\n\nTest Case:\n{test_case}"
    "\n\nParameters:\n{parameters}\n\n\n---\n**Example JSON:**"
)
_STRICT_TEMPLATE = (
    "Given the evaluation steps, return a JSON with two keys{_}specific information from "
    "{parameters} in your reason, but{_}\nEvaluation Steps:\n{content}\n\n**\nIMPORTANT: Please"
)
_SCORE_RANGE = re.compile(r"an integer between (\d{1,3}) and (\d{1,3})")
_UNSUPPORTED_ERROR = (
    "This DeepEval metric needs a generative model. Use GEval, with `evaluation_params` that "
    "include ACTUAL_OUTPUT and otherwise only INPUT, EXPECTED_OUTPUT, CONTEXT or RETRIEVAL_CONTEXT."
)


def parse_prompt(text: str) -> GradingTask | str | None:
    """Return the task in the prompt `text`, a reply that needs no judge, or None if unknown."""
    if fields := match_template(_STEPS_TEMPLATE, text):
        # The criteria become the only step, so that they arrive unchanged in the next request.
        return json.dumps({"steps": [fields["criteria"]]})
    fields = match_template(_SCORE_TEMPLATE, text)
    if fields and (score_range := _SCORE_RANGE.search(fields["instructions"])):
        content = f"{fields['steps']}\n\n{fields['test_case']}"
        format_reply = partial(format_scaled_score, int(score_range[1]), int(score_range[2]))
        return _parse_content(content, fields["parameters"], format_reply)
    if fields := match_template(_STRICT_TEMPLATE, text):
        return _parse_content(fields["content"], fields["parameters"], _format_strict_reply)
    if text.endswith("\nJSON:"):
        raise HttpError(422, _UNSUPPORTED_ERROR)
    return None


def _parse_content(
    content: str, parameter_list: str, format_reply: Callable[[Rubric, Verdict], str]
) -> GradingTask:
    """Split `content`, the steps and then the test case, by the headings in `parameter_list`."""
    parameters = re.split(r",? and |, ", parameter_list, maxsplit=len(_FIELD_BY_PARAMETER))
    if "Actual Output" not in parameters or not _FIELD_BY_PARAMETER.keys() >= set(parameters):
        raise HttpError(422, _UNSUPPORTED_ERROR)
    sections = (f"{name}:\n{{{_FIELD_BY_PARAMETER[name]}}}" for name in parameters)
    template = "{steps}\n\n" + " \n\n".join(sections) + "\0"
    fields = match_template(template, content.rstrip("\n").removesuffix(" ") + "\0")
    if fields is None:
        raise HttpError(422, _UNSUPPORTED_ERROR)
    # A `Rubric:` section describes score ranges, which a pass/fail verdict does not have.
    steps = fields.pop("steps").partition("\n\n\nRubric:\n")[0].strip()
    criteria = steps if "\n2. " in steps else steps.removeprefix("1. ")
    context = []
    for name in ("context", "retrieval_context"):
        passages = parse_python_literal(fields.pop(name, "[]"))
        context += passages if isinstance(passages, list) else [passages]
    return GradingTask({**fields, "context": context}, criteria, format_reply)


def _format_strict_reply(rubric: Rubric, verdict: Verdict) -> str:
    label_score = compute_unit_score(rubric, verdict.model_copy(update={"score": None}))
    return json.dumps({"score": int(label_score == 1), "reason": get_reason(rubric, verdict)})
