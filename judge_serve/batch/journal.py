"""A JSON Lines file of verdicts in input order, which can be resumed after any interruption."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from judge_core.errors import InputError
from judge_core.filesystem import atomic_write_path
from judge_core.schema.verdict import Verdict
from judge_serve.batch.output_rows import build_output_row, encode_json_line
from judge_serve.batch.spool import SpoolEntry
from judge_serve.judges.engine import is_permanent_error

MAX_PENDING_REPLACEMENTS = 5000
REWRITE_INTERVAL_SECONDS = 30


class Journal:
    """An append-only file, except that an atomic rewrite replaces the lines of retried failures.

    Attributes:
        line_count: The number of complete lines in the file.
        errors: The error message of each failed verdict, by line index.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.line_count = 0
        self.errors: dict[int, str] = {}
        self._byte_count = 0
        self._pending_lines: dict[int, bytes] = {}
        self._replacement_lines: dict[int, bytes] = {}
        self._last_rewrite_time = time.monotonic()

    def load_existing_lines(self, entries: Iterable[SpoolEntry], retry_all: bool) -> set[int]:
        """Check the file against `entries`, and return the line indices of failures to retry.

        Permanent failures are retried only with `retry_all`.
        """
        retry_indices, expected_keys = set(), (entry.item.key for entry in entries)
        for verdict, line_size in self._read_lines():
            if verdict is None or verdict.key != next(expected_keys, None):
                raise InputError(
                    f"{self.path}, line {self.line_count + 1} is not the verdict that the run "
                    "wrote there. Choose another --out, or replace the file with --overwrite."
                )
            if verdict.error is not None:
                self.errors[self.line_count] = verdict.error
                if retry_all or not is_permanent_error(verdict):
                    retry_indices.add(self.line_count)
            self.line_count += 1
            self._byte_count += line_size
        return retry_indices

    def iter_verdicts(self) -> Iterator[Verdict]:
        """Stream the verdicts in the file."""
        return (verdict for verdict, _ in self._read_lines() if verdict)

    def add_verdicts(self, entries: Sequence[SpoolEntry], verdicts: Sequence[Verdict]) -> None:
        """Add `verdicts` in any order. Each is written as soon as all lines before it are."""
        for (index, _, row), verdict in zip(entries, verdicts, strict=True):
            lines = self._replacement_lines if index < self.line_count else self._pending_lines
            lines[index] = encode_json_line(build_output_row(verdict, row))
            self.errors.pop(index, None)
            if verdict.error is not None:
                self.errors[index] = verdict.error
        next_lines: list[bytes] = []
        while self.line_count + len(next_lines) in self._pending_lines:
            next_lines.append(self._pending_lines.pop(self.line_count + len(next_lines)))
        if next_lines:
            self._append_lines(next_lines)
        is_overdue = time.monotonic() - self._last_rewrite_time > REWRITE_INTERVAL_SECONDS
        if is_overdue or len(self._replacement_lines) >= MAX_PENDING_REPLACEMENTS:
            self.rewrite_failed_rows()

    def rewrite_failed_rows(self) -> None:
        """Replace the lines of failed verdicts that have been retried since the last rewrite."""
        if self._replacement_lines:
            with (
                atomic_write_path(self.path) as temporary_path,
                self.path.open("rb") as source,
                temporary_path.open("wb") as target,
            ):
                for index, line in zip(range(self.line_count), source, strict=False):
                    target.write(self._replacement_lines.get(index, line))
                target.flush()
                os.fsync(target.fileno())
                byte_count = target.tell()
            self._byte_count = byte_count
            self._replacement_lines.clear()
        self._last_rewrite_time = time.monotonic()

    def _append_lines(self, lines: list[bytes]) -> None:
        with self.path.open("ab") as file:
            if file.tell() < self._byte_count:
                raise InputError(
                    f"{self.path} was truncated or removed. Run the same command again."
                )
            # This drops the partial line that a kill or a full disk may have left.
            file.truncate(self._byte_count)
            byte_count = file.write(b"".join(lines))
            file.flush()
            os.fsync(file.fileno())
        self._byte_count += byte_count
        self.line_count += len(lines)

    def _read_lines(self) -> Iterator[tuple[Verdict | None, int]]:
        with self.path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    yield _parse_line(line), len(line)


def _parse_line(line: bytes) -> Verdict | None:
    try:
        return Verdict.model_validate_json(line)
    except ValueError:
        return None
