"""Reader for JSON Lines files and JSON documents."""

import json
from pathlib import Path
from typing import Any

from judge_core.datasets import limits
from judge_core.datasets.decoding import ENCODING_REMEDY, open_text
from judge_core.datasets.readers.grid import HeaderDetector, NumberedRows
from judge_core.datasets.values import Row
from judge_core.errors import InputError

_NOT_AN_OBJECT = 'a row must be an object, such as {"input": "...", "response": "..."}.'
_ROW_LIST_KEYS = ("data", "rows", "items", "examples", "records", "samples")


def iter_json_rows(path: Path, detector: HeaderDetector, encoding: str | None) -> NumberedRows:
    """Yield the rows of the file at `path`. Either layout may have either file extension."""
    with open_text(path, encoding) as file:
        first_line, _, remainder = file.read(limits.MAX_ROW_CHARACTERS).strip().partition("\n")
        first_line = first_line.strip()
        if "\0" in first_line[:4]:
            raise InputError(f"{path} holds NUL characters, as UTF-16 does. {ENCODING_REMEDY}")
        is_document = first_line == "{" or first_line.startswith("[")
        if path.name.lower().removesuffix(".gz").endswith(".json"):
            is_document |= not (first_line.endswith("}") and remainder.lstrip().startswith("{"))
        file.seek(0)
        if not is_document:
            for number, line in enumerate(limits.iter_bounded_lines(file, path), 1):
                if not line.isspace():
                    yield number, _parse_line(line)
            return
        limit = limits.MAX_UNSTREAMED_BYTES
        limits.validate_size(path, path.stat().st_size, limit, "Save it as JSON Lines.")
        text = file.read(limit).strip()
    try:
        document = json.loads(text or "[]")
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({error}). Write a list of objects, or one object a line."
        ) from error
    del text
    for number, row in enumerate(_extract_rows(document, detector), 1):
        yield number, row if isinstance(row, dict) else _NOT_AN_OBJECT


def _parse_line(line: str) -> Row | str:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too large").removesuffix(" at")
        return f"the line is not valid JSON ({reason}). Put one whole object on each line."
    return row if isinstance(row, dict) else _NOT_AN_OBJECT


def _extract_rows(document: Any, detector: HeaderDetector) -> list[Any]:
    match document:
        case list():
            return document
        case {"results": {"results": list(rows)}}:  # promptfoo
            return rows
        case {"columns": list(names), "data": list(rows)} if all(
            isinstance(row, list) and len(row) == len(names) for row in rows
        ):  # pandas, orient="split"
            return [dict(zip(map(str, names), row, strict=True)) for row in rows]
        case dict() if document:
            if rows := _extract_keyed_rows(document, detector) or _transpose_columns(document):
                return rows
            row_lists = [document[k] for k in _ROW_LIST_KEYS if isinstance(document.get(k), list)]
            if len(row_lists) == 1:
                return row_lists[0]
    return [document]


def _extract_keyed_rows(document: Row, detector: HeaderDetector) -> list[Row]:
    """Return the rows of {"ID": {"input": ...}, ...}, or [] for any other layout."""
    rows = document.values()
    if not all(isinstance(row, dict) and detector.count_column_names(row) for row in rows):
        return []
    return [row if "id" in row else {"id": key} | row for key, row in document.items()]


def _transpose_columns(document: Row) -> list[Row]:
    """Return the rows of {"input": [...], ...} or of pandas' default layout, or else []."""
    columns = [dict(enumerate(c)) if isinstance(c, list) else c for c in document.values()]
    if not all(
        isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns
    ):
        return []
    # A single row of `chosen` and `rejected` messages has this shape too, but no string cell.
    if not any(isinstance(cell, str) for column in columns for cell in column.values()):
        return []
    return [
        {name: column[key] for name, column in zip(document, columns, strict=True)}
        for key in columns[0]
    ]
