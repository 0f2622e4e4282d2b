"""Reader for delimited text files."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, tee
from pathlib import Path

from judge_core.datasets.decoding import ENCODING_REMEDY, open_text
from judge_core.datasets.limits import MAX_ROW_CHARACTERS, iter_bounded_lines
from judge_core.datasets.readers.grid import (
    MAX_HEADER_ROW,
    HeaderDetector,
    NumberedRows,
    iter_grid_rows,
)
from judge_core.errors import InputError

_DELIMITERS = ",;\t|"
_SAMPLE_LINE_COUNT = 2 * MAX_HEADER_ROW
_SAMPLE_LINE_LENGTH = 100_000


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    header: list[str]
    header_text: str

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter, as in `a, b, c`."""
        return len(self.header) > 1 and all(name.startswith(" ") for name in self.header[1:])


def iter_csv_rows(path: Path, detector: HeaderDetector, encoding: str | None) -> NumberedRows:
    """Yield the rows of the file at `path`, whose delimiter is detected from its header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(path, encoding, newline="") as file:
        lines = islice(iter_bounded_lines(file, path), _SAMPLE_LINE_COUNT)
        sample = [line[:_SAMPLE_LINE_LENGTH] for line in lines]
    if sample and "\0" in sample[0]:
        raise InputError(f"{path} holds NUL characters, as UTF-16 does. {ENCODING_REMEDY}")
    dialect = max(
        (_read_header(sample, delimiter, detector) for delimiter in _DELIMITERS),
        key=lambda dialect: (detector.count_column_names(dialect.header), len(dialect.header)),
    )
    return iter_grid_rows(_iter_records(path, dialect, encoding), detector, path)


def _read_header(lines: list[str], delimiter: str, detector: HeaderDetector) -> _Dialect:
    reader = csv.reader(lines, delimiter=delimiter)
    records, line_offsets = [], [0]
    with suppress(csv.Error):  # The strict pass reports it, if the delimiter is the right one.
        for record in islice(reader, MAX_HEADER_ROW):
            records.append(record)
            line_offsets.append(reader.line_num)
    if not records:
        return _Dialect(delimiter, [], "")
    index = detector.find_header_index(records)
    header_text = "".join(lines[line_offsets[index] : line_offsets[index + 1]])
    return _Dialect(delimiter, records[index], header_text)


def _iter_records(path: Path, dialect: _Dialect, encoding: str | None) -> Iterator[list[str]]:
    record_count = line_count = 0
    # Where records end in CRLF, so do the lines inside cells, and both are translated to LF.
    with open_text(path, encoding, newline=None if "\r" in dialect.header_text else "") as file:
        lines, raw_lines = tee(iter_bounded_lines(file, path))
        reader = csv.reader(
            lines, delimiter=dialect.delimiter, skipinitialspace=dialect.is_padded, strict=True
        )
        try:
            for record in reader:
                record_count += 1
                record_lines = list(islice(raw_lines, reader.line_num - line_count))
                if len(record_lines) > 1 and _has_stray_quotes(record_lines, dialect):
                    raise InputError(
                        f'{path}, row {record_count}: a cell starts with a quote (") that joins '
                        f"lines {line_count + 1} to {reader.line_num}, which look like separate "
                        "rows. Quote each cell that holds a quote, and double that quote. If the "
                        "lines are one cell, put the header's names in quotes too."
                    )
                line_count = reader.line_num
                yield record
        except csv.Error as error:
            raise InputError(
                f"{path}, row {record_count + 1}: {error}. Close its quotes and double each quote "
                "inside a cell, or save the table as XLSX."
            ) from error


def _has_stray_quotes(lines: Sequence[str], dialect: _Dialect) -> bool:
    """Return whether each of the `lines` of one record is a complete row by itself."""
    expected_count = len(dialect.header) - 1
    # A quoted header or a doubled quote shows that a CSV library wrote the file.
    if not expected_count or '"' in dialect.header_text:
        return False
    if any(re.search(r'(?<![,;\t|"])""', line[1:]) for line in lines):
        return False
    pattern = re.escape(dialect.delimiter)
    if dialect.delimiter in ",;" and not dialect.is_padded:
        # Punctuation and thousands separators are not delimiters.
        pattern = rf"(?!(?<=\d),\d{{3}}(?![\d,\"])){pattern}(?! )" + r"(?!\s*$)" * (
            expected_count == 1
        )
    lines = [line for line in lines if line.strip()]
    # Indented code may have as many tabs as a row.
    if any(line.lstrip('"').startswith("\t") for line in lines):
        return False
    counts = [(len(re.findall(pattern, line)), line.count(dialect.delimiter)) for line in lines]
    # The pattern can also exclude a real delimiter, so one of the outer lines may match without it.
    outer_counts = (counts[0], counts[-1])
    return (
        all(expected_count in pair for pair in outer_counts)
        and any(filtered_count == expected_count for filtered_count, _ in outer_counts)
        and all(total_count >= expected_count for _, total_count in counts)
    )
