"""Reader for XLSX workbooks."""

import html
import logging
import re
import zipfile
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError, SheetVisibleEnum
from xlsxwriter.utility import xl_cell_to_rowcol

from judge_core.datasets import limits
from judge_core.datasets.column_names import TEXT_FIELDS, format_names
from judge_core.datasets.readers.grid import (
    MAX_HEADER_ROW,
    HeaderDetector,
    NumberedRows,
    iter_grid_rows,
)
from judge_core.datasets.values import Row, is_blank
from judge_core.errors import InputError

logger = logging.getLogger(__name__)

Grid = list[list[Any]]
_TEXT_FORMAT_REMEDY = "Format the column as Text and enter it again."
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3}\d{1,9})"')
_UNEVALUATED_FORMULA = re.compile(
    rb'<c r="([A-Z]{1,3}\d{1,9})"[^>]*><f>([^<]*)</f>(?:<v ?/>|<v>0?</v>)?</c>'
)
# zipfile raises RuntimeError for encrypted members and unknown compression methods.
_WORKBOOK_ERRORS = (CalamineError, zipfile.BadZipFile, KeyError, RuntimeError, UnicodeError)


def iter_workbook_rows(
    path: Path, detector: HeaderDetector, sheet_name: str | None
) -> NumberedRows:
    """Yield the rows of `sheet_name`, or if None of the only sheet that holds a table."""
    try:
        with zipfile.ZipFile(path) as archive:
            _validate_workbook_size(path, archive)
            with CalamineWorkbook.from_path(path) as workbook:
                sheet_name, grid = _select_sheet(path, workbook, detector, sheet_name)
                _restore_formula_text(grid, archive, workbook.sheet_names.index(sheet_name))
    except _WORKBOOK_ERRORS as error:
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save it as XLSX with no password."
        ) from error
    has_warned = False
    for number, row in iter_grid_rows(iter(grid), detector, path):
        if isinstance(row, str):
            yield number, row
            continue
        coerced_cells = {
            column: cell
            for column, cell in row.items()
            if not isinstance(cell, str | None) and detector.get_field(column) in TEXT_FIELDS
        }
        if not has_warned and any(isinstance(cell, float) for cell in coerced_cells.values()):
            has_warned = True
            logger.warning(
                f"{path}, row {number}: a text is stored as a number, and is read without its "
                f"format (50% as 0.5). If that matters: {_TEXT_FORMAT_REMEDY}"
            )
        error_message = _describe_lost_text(coerced_cells)
        yield number, error_message or {name: _convert_cell(cell) for name, cell in row.items()}


def _validate_workbook_size(path: Path, archive: zipfile.ZipFile) -> None:
    decompressed_size = sum(member.file_size for member in archive.infolist())
    limits.validate_size(path, decompressed_size, limits.MAX_UNSTREAMED_BYTES, "Save it as CSV.")
    for member in archive.namelist():
        with archive.open(member) as file:
            match = _LAST_CELL.search(file.read(4096))
        row_index, column_index = xl_cell_to_rowcol(match[1].decode()) if match else (0, 0)
        if row_index * column_index > limits.MAX_SHEET_CELLS:
            raise InputError(
                f"{path} has a sheet of over {limits.MAX_SHEET_CELLS:,} cells. "
                "Delete its unused rows and columns, or save it as CSV."
            )


def _select_sheet(
    path: Path, workbook: CalamineWorkbook, detector: HeaderDetector, sheet_name: str | None
) -> tuple[str, Grid]:
    if sheet_name and sheet_name not in workbook.sheet_names:
        raise InputError(
            f"{path} has no sheet {sheet_name!r}. Use one of {format_names(workbook.sheet_names)}."
        )
    visible = [s.name for s in workbook.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    grids = {name: _read_grid(workbook, name) for name in ([sheet_name] if sheet_name else visible)}
    non_empty = [name for name, grid in grids.items() if grid]
    with_header = [
        name
        for name in non_empty
        if any(map(detector.count_column_names, grids[name][:MAX_HEADER_ROW]))
    ]
    candidates = with_header or non_empty or list(grids)[:1]
    if len(candidates) != 1:
        raise InputError(
            f"{path} has several sheets that could be the table: {format_names(candidates)}. "
            f"Name one, as in '{path}#SHEET'."
        )
    return candidates[0], grids[candidates[0]]


def _read_grid(workbook: CalamineWorkbook, sheet_name: str) -> Grid:
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=True)
    grid: Grid = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    # A vertically merged cell, such as a question beside its answers, belongs to each row.
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            if left < len(row) and not all(map(is_blank, row)):
                row[left] = grid[top][left]
    return grid


def _restore_formula_text(grid: Grid, archive: zipfile.ZipFile, sheet_index: int) -> None:
    """Scripts store text that starts with = as an unevaluated formula, which would read as 0."""
    member = f"xl/worksheets/sheet{sheet_index + 1}.xml"
    if b"fullCalcOnLoad" not in archive.read("xl/workbook.xml") or member not in archive.namelist():
        return
    content = archive.read(member)
    for reference, formula in _UNEVALUATED_FORMULA.findall(content) if b"<f>" in content else ():
        row_index, column_index = xl_cell_to_rowcol(reference.decode())
        if row_index < len(grid) and column_index < len(grid[row_index]):
            grid[row_index][column_index] = f"={html.unescape(formula.decode())}"


def _describe_lost_text(text_cells: Row) -> str | None:
    for column, cell in text_cells.items():
        if isinstance(cell, CellError):
            return f"{column!r} holds the error {cell.value} instead of text. {_TEXT_FORMAT_REMEDY}"
        if isinstance(cell, date | time | timedelta):
            return f"the spreadsheet turned {column!r} into a date or time. {_TEXT_FORMAT_REMEDY}"
    return None


def _convert_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return int(cell) if cell.is_integer() and abs(cell) < 1e16 else cell
    if isinstance(cell, CellError):
        return cell.value
    return str(cell) if isinstance(cell, date | time | timedelta) else cell
