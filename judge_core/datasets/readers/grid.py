"""Header detection, and conversion of a grid of cells to rows."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from judge_core.datasets.cells import decode_cell
from judge_core.datasets.column_names import (
    TEXT_FIELDS,
    get_field,
    is_rater_column,
    normalize_column_name,
)
from judge_core.datasets.expressions import list_identifiers
from judge_core.datasets.formats import promptfoo
from judge_core.datasets.values import Row, is_blank
from judge_core.errors import InputError

NumberedRows = Iterator[tuple[int, Row | str]]
"""Row numbers, each with its row or with the message of the error that invalidates it."""

MAX_HEADER_ROW = 30
_MAX_NAME_LENGTH = 100
_HORIZONTAL_RULE = re.compile(r"[-=_]{3,}")


class HeaderDetector:
    """Recognizes column names by their aliases and by the `--column` options in `columns`."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self._explicit_fields = {
            normalize_column_name(selector): field for field, selector in columns.items()
        }
        self._identifiers = {
            name for selector in columns.values() for name in list_identifiers(selector)
        }

    def get_field(self, column: str) -> str | None:
        """Return the field that `column` holds, or None."""
        return self._explicit_fields.get(normalize_column_name(column)) or get_field(column)

    def count_column_names(self, cells: Iterable[Any]) -> int:
        """Count the column names in `cells`. A single one counts as 0: it may be a title word."""
        count = sum(
            bool(self.get_field(name)) or is_rater_column(name) or name in self._identifiers
            for name in _filter_names(cells)
        )
        return count if count > 1 else 0

    def find_header_index(self, rows: Sequence[Sequence[Any]]) -> int:
        """Return the index of the first of `rows` that names a text column, else of the widest.

        A row with unrecognized names is data if an earlier row has as many filled cells.
        """
        max_filled_count = 0
        for index, cells in enumerate(rows):
            name_count = self.count_column_names(cells)
            filled_count = sum(not is_blank(cell) for cell in cells)
            has_text = any(self.get_field(name) in TEXT_FIELDS for name in _filter_names(cells))
            is_first_full_row = filled_count > max_filled_count
            if name_count and has_text and (is_first_full_row or name_count == filled_count):
                return index
            max_filled_count = max(max_filled_count, filled_count)
        widths = list(map(_get_width, rows))
        return widths.index(max(widths))


def iter_grid_rows(
    grid: Iterator[Sequence[Any]], detector: HeaderDetector, path: Path
) -> NumberedRows:
    """Yield the rows below the header of `grid`, except blank rows and repeated headers."""
    first_rows = list(islice(grid, MAX_HEADER_ROW))
    if not first_rows:
        return
    header_index = detector.find_header_index(first_rows)
    header = first_rows[header_index]
    names = promptfoo.number_repeated_columns(
        ["" if is_blank(cell) else str(cell).strip() for cell in header]
    )
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise InputError(
                f"{path}, row {header_index + 1}: two columns are named {name!r}. Rename one."
            )
    width = _get_width(names)
    columns = [(index, name, detector.get_field(name)) for index, name in enumerate(names) if name]
    for number, cells in enumerate(chain(first_rows[header_index + 1 :], grid), header_index + 2):
        if cells == header or all(map(_is_filler, cells)):
            continue
        if len(cells) < width or not all(map(is_blank, cells[len(names) :])):
            message = (
                f"the cells do not line up with the header's {width} columns. Put text that "
                "holds a delimiter or a line break in double quotes, keep the delimiters of "
                "empty cells, and remove other lines."
            )
            yield number, message
            continue
        row = {}
        for index, name, field in columns:
            cell = cells[index]
            row[name] = decode_cell(cell, field) if isinstance(cell, str) else cell
        yield number, row


def _filter_names(cells: Iterable[Any]) -> set[str]:
    return {cell for cell in cells if isinstance(cell, str) and 0 < len(cell) < _MAX_NAME_LENGTH}


def _get_width(cells: Sequence[Any]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if not is_blank(cell)), default=0)


def _is_filler(cell: Any) -> bool:
    return is_blank(cell) or (isinstance(cell, str) and bool(_HORIZONTAL_RULE.fullmatch(cell)))
