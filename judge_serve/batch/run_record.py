"""`FILE.jsonl.run.json`: the judge, input and settings that produced a file of verdicts."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from judge_core.filesystem import write_text_atomic
from judge_core.manifest import TrainingDataHashes
from judge_core.overwrite import RUN_RECORD_SUFFIX
from judge_serve.engines.cache import get_verdict_identity
from judge_serve.engines.local.identity import list_v1_identities

FORMAT_VERSION = 1


def get_record_path(verdicts_path: Path) -> Path:
    """Return the path of the run record of `verdicts_path`."""
    return verdicts_path.with_name(verdicts_path.name + RUN_RECORD_SUFFIX)


class RunRecord(BaseModel):
    """The metadata of a file of verdicts.

    Attributes:
        format_version: The version of this schema.
        judge: The judge's identity.
        model_versions: The model version that each API judge's replies named, in member order.
        settings: The feedback mode and the hash of the rubrics.
        input: The item count and the hash of the input.
        columns: The column mapping, which locates the judged texts in each line.
        seen: Hashes of a fitted judge's training data, so that reports can exclude those rows.
        seconds: The judging time, summed over resumed runs. None if any output was cached.
        finished: Whether every item has a verdict.
        tables: Hashes of the tables exported from the verdicts. Any other content is a user's edit.
    """

    format_version: int = FORMAT_VERSION
    judge: dict[str, Any]
    model_versions: list[str | None] = []
    settings: dict[str, Any] = {}
    input: dict[str, Any]
    columns: dict[str, str] = {}
    seen: TrainingDataHashes | None = None
    seconds: float | None = 0
    finished: bool = False
    tables: list[str] = []

    @classmethod
    def load(cls, verdicts_path: Path) -> RunRecord | None:
        """Read the record of `verdicts_path`. None if it is missing, invalid or another version."""
        try:
            record = cls.model_validate(json.loads(get_record_path(verdicts_path).read_bytes()))
        except OSError, ValueError:
            return None
        return record if record.format_version == FORMAT_VERSION else None

    def save(self, verdicts_path: Path) -> None:
        """Write this as the record of `verdicts_path`."""
        content = json.dumps(self.model_dump(), indent=1)
        write_text_atomic(get_record_path(verdicts_path), content + "\n")

    def upgrade_identity(self, identity: dict[str, Any]) -> None:
        """Adopt `identity` if this record holds the same judge in the older, shorter form."""
        is_older_form = "model_versions" not in self.model_fields_set
        if is_older_form and self.judge in list_v1_identities(identity):
            self.judge = identity

    def describe_mismatch(self, other: RunRecord) -> str | None:
        """Return why the verdicts of `other` cannot be appended to these, or None if they can."""
        for description, first, second in (
            ("by another judge", self.judge, other.judge),
            ("with other settings", self.settings, other.settings),
            ("from other input", self.input, other.input),
        ):
            if keys := diff_identities(first, second):
                return f"{description} (it differs in {keys})"
        return None


def diff_identities(first: dict[str, Any], second: dict[str, Any]) -> str:
    """Return the comma-separated keys in which `first` and `second` differ and affect verdicts."""
    first, second = get_verdict_identity(first), get_verdict_identity(second)
    return ", ".join(key for key in first | second if first.get(key) != second.get(key))
