"""A judge that looks up verdicts recorded earlier, by this program or another."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from judge_core.datasets.column_names import RESPONSE_FIELDS, get_field, normalize_column_name
from judge_core.datasets.decoding import ENCODING_REMEDY, decode_container
from judge_core.datasets.sources import open_tables
from judge_core.datasets.values import is_blank, parse_name
from judge_core.errors import InputError
from judge_core.filesystem import hash_file, hash_json
from judge_core.manifest import select_text_columns
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.judges.lookup import LookupJudge
from judge_serve.judges.provenance import VERDICT_COLUMNS, Provenance
from judge_serve.judges.verdict_parser import parse_verdict
from judge_serve.options import FeedbackMode

type _RowKey = tuple[str, str | None]
type _NumberedRows = dict[_RowKey, tuple[int, dict[str, Any]]]

_RESULT_FIELDS = {"label", "probs", "score", "orders", "error"}
_JUDGE_EVIDENCE_FIELDS = ("item_hash", "probs", "usage")
_FORMAT_HINT = 'Each line of recorded verdicts reads like {"id": "row-1", "label": "pass"}.'
_STALE_REMEDY = (
    "Judge these rows again, or use the rows and rubrics that the verdicts were made for."
)


class RecordedJudge(LookupJudge):
    """Looks up verdicts by id and rubric, and raises an `InputError` if one is stale.

    Args:
        path: A table of verdicts, usually JSON Lines.
        rubrics: The rubrics that items may name.
        label_map: The label that each raw value denotes, such as `1` for `fail`.
    """

    def __init__(
        self, path: str | Path, rubrics: Rubrics, label_map: Mapping[str, str] | None = None
    ) -> None:
        self.path = Path(path)
        self.rubrics = rubrics
        self.source_paths = (self.path.absolute(),)
        self._label_map = dict(label_map or {})
        try:
            self._rows, self._conflicting_lines = _read_rows(self.path)
        except InputError as error:
            # `--encoding` describes the rows to judge, and not this file.
            raise InputError(str(error).replace(ENCODING_REMEDY, "Save it as UTF-8.")) from error
        self.rubric_names = {name for _, name in self._rows}
        self._file_hash = hash_file(self.path)
        self._rubric_name_by_id: dict[str, str] = {}
        self.provenance = Provenance.load(self.path)

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def identity(self) -> dict[str, Any]:
        source_judge = self.provenance.judge
        inherited = {key: source_judge[key] for key in ("model", "prices") if key in source_judge}
        identity = {"kind": "recorded", "file": self.path.name, "sha256": self._file_hash}
        optional = {"made_by": source_judge, "label_map": self._label_map}
        return identity | inherited | {key: value for key, value in optional.items() if value}

    @property
    def default_columns(self) -> dict[str, str]:
        return select_text_columns(self.provenance.columns)

    def judge_all(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        if items and not any(map(self._find_key, items)):
            row_id, rubric = next(iter(self._rows))
            first_key = f"{row_id!r}" + (f" under rubric {rubric!r}" if rubric else "")
            raise InputError(
                f"{self.path} has no verdict for any of these {len(items):,} rows. Its first id is "
                f"{first_key}; theirs is {items[0].id!r} under {items[0].rubric.name!r}. "
                "Give the verdicts that were recorded for these rows."
            )
        return self.judge_batch(items, feedback, sample)

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        self._validate_freshness(
            [(self._rows[key][1], item) for item in items if (key := self._find_key(item))]
        )

        def look_up_verdict(item: Item) -> Verdict:
            if (key := self._find_key(item)) is None:
                return Verdict.from_error(item, "no verdict was recorded")
            line_number, row = self._rows[key]
            try:
                self._validate_unambiguous(key, item)
                return parse_verdict(row, item, feedback != "none", self._label_map)
            except InputError as error:
                raise InputError(f"{self.path}, line {line_number}: {error}") from None

        return self._collect_verdicts(items, sample, look_up_verdict)

    def is_omitted_training_row(self, item: Item) -> bool:
        """Return whether `item` has no verdict because the recorded judge was trained on it."""
        training_hashes = self.provenance.seen
        return bool(training_hashes and not self._find_key(item) and training_hashes.has_row(item))

    def is_copy_of(self, examples: Sequence[Example]) -> bool:
        """Return whether this file holds the labels of `examples` instead of a judge's verdicts.

        It does if it has no run record, and each of its lines for `examples` has the row's texts,
        the row's gold label, and no field that only a judge writes.
        """
        if self.provenance.judge:
            return False
        matches = [
            (self._rows[key][1], example)
            for example in examples
            if example.gold_label is not None and (key := self._find_key(example.item))
        ]
        return bool(matches) and all(self._is_label_row(row, example) for row, example in matches)

    def _is_label_row(self, row: Mapping[str, Any], example: Example) -> bool:
        item = example.item
        # Responses are compared by value: in another program's file, `output` may be the judge's.
        has_texts = any(
            get_field(name) == "input" or row[name] in item.responses
            for name in row.keys() - VERDICT_COLUMNS
        )
        if not has_texts or any(map(row.get, _JUDGE_EVIDENCE_FIELDS)):
            return False
        try:
            return bool(
                parse_verdict(row, item, False, self._label_map).label == example.gold_label
            )
        except InputError:
            return False  # `judge_batch` reports the error with its line number.

    def _find_key(self, item: Item) -> _RowKey | None:
        key = item.key if item.key in self._rows else (item.id, None)
        return key if key in self._rows else None

    def _validate_freshness(self, pairs: Sequence[tuple[dict[str, Any], Item]]) -> None:
        provenance = self.provenance
        changed_rubrics = {
            item.rubric.name for row, item in pairs if not provenance.matches_rubric(row, item)
        } or self._find_changed_rubrics([item for row, item in pairs if "rubric_hash" not in row])
        if changed_rubrics:
            raise InputError(
                f"{self.path} is stale: the rubric changed since its verdicts were made "
                f"({', '.join(map(repr, sorted(changed_rubrics)))}). {_STALE_REMEDY}"
            )
        if stale_ids := [item.id for row, item in pairs if not provenance.matches_item(row, item)]:
            raise InputError(
                f"{self.path} is stale: it was made for other responses, inputs, contexts or "
                f"references under {len(stale_ids):,} of these ids, such as {stale_ids[0]!r}. "
                f"{_STALE_REMEDY}"
            )

    def _find_changed_rubrics(self, items: Sequence[Item]) -> set[str]:
        """Check rows without `rubric_hash` by the run record's one hash of all its rubrics."""
        expected_hash = self.provenance.settings.get("rubrics")
        if not (items and expected_hash and self.provenance.input.get("count") == len(self)):
            return set()
        rubrics = {item.rubric for item in items}
        for name in self.rubric_names - {rubric.name for rubric in rubrics}:
            if name is None or name not in self.rubrics:
                return set()
            rubrics.add(self.rubrics[name])
        is_unchanged = hash_json(sorted(rubric.fingerprint for rubric in rubrics)) == expected_hash
        return set() if is_unchanged else {rubric.name for rubric in rubrics}

    def _validate_unambiguous(self, key: _RowKey, item: Item) -> None:
        if line_number := self._conflicting_lines.get(key):
            raise InputError(f"line {line_number} gives another verdict for {item.id!r}. Keep one.")
        name = item.rubric.name
        if key[1] is None and self._rubric_name_by_id.setdefault(item.id, name) != name:
            raise InputError(f"{item.id!r} has several rubrics. Add `rubric` to this verdict.")


def _read_rows(path: Path) -> tuple[_NumberedRows, dict[_RowKey, int]]:
    """Return the rows with their line numbers, and the lines that contradict an earlier row."""
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json", ".gz")
    # The run record, which lists the judge's training rows, belongs to the journal.
    if not is_json and (journal_path := path.with_name(f"{path.name}.jsonl")).is_file():
        raise InputError(f"Instead of {path}, give {journal_path}, which the same run wrote.")
    rows: _NumberedRows = {}
    conflicting_lines = {}
    for line_number, row in open_tables(path, {}, streamed=True)[0].rows:
        if isinstance(row, str):
            raise InputError(f"{path}, line {line_number}: {row}")
        row = row if is_json else _decode_table_row(path, row)
        row_id = parse_name(row.get("id"))
        if row_id is None or _RESULT_FIELDS.isdisjoint(row):
            raise InputError(f"{path}, line {line_number} lacks an id or a label. {_FORMAT_HINT}")
        key = row_id, parse_name(row.get("rubric"))
        if rows.setdefault(key, (line_number, row))[1] != row:
            conflicting_lines[key] = line_number
    if not rows:
        raise InputError(f"{path} holds no verdicts. Make some with `judge run`.")
    return rows, conflicting_lines


def _decode_table_row(path: Path, cells: dict[str, Any]) -> dict[str, Any]:
    """Return a row of a spreadsheet or a Parquet file as it would be in JSON Lines."""
    row = {normalize_column_name(name): cell for name, cell in cells.items()}
    if "item_hash" not in row and any(get_field(name) in RESPONSE_FIELDS for name in cells):
        raise InputError(
            f"{path} holds responses, so its labels may be raters'. Name the column of verdicts "
            "as the judge, as in column:NAME, or give a table of ids and verdicts without texts."
        )
    if "verdict" in row:
        row.setdefault("label", row["verdict"])
    for name in row.keys() & {"probs", "orders", "details"}:
        row[name] = decode_container(row[name])
    filled = {name: cell for name, cell in row.items() if not is_blank(cell)}
    return row if _RESULT_FIELDS.isdisjoint(filled) else filled
