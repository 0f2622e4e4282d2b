"""Rubrics of `kind: rule`, evaluated without a model."""

import json

import regex

from judge_core.formatting import format_count
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric
from judge_core.schema.verdict import Verdict

PATTERN_TIMEOUT_SECONDS = 1.0


def apply_rule(item: Item) -> Verdict:
    """Return the verdict of the rule rubric of `item` on its response."""
    try:
        violation = _find_violation(item.rubric, item.responses[0])
    except TimeoutError:
        return Verdict.from_error(
            item, f"the pattern took over {PATTERN_TIMEOUT_SECONDS:g} s; simplify it"
        )
    except MemoryError:
        return Verdict.from_error(item, "the pattern ran out of memory; simplify it")
    except RecursionError:
        return Verdict.from_error(item, "the response is nested too deeply to check as JSON")
    return Verdict.from_item(
        item,
        label="fail" if violation else "pass",
        feedback=violation or "The response meets the rule.",
    )


def _find_violation(rule: Rubric, text: str) -> str | None:
    if rule.min_length is not None and len(text) < rule.min_length:
        return f"The response has {format_count(len(text), 'character')}, under {rule.min_length}."
    if rule.max_length is not None and len(text) > rule.max_length:
        return f"The response has {format_count(len(text), 'character')}, over {rule.max_length}."
    if rule.valid_json:
        try:
            json.loads(text, parse_constant=_reject_constant, parse_int=str)
        except ValueError as error:
            return f"The response is not valid JSON: {error}."
    if rule.pattern is not None and not regex.search(
        rule.pattern, text, timeout=PATTERN_TIMEOUT_SECONDS
    ):
        return f"The response does not match {rule.pattern}."
    return None


def _reject_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name}")
