"""The output files of a run: locking, overwrite protection and resumption."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice, repeat
from pathlib import Path

from filelock import FileLock, Timeout

from judge_core.datasets import write_table
from judge_core.errors import InputError
from judge_core.filesystem import atomic_write_path, hash_file
from judge_core.overwrite import validate_output_paths
from judge_core.schema.verdict import Verdict
from judge_serve.batch.journal import Journal
from judge_serve.batch.output_rows import build_output_row
from judge_serve.batch.run_record import RunRecord, get_record_path
from judge_serve.batch.spool import Spool, SpoolEntry
from judge_serve.engines.cache import strip_prices
from judge_serve.judges.api import ApiJudge

TABLE_SUFFIXES = (".csv", ".xlsx", ".parquet")
_REMEDY = "Choose another --out, or replace it with --overwrite."


class RunOutput:
    """The journal, run record and optional table of a run.

    Verdicts always go to a JSON Lines journal. `FILE.csv` is exported from `FILE.csv.jsonl` last.

    Args:
        path: The requested output file.
        inputs: The input arguments of the run, which must not be overwritten.
    """

    record: RunRecord

    def __init__(self, path: Path, inputs: Iterable[object]) -> None:
        if path.suffix.lower() not in (".jsonl", *TABLE_SUFFIXES):
            raise InputError(
                f"Cannot write {path}. The file extension must be .jsonl, .csv, .xlsx or .parquet."
            )
        # With `missing/../out.jsonl`, the file exists only under its resolved path.
        self.path = path = path.parent.resolve() / path.name if ".." in path.parts else path
        self.is_table = path.suffix.lower() in TABLE_SUFFIXES
        self.journal = Journal(path.with_name(f"{path.name}.jsonl") if self.is_table else path)
        self._is_started = False
        self._data_paths = list(dict.fromkeys([path, self.journal.path]))
        self._all_paths = [*self._data_paths, get_record_path(self.journal.path)]
        # An existing output may be resumed, which `validate_existing_outputs` decides.
        validate_output_paths(self._all_paths, inputs, overwrite=True)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the output against other runs. The lock is released if the process is killed."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        journal_path = self.journal.path.resolve()
        lock = FileLock(journal_path.with_name(f".{journal_path.name}.lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            self._remove_temporary_files()
            yield
        finally:
            with suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()

    def validate_existing_outputs(self) -> None:
        """Raise an `InputError` for an output file that no run wrote, or that was edited since."""
        previous_record = RunRecord.load(self.journal.path)
        for path in self._list_nonempty_paths():
            if previous_record is None:
                raise InputError(f"{path} exists, and no run has recorded writing it. {_REMEDY}")
            if path != self.journal.path and hash_file(path) not in previous_record.tables:
                raise InputError(f"{path} has been changed since it was written. {_REMEDY}")

    def start_or_resume(
        self, record: RunRecord, spool: Spool, overwrite: bool, api_judges: Sequence[ApiJudge]
    ) -> set[int]:
        """Resume a matching run if there is one, and return the line indices of rows to retry.

        Args:
            record: The record of this run.
            spool: Its input.
            overwrite: Whether to restart if the earlier run is finished or does not match.
            api_judges: The judges whose model versions are checked and recorded.
        """
        self.record, self._judge_identity, self._api_judges = record, record.judge, api_judges
        previous_record = RunRecord.load(self.journal.path)
        if previous_record is None or not self._list_nonempty_paths():
            return set()
        if not overwrite:
            return self._resume_run(previous_record, spool)
        # Repeating an interrupted command resumes it, even with --overwrite.
        if not previous_record.finished:
            with suppress(InputError):
                self.validate_existing_outputs()
                return self._resume_run(previous_record, spool)
        self.journal = Journal(self.journal.path)
        return set()

    def _resume_run(self, previous_record: RunRecord, spool: Spool) -> set[int]:
        record, retry_indices = self.record, set()
        previous_record.upgrade_identity(record.judge)
        if mismatch := previous_record.describe_mismatch(record):
            raise InputError(f"{self.path} was started {mismatch}. {_REMEDY}")
        model_versions = previous_record.model_versions or self._read_model_version()
        for judge, version in zip(self._api_judges, model_versions, strict=False):
            if not judge.is_current_version(version):
                raise InputError(
                    f"{self.path} was started by another judge (model version {version}, which is "
                    f"now {judge.model_version}). {_REMEDY}"
                )
        if self.journal.path.exists():
            # A new output token limit can fix any failure. It is recorded once the run finishes.
            is_new_limit = strip_prices(previous_record.judge) != strip_prices(record.judge)
            if is_new_limit:
                record = record.model_copy(update={"judge": previous_record.judge})
            retry_indices = self.journal.load_existing_lines(spool, retry_all=is_new_limit)
            self.record, self._is_started = record, True
        record.seconds, record.tables = previous_record.seconds, previous_record.tables
        record.model_versions = model_versions
        return retry_indices

    def _read_model_version(self) -> list[str | None]:
        """Older records omit the model version, but a single API judge's verdicts name it."""
        if len(self._api_judges) != 1 or not self.journal.path.exists():
            return []
        # With the Decisions API, verdicts name one model in two ways.
        if self._api_judges[0].api.endpoint.decisions:
            return []
        versions = (
            (verdict.details or {}).get("model") for verdict in self.journal.iter_verdicts()
        )
        return list(islice(filter(None, versions), 1))

    def add_verdicts(
        self, entries: Sequence[SpoolEntry], verdicts: Sequence[Verdict], seconds: float | None
    ) -> None:
        """Write the `verdicts` of `entries`, which took `seconds` (None if unknown) to judge."""
        if not self._is_started:
            # The previous result is kept until now, in case the judge fails to start.
            for path in self._list_nonempty_paths():
                with atomic_write_path(path) as temporary_path:
                    temporary_path.write_bytes(b"")
            if self.path.exists():
                # The journal of a table holds the same text, so it gets the same permissions.
                self.journal.path.touch()
                shutil.copymode(self.path, self.journal.path)
        self.record.model_versions = [
            judge.model_version or version
            for judge, version in zip(
                self._api_judges, chain(self.record.model_versions, repeat(None)), strict=False
            )
        ]
        total = self.record.seconds
        self.record.seconds = None if total is None or seconds is None else total + seconds
        self.record.save(self.journal.path)
        self._is_started = True
        self.journal.add_verdicts(entries, verdicts)

    def finish_run(self, spool: Spool) -> None:
        """Export the table, if one was requested, and mark the run as finished."""
        if self.is_table:
            self.validate_existing_outputs()
            pairs = zip(self.journal.iter_verdicts(), spool, strict=True)
            rows = (build_output_row(verdict, entry.row) for verdict, entry in pairs)
            with atomic_write_path(self.path) as temporary_path:
                try:
                    write_table(temporary_path, rows)
                except InputError as error:
                    cause = str(error).replace(str(temporary_path), str(self.path))
                    raise InputError(f"{cause} Every verdict is in {self.journal.path}.") from error
                # Both hashes are recorded, since a kill may come before the table is replaced.
                previous_hashes = [hash_file(self.path)] if self.path.exists() else []
                self.record.tables = [*previous_hashes, hash_file(temporary_path)]
                self.record.save(self.journal.path)
        self.record.judge, self.record.finished = self._judge_identity, True
        self.record.save(self.journal.path)

    def _remove_temporary_files(self) -> None:
        """Delete the files that `atomic_write_path` left behind in a killed run."""
        for path in self._all_paths:
            pattern = rf"\.+{re.escape(path.stem)}(\.[0-9a-f]{{8}})+{re.escape(path.suffix)}"
            for candidate in path.resolve().parent.glob(f".*{path.suffix}"):
                if re.fullmatch(pattern, candidate.name):
                    candidate.unlink()

    def _list_nonempty_paths(self) -> list[Path]:
        return [path for path in self._data_paths if path.exists() and path.stat().st_size]
