"""promptfoo's `llm-rubric`, `g-eval`, `factuality` and `model-graded-closedqa` assertions."""

import json
from functools import partial

from judge_core.schema.rubric import Rubric
from judge_core.schema.verdict import Verdict
from judge_serve.server.graders.base import (
    GradingTask,
    compute_unit_score,
    format_scaled_score,
    get_reason,
    is_passing,
    match_template,
)
from judge_serve.server.limits import HttpError

FACTUALITY_CRITERIA = "The response does not contradict the facts of the reference answer."
_LLM_RUBRIC_TEMPLATE = (
    "You are grading output according to a user-specified rubric. {_}"
    "\n<Output>\n{response}\n</Output>\n<Rubric>\n{criteria}\n</Rubric>"
)
_FACTUALITY_TEMPLATE = (
    "You are a precise factuality evaluator{_}\n<question>\n{input}\n</question>\n\n"
    "<expert_answer>\n{reference}\n</expert_answer>\n\n"
    "<submitted_answer>\n{response}\n</submitted_answer>\n"
)
_CLOSED_QA_TEMPLATE = (
    "You are assessing a submitted answer on a given task{_}\n***\n[Task]: {input}"
    "\n***\n[Submission]: {response}\n***\n[Criterion]: {criteria}\n***\n[END DATA]\n"
)
_GEVAL_STEPS_TEMPLATE = (
    "Given evaluation criteria that outline{_}**EVALUATION CRITERIA**\n{criteria}"
    "\n\n**OUTPUT FORMAT**\n"
)
_GEVAL_TEMPLATE = (
    "You will be given one Reply for a Prompt{_}**Evaluation Criteria**\n{criteria}"
    "\n\n**Evaluation Steps**\n{steps}\n\n**Prompt**\n{input}\n\n**Reply**\n{response}"
    "\n\n**OUTPUT FORMAT**\n"
)
_GEVAL_MAX_SCORE = 10
# These assertions would parse a bare label as a score instead of failing.
_UNSUPPORTED_PREFIXES = (
    "Generate question for the given answer.",
    "Given a context, and an answer, analyze each sentence",
    "Please extract relevant sentences from the provided context",
    "Given a question and answer, create one or more statements",
    "Prompt: Natural language inference",
    "You are comparing multiple pieces of text",
    "You are grading output according to a user-specified rubric",
    "You are grading whether an AI agent",
)


def parse_prompt(text: str) -> GradingTask | str | None:
    """Return the task in the prompt `text`, a reply that needs no judge, or None if unknown."""
    if fields := match_template(_LLM_RUBRIC_TEMPLATE, text):
        return GradingTask(fields, fields.pop("criteria"), _format_llm_rubric_reply)
    if fields := match_template(_FACTUALITY_TEMPLATE, text):
        return GradingTask(fields, FACTUALITY_CRITERIA, _format_factuality_reply)
    if fields := match_template(_CLOSED_QA_TEMPLATE, text):
        return GradingTask(fields, fields.pop("criteria"), _format_closed_qa_reply)
    if fields := match_template(_GEVAL_STEPS_TEMPLATE, text):
        return json.dumps({"steps": [fields["criteria"]]})
    if fields := match_template(_GEVAL_TEMPLATE, text):
        del fields["steps"]
        format_reply = partial(format_scaled_score, 0, _GEVAL_MAX_SCORE)
        return GradingTask(fields, fields.pop("criteria"), format_reply)
    if text.startswith(_UNSUPPORTED_PREFIXES):
        raise HttpError(
            422,
            "This promptfoo assertion needs a generative model. Use llm-rubric, g-eval, factuality "
            "or model-graded-closedqa. To send a context, set `rubricPrompt` to one user message, "
            '{"input": ..., "context": ..., "response": ...}, with response_format json_object.',
        )
    return None


def _format_llm_rubric_reply(rubric: Rubric, verdict: Verdict) -> str:
    reply = {"pass": is_passing(rubric, verdict), "score": compute_unit_score(rubric, verdict)}
    return json.dumps(reply | {"reason": get_reason(rubric, verdict)})


def _format_factuality_reply(rubric: Rubric, verdict: Verdict) -> str:
    # Category C is agreement with the reference, and D is disagreement.
    category = "C" if is_passing(rubric, verdict) else "D"
    return json.dumps({"category": category, "reason": get_reason(rubric, verdict)})


def _format_closed_qa_reply(rubric: Rubric, verdict: Verdict) -> str:
    return f"{get_reason(rubric, verdict)}\n{'Y' if is_passing(rubric, verdict) else 'N'}"
