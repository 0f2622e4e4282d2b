"""Scores a pair from each response separately (Bradley-Terry, with Davidson's ties).

The result has no position bias, and a response that appears in many pairs is scored once.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric

# Gives equal responses a tie probability of 16%, which calibration then fits to the labels.
TIE_LOGIT = -1.0


def split_pair(pair: Item) -> list[Item]:
    """Return a pass/fail item for each response of `pair`."""
    rubric = build_pointwise_rubric(pair.rubric)
    return [
        replace(pair, rubric=rubric, response=response, response_a=None, response_b=None)
        for response in pair.responses
    ]


@lru_cache(1024)
def build_pointwise_rubric(rubric: Rubric) -> Rubric:
    """Convert the pairwise `rubric` to a pass/fail rubric on a single response."""
    level_lines = "".join(f"\n{label}: {text}" for label, text in rubric.levels.items())
    return Rubric(
        name=rubric.name,
        kind="pass_fail",
        criteria=rubric.criteria + level_lines,
        placeholders=rubric.placeholders,
        levels={"pass": "It would win against another response.", "fail": "It would lose."},
        examples=tuple(
            example.model_copy(
                update=dict.fromkeys(["response_a", "response_b", "feedback"])
                | {"response": response, "label": "pass" if example.label == side else "fail"}
            )
            for example in rubric.examples
            if example.label != "tie"
            for side, response in (("A", example.response_a), ("B", example.response_b))
        ),
    )


def compute_pair_logits(margin: Any) -> list[Any]:
    """Return the logits of A, B and a tie.

    Args:
        margin: The log-odds that A passes minus those of B, as a float or a tensor.
    """
    return [margin / 2, -margin / 2, margin * 0 + TIE_LOGIT]
