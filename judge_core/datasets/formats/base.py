"""The interface of a foreign format, and conversions that several formats share."""

import re
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.column_names import get_field
from judge_core.datasets.conversations import unwrap_payload
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.values import Row
from judge_core.schema.item import Example
from judge_core.schema.rubric import Rubric, Rubrics

PREFERENCE_RUBRICS: Rubrics = {
    "preference": Rubric(
        name="preference",
        kind="pairwise",
        criteria="The better response does what was asked, and is correct, helpful and clear.",
    )
}
"""The default for pairwise votes that come without criteria."""


@dataclass(frozen=True)
class ForeignFormat:
    """Another tool's row layout.

    Attributes:
        name: The tool's name, for messages.
        matches: Whether a set of column names has this layout.
        convert: Converts a row to rows whose columns `ColumnMapping` recognizes.
        label_map: The format's numbering of labels, which `--label` replaces.
        default_rubrics: The rubrics to use if the caller has none.
    """

    name: str
    matches: Callable[[Set[str]], bool]
    convert: Callable[[Row], list[Row]]
    label_map: Mapping[str, str] = field(default_factory=dict)
    default_rubrics: Rubrics = field(default_factory=dict)


class UnsupportedExampleError(ValueError):
    """A format cannot represent an example; the message gives the reason."""


def drop_columns(row: Row, pattern: str) -> Row:
    """Return `row` without the columns whose whole name matches the regex `pattern`."""
    is_dropped = re.compile(pattern).fullmatch
    return {name: value for name, value in row.items() if not is_dropped(name)}


def prefix_columns(row: Row, prefix: str, field_name: str = "label") -> Row:
    """Return `row` with `prefix` on the aliases of `field_name`, so that they are not detected."""
    return {
        prefix + name if get_field(name) == field_name else name: value
        for name, value in row.items()
    }


def expand_payload(value: Any, field_name: str) -> Row:
    """Return the columns in the recorded input or output of a traced function.

    Args:
        value: Text, an API payload or a dict of arguments, possibly serialized as JSON.
        field_name: "input" or "response".
    """
    payload = decode_container(value)
    if unwrap_payload(payload) is not None:
        return {field_name: payload}
    if not isinstance(payload, dict):
        return {field_name: value}
    match payload:
        case {"args": [] | [_] as arguments, "kwargs": dict(keywords)}:
            payload = dict(zip([field_name], arguments, strict=False)) | keywords
    if len(payload) == 1:
        ((name, child),) = payload.items()
        # A single argument is the input whatever its name, but an output may be structured JSON.
        if field_name == "input" or name in ("text", "content", "result"):
            return {field_name: child}
    if field_name not in map(get_field, payload):
        return {field_name: payload}
    accepted_fields = (field_name, "context", "reference", "system_prompt", "tools")
    return {
        name if get_field(name) in accepted_fields else f"{field_name}.{name}": child
        for name, child in payload.items()
    }


def add_annotations(row: Row, annotations: Mapping[str, list[Annotation]]) -> Row:
    """Return `row` with a column for each question or score name in `annotations`."""
    result = dict(row)
    for name, votes in annotations.items():
        is_taken = name in row or get_field(name) not in (None, "label", "labels", "feedback")
        result[f"{name}_label" if is_taken else name] = votes
    return result


def get_provenance(example: Example) -> Row:
    """Return the columns that every export keeps, so that model labels stay marked as such."""
    return {
        "id": example.item.id,
        "group": example.item.group,
        "label_source": example.label_source,
        "feedback_source": example.feedback_source,
    }
