"""Resolution of a row's `rubric` value."""

import json
from functools import lru_cache
from typing import Any

from judge_core.datasets.column_names import format_names, normalize_column_name
from judge_core.datasets.values import Row, parse_name, to_json
from judge_core.errors import InputError
from judge_core.schema.rubric import Rubric, Rubrics, parse_inline_rubric


def resolve_rubric(value: Any, rubrics: Rubrics) -> Rubric:
    """Return the rubric that `value` is, defines inline, or names among `rubrics`."""
    if isinstance(value, Rubric):
        return value
    if isinstance(value, dict):
        return _parse_serialized_rubric(to_json(_drop_nulls(value)))
    name = parse_name(value) or ""
    if name in rubrics:
        return rubrics[name]
    matches = [key for key in rubrics if normalize_column_name(key) == normalize_column_name(name)]
    if len(matches) != 1:
        remedy = f"Use one of {format_names(list(rubrics))}" if rubrics else "Add it with --rubrics"
        raise InputError(f"there is no rubric {name[:60]!r}. {remedy}.")
    return rubrics[matches[0]]


def _drop_nulls(fields: Row) -> Row:
    """Parquet gives each struct the keys of all rows, with nulls where they were absent."""
    return {
        name: _drop_nulls(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if value is not None
    }


@lru_cache(maxsize=2048)
def _parse_serialized_rubric(serialized: str) -> Rubric:
    return parse_inline_rubric(json.loads(serialized), "rubric")
