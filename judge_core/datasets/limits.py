"""Input size limits."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from judge_core.errors import InputError

MAX_ROW_CHARACTERS = 4_000_000
MAX_COLUMNS = 2_000
MAX_NESTING_DEPTH = 100
MAX_SHEET_CELLS = 50_000_000
MAX_UNSTREAMED_BYTES = 1_000_000_000
"""Limit for JSON documents and decompressed workbooks, which are parsed in a single call."""
MAX_LOADED_BYTES = 4_000_000_000
"""Limit for a file whose rows are all kept in memory. Streamed files have no limit."""

ROW_TOO_LONG = f"the row is over {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."


def validate_size(path: Path, size: int, limit: int, remedy: str) -> None:
    """Raise InputError, ending in `remedy`, if `size` in bytes exceeds `limit`."""
    if size > limit:
        raise InputError(f"{path} has {size:,} bytes, over the limit of {limit:,}. {remedy}")


def iter_bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the lines of `file`, raising InputError at a line over `MAX_ROW_CHARACTERS`."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {ROW_TOO_LONG}")
        yield line
