"""Collection of row errors, so that a user can fix all of them after one run."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from judge_core.datasets.values import to_json
from judge_core.errors import InputError
from judge_core.filesystem import atomic_write_path
from judge_core.formatting import format_count

logger = logging.getLogger(__name__)

MAX_DISTINCT_ERRORS = 1_000
MAX_INVALID_ROWS = 10_000
MAX_ROWS_PER_MESSAGE = 5


class MissingColumnError(InputError):
    """A row lacks a field because its sheet has no column for it."""


class TableError(InputError):
    """An error that invalidates the whole table, so that `skip_invalid` does not apply."""


class ErrorCollector:
    """The errors of one source, with the rows that share a message grouped.

    Attributes:
        source_errors: Messages that belong to no single row.
        valid_tables: Names of the tables that have a valid row.
    """

    def __init__(self) -> None:
        self.source_errors: list[str] = []
        self.valid_tables: set[str] = set()
        self._row_numbers: dict[tuple[str, str], list[int]] = {}
        self._header_errors: set[str] = set()
        self._row_count = 0

    def __bool__(self) -> bool:
        return bool(self._row_numbers or self.source_errors)

    @property
    def is_full(self) -> bool:
        """Whether there are so many errors that reading should stop."""
        return len(self._row_numbers) >= MAX_DISTINCT_ERRORS or self._row_count >= MAX_INVALID_ROWS

    def add(self, table_name: str, row_number: int, error: InputError) -> None:
        """Record `error` for a row, unless the collector is full."""
        if not self.is_full:
            self._row_numbers.setdefault((table_name, str(error)), []).append(row_number)
            self._row_count += 1
            if isinstance(error, MissingColumnError):
                self._header_errors.add(str(error))

    def format_messages(self) -> list[str]:
        """Return one message per distinct error, with its location."""
        messages = list(self.source_errors)
        for (table_name, message), row_numbers in self._row_numbers.items():
            is_table_wide = message in self._header_errors and table_name not in self.valid_tables
            location = format_location(table_name, [] if is_table_wide else row_numbers)
            messages.append(f"{location}: {message}")
        if self.is_full:
            messages.append("Too many errors to list; later rows may be invalid too.")
        return messages


class InvalidRowWriter:
    """The JSON Lines file of the rows that `skip_invalid` skips.

    The file name holds a hash of the content, so an existing file is never replaced.
    """

    def __init__(self) -> None:
        self.errors = ErrorCollector()
        self.row_count = 0
        self._spool: IO[bytes] | None = None
        self._hash = hashlib.sha256()

    def add(self, table_name: str, row_number: int, error: InputError, row: Any) -> None:
        """Append `row`, which is None if it could not be parsed, with its location and `error`."""
        self.errors.add(table_name, row_number, error)
        self.row_count += 1
        record = {"file": table_name, "row": row_number, "reason": str(error), "data": row}
        line = f"{to_json(record)}\n".encode()
        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
        self._spool.write(line)
        self._hash.update(line)

    def save(self) -> None:
        """Write the rows to the working directory, and log the path and the first reasons."""
        if self._spool is None:
            return
        path = Path(f"invalid-rows-{self._hash.hexdigest()[:8]}.jsonl")
        if not path.exists():
            self._spool.seek(0)
            with atomic_write_path(path) as temporary_path, temporary_path.open("wb") as file:
                shutil.copyfileobj(self._spool, file)
        reasons = "".join(f"\n  - {message}" for message in self.errors.format_messages()[:3])
        logger.warning(
            f"Skipped {format_count(self.row_count, 'invalid row')}; {path} has the "
            f"details.{reasons}"
        )

    def close(self) -> None:
        """Delete the temporary file."""
        if self._spool is not None:
            self._spool.close()


def format_location(table_name: str, row_numbers: Sequence[int]) -> str:
    """Return a location such as "a.csv, row 2, row 5". `table_name` may be empty."""
    parts = [table_name, *(f"row {number}" for number in row_numbers[:MAX_ROWS_PER_MESSAGE])]
    omitted_count = len(row_numbers) - MAX_ROWS_PER_MESSAGE
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(filter(None, parts)) + suffix
