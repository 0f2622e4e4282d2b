"""Argilla records, nested or flattened. Suggestions are a model's, and are never read as labels."""

from collections.abc import Set
from itertools import chain, repeat
from typing import Any

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.formats.base import (
    ForeignFormat,
    add_annotations,
    drop_columns,
    prefix_columns,
)
from judge_core.datasets.values import Row, parse_dict, parse_list

_RESPONSES_SUFFIX = ".responses"


def _convert_record(row: Row) -> list[Row]:
    if not (fields := parse_dict(row["fields"])):
        return [row]
    annotations = {
        question: [
            Annotation(value=response.get("value"), rater=response.get("user_id"), origin="human")
            for response in map(parse_dict, parse_list(responses))
            if _is_submitted(response.get("status"))
        ]
        for question, responses in parse_dict(row["responses"]).items()
    }
    fields = drop_columns(row, "fields|responses|vectors") | prefix_columns(fields, "fields.")
    return [add_annotations(fields, annotations)]


def _is_flat_record(names: Set[str]) -> bool:
    return any(name.endswith(f"{_RESPONSES_SUFFIX}.users") for name in names)


def _convert_flat_record(row: Row) -> list[Row]:
    annotations = {}
    for column in row:
        if column.endswith(_RESPONSES_SUFFIX):
            users, statuses = (
                chain(parse_list(row.get(f"{column}.{key}")), repeat(None))
                for key in ("users", "status")
            )
            annotations[column.removesuffix(_RESPONSES_SUFFIX)] = [
                Annotation(value=value, rater=user, origin="human")
                for value, user, status in zip(
                    parse_list(row[column]), users, statuses, strict=False
                )
                if _is_submitted(status)
            ]
    fields = drop_columns(row, r".*\.responses(\.users|\.status)?")
    return [add_annotations(prefix_columns(fields, "metadata."), annotations)]


def _is_submitted(status: Any) -> bool:
    return status not in ("draft", "discarded")


FORMATS = (
    ForeignFormat("Argilla", {"fields", "responses"}.issubset, _convert_record),
    ForeignFormat("Argilla", _is_flat_record, _convert_flat_record),
)
