"""Opening of a path, a dataset id or Python objects as tables of numbered rows."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judge_core.datasets import limits
from judge_core.datasets.decoding import sanitize_value
from judge_core.datasets.readers.csv import iter_csv_rows
from judge_core.datasets.readers.grid import HeaderDetector, NumberedRows
from judge_core.datasets.readers.json import iter_json_rows
from judge_core.errors import InputError
from judge_core.schema.item import Example, Item

TableSource = str | Path | Iterable[Mapping[str, Any] | Item | Example]

_CSV_SUFFIXES = (".csv", ".tsv", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".gz")
_ARROW_SUFFIXES = (".parquet", ".arrow")
_SHEET_SUFFIXES = _CSV_SUFFIXES + _WORKBOOK_SUFFIXES
_TABLE_SUFFIXES = _SHEET_SUFFIXES + _JSON_SUFFIXES + _ARROW_SUFFIXES
_DATASET_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


@dataclass(frozen=True)
class Table:
    """A stream of rows.

    Attributes:
        name: The file's path; empty for Python rows.
        rows: Row numbers, each with a dict, an Item, an Example, or an error message.
        is_sheet: Whether the format cannot distinguish an empty string from a missing value.
    """

    name: str
    rows: Iterator[tuple[int, Any]]
    is_sheet: bool = False


def get_source_name(source: TableSource) -> str:
    """Return the name of `source` for messages."""
    return str(source) if isinstance(source, str | Path) else "The data"


def open_tables(
    source: TableSource, columns: Mapping[str, str], *, streamed: bool, encoding: str | None = None
) -> list[Table]:
    """Return a table for each file of a dataset, or the single table of any other `source`.

    Args:
        source: A path, optionally with `#SHEET` or `#SPLIT`; a dataset id; or Python rows.
        columns: The `--column` options, which help to locate a sheet's header.
        streamed: Whether the caller keeps no rows, so that file size is unlimited.
        encoding: See `ReadOptions`.
    """
    if not isinstance(source, str | Path):
        return [Table("", _sanitize_rows(_iter_python_rows(source)))]
    try:
        paths, sheet_name = _resolve_paths(str(source))
        for path in () if streamed else paths:
            size = path.stat().st_size
            limits.validate_size(path, size, limits.MAX_LOADED_BYTES, "Use a sample.")
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    return [
        Table(
            str(path),
            _sanitize_rows(_iter_file_rows(path, HeaderDetector(columns), sheet_name, encoding)),
            is_sheet=path.suffix.lower() in _SHEET_SUFFIXES,
        )
        for path in paths
    ]


def _sanitize_rows(rows: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for number, row in rows:
        try:
            sanitized = sanitize_value(row)
        except InputError as error:
            sanitized = str(error)
        yield number, sanitized


def _resolve_paths(source: str) -> tuple[list[Path], str | None]:
    """Return the files of `source`, and the sheet name if it has the form `WORKBOOK#SHEET`."""
    name, fragment = source, None
    if "#" in source and not Path(source).exists():
        name, fragment = source.rsplit("#", 1)
    path = Path(name).expanduser()
    is_dataset_id = _DATASET_ID.fullmatch(name) and not path.parent.exists()
    if name and (path.is_dir() or (is_dataset_id and path.suffix.lower() not in _TABLE_SUFFIXES)):
        from judge_core.datasets.readers.hub import resolve_dataset_files

        return resolve_dataset_files(str(path), fragment), None
    if not (name and path.exists()):
        raise InputError(f"{source} does not exist. Check the path.")
    if not path.is_file():
        raise InputError(f"{source} is a pipe or a device. Save the rows to a file first.")
    if fragment and path.suffix.lower() not in _WORKBOOK_SUFFIXES:
        raise InputError(f"{path} has no sheets or splits. Remove '#{fragment}'.")
    return [path], fragment


def _iter_python_rows(rows: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise InputError(
            f"The source must be a path, a dataset id or a list of rows, got {type(rows).__name__}."
        )
    features = getattr(rows, "features", None) if hasattr(rows, "column_names") else None
    class_names = {
        column: dict(enumerate(feature.names))
        for column, feature in (features or {}).items()
        if hasattr(feature, "int2str")
    }
    if hasattr(rows, "iterrows"):
        frame: Any = rows
        rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    for number, row in enumerate(rows, 1):
        for column, names in class_names.items():
            row[column] = names.get(row[column])
        is_row = isinstance(row, Mapping | Item | Example)
        yield number, row if is_row else f"a row must be a dict, got {type(row).__name__}."


def _iter_file_rows(
    path: Path, detector: HeaderDetector, sheet_name: str | None, encoding: str | None
) -> NumberedRows:
    suffix = path.suffix.lower()
    try:
        if suffix in _JSON_SUFFIXES:
            yield from iter_json_rows(path, detector, encoding)
        elif suffix in _CSV_SUFFIXES:
            yield from iter_csv_rows(path, detector, encoding)
        elif suffix in _WORKBOOK_SUFFIXES:
            from judge_core.datasets.readers.xlsx import iter_workbook_rows

            yield from iter_workbook_rows(path, detector, sheet_name)
        elif suffix in _ARROW_SUFFIXES:
            from judge_core.datasets.readers.arrow import iter_arrow_rows

            yield from iter_arrow_rows(path)
        else:
            raise InputError(
                f"{path} does not have a table's file extension. "
                "Save it as .jsonl, .json, .csv, .tsv, .xlsx or .parquet."
            )
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the file.") from error
