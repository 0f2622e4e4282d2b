"""Converts an API reply to a label, feedback and label probabilities."""

import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress

from judge_core.datasets.decoding import replace_surrogates
from judge_core.datasets.labels import normalize_label, parse_label
from judge_core.errors import InputError
from judge_core.prompts.template import get_label_names
from judge_core.schema.item import Item
from judge_core.schema.rubric import Label, Rubric
from judge_serve.engines.api.extraction import extract_answer, strip_thinking
from judge_serve.engines.api.types import ApiCall, ApiReply, TokenLogprobs
from judge_serve.engines.base import EngineOutput, EngineRequest

MAX_AMBIGUOUS_MASS = 0.01
MAX_LABEL_LENGTH = 100
_FEEDBACK_FIELDS = ("feedback", "explanation", "reasoning", "reason", "rationale")
_VERDICT_VALUE_START = re.compile(r'"verdict"\s*:\s*"', re.IGNORECASE)
_WORD = re.compile(r"-?\d+|\w+")
_MARKUP_CHARACTERS = "*`\"' \t\r\n"


def parse_reply(request: EngineRequest, call: ApiCall, reply: ApiReply) -> EngineOutput:
    """Convert `reply` to the output for `request`, which was sent as `call`."""
    rubric = request.item.rubric
    output = EngineOutput(usage=reply.usage, details=dict(reply.details) or None)
    if reply.error:
        output.error = reply.error
        if reply.is_permanent_error:
            output.details = reply.details | {"lasting": True}
        return output
    if reply.probs:
        output.probs = [reply.probs[name] for name in get_label_names(rubric)]
        return output

    field = "verdict" if request.explain is None else "feedback"
    answer = extract_answer(reply.text, call.prompt, field)
    if answer and isinstance(feedback := answer.get_field(*_FEEDBACK_FIELDS), str):
        output.feedback = replace_surrogates(feedback.strip()) or None
    if request.explain is not None:
        output.error = None if output.feedback else "the reply has no feedback"
        return output

    if answer is None:
        output.label = _parse_bare_label(reply.text, request.item)
        problem = "is not a JSON object with one verdict" if reply.text.strip() else "is empty"
    else:
        verdict = str(answer.get_field("verdict"))
        output.label = _parse_verdict(verdict, rubric)
        problem = f"has the verdict {verdict[:40]!r}, which is not a label of the rubric"
    if output.label is None:
        output.error = f"the reply {problem}"
        return output

    # The probabilities are read at the last verdict field, which must be the answer's.
    last_field = max((m.start() for m in _VERDICT_VALUE_START.finditer(reply.text)), default=-1)
    if answer and answer.start <= last_field < answer.end:
        output.probs = compute_label_probs(reply.tokens, get_label_names(rubric), str(output.label))
    output.details = {"method": "logprobs" if output.probs else "label"} | reply.details
    return output


def compute_label_probs(
    tokens: Sequence[TokenLogprobs], labels: Sequence[str], generated_label: str
) -> list[float] | None:
    """Return the distribution over `labels` at the verdict, or None if `tokens` are ambiguous.

    Walks the tokens of `generated_label`, assigning the probability of each alternative token to
    the one label that it is a prefix of. Letter case is ignored.
    """
    text = "".join(token.text.casefold() for token in tokens)
    value_start = max((match.end() for match in _VERDICT_VALUE_START.finditer(text)), default=None)
    if value_start is None:
        return None
    completions = [
        text[:value_start] + json.dumps(label.casefold(), ensure_ascii=False)[1:]
        for label in labels
    ]
    if not text.startswith(completions[labels.index(generated_label)]):
        return None

    def match_labels(prefix: str) -> list[int]:
        return [
            index
            for index, completion in enumerate(completions)
            if completion.startswith(prefix) or prefix.startswith(completion)
        ]

    label_mass, ambiguous_mass = [0.0] * len(labels), 0.0
    prefix, prefix_prob = "", 1.0
    for token in tokens:
        next_prefix = prefix + token.text.casefold()
        if len(next_prefix) > value_start:
            if len(token.alternatives) == 1:
                return None
            for alternative, logprob in token.alternatives.items():
                indices = match_labels(prefix + alternative.casefold())
                prob = prefix_prob * math.exp(min(logprob, 0))
                if len(indices) == 1:
                    label_mass[indices[0]] += prob
                elif indices and alternative != token.text:
                    ambiguous_mass += prob
            if len(match_labels(next_prefix)) == 1:
                break
            prefix_prob *= math.exp(min(token.alternatives[token.text], 0))
        prefix = next_prefix
    total_mass = sum(label_mass)
    if not total_mass > 0 or ambiguous_mass > MAX_AMBIGUOUS_MASS * total_mass:
        return None
    return [mass / total_mass for mass in label_mass]


def _parse_verdict(text: str, rubric: Rubric) -> Label | None:
    """Accept what a golden set accepts for a label, except a fractional score or a comment.

    A comment can reverse the label, as in "Pass (not really)", so the only one accepted is the
    label's own description in `rubric.levels`.
    """
    names = get_label_names(rubric)
    if text not in names and len(text) <= MAX_LABEL_LENGTH:
        with suppress(InputError):
            bare_text = text.strip(_MARKUP_CHARACTERS)
            label = parse_label(bare_text, rubric, yes_is_pass=False, allow_comment=False)
            text = "" if label is None else str(label)
    return rubric.labels[names.index(text)] if text in names else _match_level(text, rubric)


def _match_level(text: str, rubric: Rubric) -> Label | None:
    """Return the label if `text` is a label and its description, as in "4 - Good"."""
    words = _WORD.findall(text.casefold())
    matches = [
        label
        for label in rubric.labels
        if (description := rubric.levels.get(str(label)))
        and words == _WORD.findall(f"{label} {description}".casefold())
    ]
    return matches[0] if len(matches) == 1 else None


def _parse_bare_label(text: str, item: Item) -> Label | None:
    """Parse a reply that is only a label's name, unless it may echo a judged response."""
    visible_text = strip_thinking(text)[1].strip(_MARKUP_CHARACTERS)
    if any(visible_text == response.strip(_MARKUP_CHARACTERS) for response in item.responses):
        return None
    name = normalize_label(visible_text)
    matches = [label for label in item.rubric.labels if normalize_label(str(label)) == name]
    return matches[0] if len(matches) == 1 else None
