"""Staleness checks: whether a recorded verdict was made for a given item and rubric."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from judge_core.datasets import read_items
from judge_core.datasets.column_names import get_field
from judge_core.errors import InputError
from judge_core.manifest import (
    OPTIONAL_TEXT_FIELDS,
    TEXT_FIELDS,
    TrainingDataHashes,
    select_text_columns,
)
from judge_core.overwrite import RUN_RECORD_SUFFIX
from judge_core.schema.item import Item, normalize_text
from judge_core.schema.verdict import Verdict

SOURCE_COLUMN_PREFIX = "source_"
VERDICT_COLUMNS = frozenset({*Verdict.model_fields, "confidence", "needs_review"})


class Provenance(BaseModel):
    """The fields of a run record that readers of its verdicts need. `RunRecord` documents them."""

    judge: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    input: dict[str, Any] = {}
    seconds: float | None = None
    seen: TrainingDataHashes | None = None
    columns: dict[str, str] = {}

    @classmethod
    def load(cls, verdicts_path: Path) -> Provenance:
        """Read the run record of `verdicts_path`. The result is empty if there is none."""
        path = verdicts_path.with_name(verdicts_path.name + RUN_RECORD_SUFFIX)
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except (OSError, ValidationError) as error:
            raise InputError(f"{path} is not a valid run record. Restore or delete it.") from error

    def matches_rubric(self, row: Mapping[str, Any], item: Item) -> bool:
        """Return False if the verdict `row` was made under another version of `item`'s rubric."""
        if rubric_hash := row.get("rubric_hash"):
            return rubric_hash == item.rubric.fingerprint
        # A judge calibrates only the rubrics whose fingerprints are in its identity.
        calibration = self.judge.get("calibration")
        if row.get("calibrated") is True and isinstance(calibration, dict):
            return item.rubric.fingerprint in calibration
        return True

    def matches_item(self, row: Mapping[str, Any], item: Item) -> bool:
        """Return False if the verdict `row` was made for other texts than those of `item`.

        A row without `item_hash` is checked by the texts that it holds, ignoring case, whitespace
        and quote style.
        """
        if item_hash := row.get("item_hash"):
            return item_hash == item.fingerprint
        if row.keys() <= VERDICT_COLUMNS:
            return True
        recorded_items = self._iter_recorded_items(row, item)
        matches = (_normalize_item(other) == _normalize_item(item) for other in recorded_items)
        return next(matches, True) or any(matches)

    def _iter_recorded_items(self, row: Mapping[str, Any], item: Item) -> Iterator[Item]:
        """Yield each possible parse of the texts in `row`. None if it holds no readable texts."""
        item_row = item.to_row()
        # Response aliases are excluded: in another program's file, `output` may be the judge's.
        aliased_texts = {
            field: value
            for name, value in row.items()
            if (field := get_field(name)) in OPTIONAL_TEXT_FIELDS
            and name != field
            and value not in (None, item.extra.get(name))
        }
        if not aliased_texts and all(row.get(name) == item_row.get(name) for name in TEXT_FIELDS):
            yield item
        if self.judge:
            # `judge run` wrote the input row after the verdict, merging `id` and `rubric`.
            source_row = {
                name.removeprefix(SOURCE_COLUMN_PREFIX)
                if name.removeprefix(SOURCE_COLUMN_PREFIX) in VERDICT_COLUMNS
                else name: value
                for name, value in row.items()
                if name not in VERDICT_COLUMNS and name != f"{SOURCE_COLUMN_PREFIX}rubric"
            }
            candidates = [source_row, source_row | {"id": item.id, "rubric": item.rubric.name}]
        else:
            texts = {name: row[name] for name in TEXT_FIELDS if row.get(name) is not None}
            source_row = {name: item_row[name] for name in TEXT_FIELDS if name in item_row}
            texts = aliased_texts | texts
            candidates = [source_row | texts, item_row | texts] if texts else []
        for candidate in candidates:
            with suppress(InputError):
                rubrics, columns = (
                    {item.rubric.name: item.rubric},
                    select_text_columns(self.columns),
                )
                yield from read_items([candidate], rubrics, columns=columns)


def _normalize_item(item: Item) -> list[list[str]]:
    sections = ([item.input_text], item.context, item.reference, item.responses)
    return [list(map(normalize_text, texts)) for texts in sections]
