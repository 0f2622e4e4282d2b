"""Preference rows with `chosen` and `rejected`, as Anthropic and TRL write them."""

import re
from collections.abc import Set
from itertools import product
from typing import Any

from judge_core.datasets.column_names import get_field
from judge_core.datasets.formats.base import ForeignFormat
from judge_core.datasets.values import Row, parse_name
from judge_core.errors import InputError

MAX_PAIRS_PER_ROW = 1_000


def _convert_row(row: Row) -> list[Row]:
    """Return a row for each combination of a chosen and a rejected response."""
    columns = [name for name in row if get_field(name) in ("chosen", "rejected")]
    candidates = [_list_candidates(row[column]) for column in columns]
    if len(candidates[0]) * len(candidates[1]) > MAX_PAIRS_PER_ROW:
        raise InputError(
            f"`chosen` and `rejected` produce over {MAX_PAIRS_PER_ROW:,} pairs. Split it."
        )
    rows = [row | dict(zip(columns, pair, strict=True)) for pair in product(*candidates)]
    for column in row if len(rows) > 1 else ():
        if get_field(column) == "id" and (row_id := parse_name(row[column])):
            for number, pair_row in enumerate(rows, 1):
                pair_row[column] = f"{row_id}-{number}"
    return rows


def _list_candidates(value: Any) -> list[Any]:
    if isinstance(value, list) and value and all(isinstance(text, str) for text in value):
        return value
    if isinstance(value, str) and value.startswith("\n\nHuman: "):
        parts = re.split(r"\n\n(Human|Assistant): ?", value)[1:]
        turns = zip(parts[::2], parts[1::2], strict=True)
        return [[{"role": role, "content": text} for role, text in turns]]
    return [value]


def _is_preference_row(names: Set[str]) -> bool:
    fields = list(map(get_field, names))
    return fields.count("chosen") == fields.count("rejected") == 1


FORMATS = (ForeignFormat("preference", _is_preference_row, _convert_row),)
