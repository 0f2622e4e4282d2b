"""Writing of rows in the format that a file extension names."""

import csv
import json
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

from judge_core.datasets.cells import encode_cell
from judge_core.datasets.column_names import TEXT_FIELDS, get_field
from judge_core.datasets.values import Row, parse_text, to_json
from judge_core.errors import InputError
from judge_core.filesystem import atomic_write_path

ColumnTypes = dict[str, set[type]]

WRITABLE_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
MAX_XLSX_CELL_CHARACTERS = 32_767
MAX_XLSX_ROWS = 1_048_575
PARQUET_ROW_GROUP_SIZE = 4096


def validate_table_suffix(path: str | Path) -> None:
    """Raise InputError if `write_table` does not support the file extension of `path`."""
    if Path(path).suffix.lower() not in WRITABLE_SUFFIXES:
        raise InputError(
            f"Cannot infer the format of {path}. End it in {', '.join(WRITABLE_SUFFIXES)}."
        )


def write_table(path: str | Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Write `rows` to `path` atomically and in constant memory."""
    validate_table_suffix(path)
    suffix = Path(path).suffix.lower()
    lines = (to_json({name: _nan_to_none(value) for name, value in row.items()}) for row in rows)
    with atomic_write_path(Path(path)) as temporary_path:
        if suffix in (".jsonl", ".json"):
            _write_json(temporary_path, lines, is_array=suffix == ".json")
            return
        # The columns are known only after the last row.
        with tempfile.TemporaryFile(dir=temporary_path.parent) as spool:
            columns: ColumnTypes = {}
            for line in lines:
                spool.write(f"{line}\n".encode())
                row = json.loads(line)
                if not row.keys() <= columns.keys():
                    columns = _insert_new_columns(columns, row)
                for name, value in row.items():
                    columns[name].add(_get_storage_type(value))
            spool.seek(0)
            spooled_rows = map(json.loads, spool)
            if suffix == ".parquet":
                _write_parquet(temporary_path, columns, spooled_rows)
                return
            grid = _iter_grid(columns, spooled_rows, escape_formulas=suffix != ".xlsx")
            if suffix == ".xlsx":
                _write_xlsx(temporary_path, grid, output_path=path)
            else:
                _write_csv(temporary_path, grid, delimiter="\t" if suffix == ".tsv" else ",")


def _insert_new_columns(columns: ColumnTypes, row: Row) -> ColumnTypes:
    """Insert each new column of `row` before the column that follows it in `row`."""
    names = list(columns)
    index = len(names)
    for name in reversed(row):
        if name in columns:
            index = names.index(name)
        else:
            names.insert(index, name)
    return {name: columns.get(name, set()) for name in names}


def _nan_to_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _get_storage_type(value: Any) -> type:
    return object if isinstance(value, int) and abs(value) >= 2**63 else type(value)


def _write_json(path: Path, lines: Iterator[str], is_array: bool) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if is_array:
            file.write("[")
            file.writelines(f"{',' * (index > 0)}\n{line}" for index, line in enumerate(lines))
            file.write("\n]\n")
        else:
            file.writelines(f"{line}\n" for line in lines)


def _iter_grid(
    columns: ColumnTypes, rows: Iterator[Row], escape_formulas: bool
) -> Iterator[list[Any]]:
    fields = {name: get_field(name) for name in columns}
    yield [encode_cell(name, None, escape_formulas=escape_formulas) for name in columns]
    for row in rows:
        yield [
            encode_cell(row.get(name), field, escape_formulas=escape_formulas)
            for name, field in fields.items()
        ]


def _write_csv(path: Path, grid: Iterator[list[Any]], delimiter: str) -> None:
    # Without a byte-order mark, Excel decodes the file with the Windows code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(
            file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
        )
        writer.writerows(grid)


def _write_xlsx(path: Path, grid: Iterator[list[Any]], output_path: str | Path) -> None:
    from xlsxwriter import Workbook

    with path.open("wb") as file, Workbook(file, {"constant_memory": True}) as workbook:
        sheet = workbook.add_worksheet()
        # The Text format also prevents the conversion of later edits, such as 1/2 to a date.
        text_format = workbook.add_format({"num_format": "@", "text_wrap": True, "valign": "top"})
        sheet.freeze_panes(1, 0)
        for row_index, cells in enumerate(grid):
            for column_index, cell in enumerate(cells):
                if row_index > MAX_XLSX_ROWS or len(str(cell)) > MAX_XLSX_CELL_CHARACTERS:
                    raise InputError(
                        f"{output_path}, row {row_index + 1}: XLSX holds {MAX_XLSX_ROWS:,} rows "
                        f"and {MAX_XLSX_CELL_CHARACTERS:,} characters a cell. Use .csv or .jsonl."
                    )
                if row_index == 0:
                    width = 60 if get_field(cell) in (*TEXT_FIELDS, "feedback") else 16
                    sheet.set_column(column_index, column_index, width, text_format)
                # Excel keeps only 15 significant digits of a number.
                if isinstance(cell, str) or (cell is not None and abs(cell) >= 1e15):
                    sheet.write_string(row_index, column_index, str(cell), text_format)
                elif cell is not None:
                    sheet.write(row_index, column_index, cell, workbook.formats[0])


def _write_parquet(path: Path, columns: ColumnTypes, rows: Iterator[Row]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from judge_core.datasets.readers.arrow import JSON_COLUMN_METADATA

    arrow_types = {(): pa.string(), (str,): pa.string(), (bool,): pa.bool_(), (int,): pa.int64()}
    arrow_types |= {(float,): pa.float64(), (float, int): pa.float64()}
    fields = []
    encoders: dict[str, Callable[[Any], str | None]] = {}
    for name, types in columns.items():
        arrow_type = arrow_types.get(tuple(sorted(types - {type(None)}, key=str)))
        is_json = not arrow_type and bool(types & {list, dict})
        if not arrow_type:
            # Mixed scalars, such as the labels 4 and "fail", become plain strings for any reader.
            encoders[name] = to_json if is_json else parse_text
        metadata = JSON_COLUMN_METADATA if is_json else None
        fields.append(pa.field(name, arrow_type or pa.string(), metadata=metadata))
    schema = pa.schema(fields)
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows, PARQUET_ROW_GROUP_SIZE, strict=False):
            encoded_rows = [
                row | {name: encode(row[name]) for name, encode in encoders.items() if name in row}
                for row in batch
            ]
            writer.write_table(pa.Table.from_pylist(encoded_rows, schema))
