"""Individual votes, as raters' columns and annotation tools record them."""

from typing import Any, TypedDict

from judge_core.datasets.values import parse_name


class Annotation(TypedDict, total=False):
    """One vote. It is a plain dict so that it can stay in `Item.extra` when no rubric uses it.

    Attributes:
        value: The raw label.
        score: A number that replaces `value` under a score rubric.
        rater: The annotator's name or id.
        comment: The annotator's critique.
        origin: "human", "model" or "unknown". If absent, the row's `label_source` applies.
    """

    value: Any
    score: Any
    rater: Any
    comment: Any
    origin: str


def is_annotation(value: Any) -> bool:
    """Return whether `value` is an `Annotation` that a foreign format produced."""
    return isinstance(value, dict) and "value" in value and "origin" in value


def select_preferred_origin(annotations: list[Annotation]) -> list[Annotation]:
    """Return non-blank human `annotations`, else those of unknown origin, else a model's."""
    votes = [a for a in annotations if parse_name(a["value"]) or parse_name(a.get("score"))]
    for origin in ("human", "unknown"):
        if selected := [vote for vote in votes if vote.get("origin", "human") == origin]:
            return selected
    return votes
