"""Inference of a table's column mapping and rubric kinds, for a file that has no rubric yet."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, Unpack

from judge_core.datasets.annotations import is_annotation
from judge_core.datasets.columns import ColumnMapping
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.labels import normalize_label, parse_label
from judge_core.datasets.options import ReadOptions
from judge_core.datasets.row_parser import RowParser
from judge_core.datasets.source_reader import SourceReader
from judge_core.datasets.sources import Table, TableSource, get_source_name
from judge_core.datasets.values import is_blank, parse_name
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, load_rubrics

DEFAULT_RUBRIC_NAME = "quality"
MAX_SAMPLED_ROWS = 10_000
MAX_CHOICE_LABELS = 20
MIN_PARSED_FRACTION = 0.8
"""A kind may fail to parse a few labels, which the readers then report as typos."""
_SCALES = ((0, 1), (0, 2), (1, 3), (1, 5), (0, 5), (1, 10), (0, 10), (0, 100))
_CANDIDATE_FIELDS: list[dict[str, Any]] = [
    {"kind": "pass_fail"},
    *({"kind": "score", "scale": list(scale)} for scale in _SCALES),
]
_PROBE_RUBRICS = load_rubrics(
    {kind: {"kind": kind, "criteria": "Any."} for kind in ("pass_fail", "pairwise")}
)


class TableSchema(NamedTuple):
    """What `infer_schema` detected."""

    columns: dict[str, str]
    """The column of each field whose column has another name."""
    unused_columns: tuple[str, ...]
    rubrics: dict[str, dict[str, Any]]
    """By name, each rubric's `kind`, with its `scale` or `levels`."""


def infer_schema(source: TableSource, **options: Unpack[ReadOptions]) -> TableSchema:
    """Infer the columns and rubric kinds of `source` from its first rows.

    Raises:
        InputError: No row can be read, or the labels fit no kind of rubric.
    """
    reader = _LabelCollector(source, options)
    for _ in islice(reader.iter_rows(), MAX_SAMPLED_ROWS):
        pass
    if reader.first_row is None or reader.errors.source_errors:
        errors = reader.errors.format_messages() or [f"{get_source_name(source)} has no rows."]
        raise InputError.from_messages(errors)
    rubrics = {}
    for (name, is_pairwise), values in reader.label_values.items():
        name = name or ("preference" if is_pairwise else DEFAULT_RUBRIC_NAME)
        rubrics[name] = (
            {"kind": "pairwise"} if is_pairwise else _infer_kind(values, reader.label_map)
        )
    mapping = reader.first_row.mapping
    # A foreign format is converted by its importer, so its field names are not in the file.
    columns = {} if reader.first_row.format else dict(mapping.fields)
    if mapping.prompt_column:  # Naming the input would disable the merge of the two columns.
        columns.pop("input", None)
    if len(mapping.labels.gold) == 1 and not reader.first_row.format:
        columns["label"] = mapping.labels.gold[0]
    columns = {field: column for field, column in columns.items() if column != field}
    return TableSchema(columns | dict(reader.columns), mapping.extra_columns, rubrics)


class _LabelCollector(SourceReader):
    """Collects the raw label values by rubric name and pairing, instead of parsing them."""

    def __init__(self, source: TableSource, options: ReadOptions) -> None:
        super().__init__(source, {}, options, read_labels=True)
        self.first_row: RowParser | None = None
        self.label_values: dict[tuple[str | None, bool], list[Any]] = defaultdict(list)

    def _log_mapping(self, table: Table, mapping: ColumnMapping) -> None:
        """Log nothing: which columns a judge sees depends on the rubrics, which are not known."""

    def _parse_row(
        self, table: Table, number: int, row: RowParser
    ) -> tuple[list[Item], list[Example]]:
        rubric = row.values.pop("rubric", None)
        is_pairwise = row.parse_item_fields(_PROBE_RUBRICS)[-1][0].is_pairwise
        self.errors.valid_tables.add(table.name)
        self.first_row = self.first_row or row
        labels = row.mapping.labels
        cells = [row.values.get("labels"), *(row.cells[c] for c in labels.gold + labels.raters)]
        name = None if isinstance(rubric, dict) else parse_name(rubric)
        self.label_values[name, is_pairwise] += _flatten_labels(cells)
        return [], []


def _flatten_labels(value: Any) -> Iterator[Any]:
    value = decode_container(value)
    if is_annotation(value):
        yield from _flatten_labels(
            value.get("score") if is_blank(value["value"]) else value["value"]
        )
    elif isinstance(value, list | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from _flatten_labels(entry)
    elif not is_blank(value):
        yield value


def _infer_kind(values: Sequence[Any], label_map: Mapping[str, str]) -> dict[str, Any]:
    """Return the first kind that parses the most `values`, or else a choice among them."""

    def count_parsed(fields: dict[str, Any]) -> int:
        rubric, count = Rubric(name="probe", criteria="Any.", **fields), 0
        for value in values:
            with suppress(InputError):
                parse_label(value, rubric, label_map)
                count += 1
        return count

    fields = max(_CANDIDATE_FIELDS, key=count_parsed)
    if count_parsed(fields) >= MIN_PARSED_FRACTION * len(values):
        return dict(fields)
    mapped = {normalize_label(str(value)): label for value, label in label_map.items()}
    labels = [mapped.get(normalize_label(str(value)), str(value).strip()) for value in values]
    distinct = sorted({normalize_label(label): label for label in reversed(labels)}.values())
    if not 2 <= len(distinct) <= MAX_CHOICE_LABELS:
        raise InputError(
            "The labels fit no kind of rubric: they have "
            f"{format_count(len(distinct), 'distinct value')}, such as {distinct[0][:60]!r}. Name "
            "the label column with --column label=COLUMN, or map its values with --label "
            "VALUE=pass."
        )
    return {"kind": "choice", "levels": {label: label for label in distinct}}
