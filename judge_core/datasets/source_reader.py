"""The row loop: format conversion, column mapping, ids and error handling."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from judge_core.datasets.column_names import ANNOTATION_FIELDS, FIELDS, format_names
from judge_core.datasets.columns import NO_COLUMN, ColumnMapping, validate_column_options
from judge_core.datasets.errors import ErrorCollector, InvalidRowWriter, TableError, format_location
from judge_core.datasets.example_parser import has_label, parse_examples
from judge_core.datasets.formats.base import ForeignFormat
from judge_core.datasets.formats.detection import detect_format
from judge_core.datasets.ids import IdRegistry, hash_texts
from judge_core.datasets.labels import validate_label_map
from judge_core.datasets.options import OptionalColumn, ReadOptions
from judge_core.datasets.row_parser import RowParser, list_judged_texts
from judge_core.datasets.sources import Table, TableSource, get_source_name, open_tables
from judge_core.datasets.values import Row, parse_name
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.manifest import OPTIONAL_TEXT_FIELDS
from judge_core.overwrite import has_run_record
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, Rubrics

logger = logging.getLogger(__name__)

MAX_CACHED_MAPPINGS = 1024


class ParsedRow(NamedTuple):
    """A valid row as the source gave it, with its items and, if labels are read, its examples."""

    raw: Row | Item | Example
    items: list[Item]
    examples: list[Example]


class SourceReader:
    """Reads `source` once, collecting errors in `errors` instead of raising them.

    Args:
        source: A path, a dataset id or Python rows.
        rubrics: The rubrics that rows may name or that apply by default.
        options: See `ReadOptions`.
        read_labels: Whether to parse examples as well as items.
        streamed: Whether the caller keeps no rows, so that file size is unlimited.
    """

    def __init__(
        self,
        source: TableSource,
        rubrics: Rubrics,
        options: ReadOptions,
        *,
        read_labels: bool = False,
        streamed: bool = False,
    ) -> None:
        self.source, self.rubrics, self.options = source, rubrics, options
        self.read_labels, self.streamed = read_labels, streamed
        columns = options.get("columns") or {}
        self.columns = {f: c for f, c in columns.items() if not isinstance(c, OptionalColumn)}
        self.default_columns = {**(options.get("default_columns") or {}), **columns}
        self.label_map = options.get("label_map") or {}
        validate_column_options(columns, rubrics)
        self.errors = ErrorCollector()
        self.column_names: tuple[str, ...] = ()
        self._ids = IdRegistry(spill_to_disk=streamed and isinstance(source, str | Path))
        self._invalid_rows = InvalidRowWriter()
        self._mappings: dict[tuple[tuple[str, ...], ...], ColumnMapping] = {}
        self._resolved_options: set[str] = set()
        self._mapped_columns: set[tuple[str, str]] = set()
        self._null_expressions: dict[str, bool] = {}
        self._used_rubrics: set[Rubric] = set(rubrics.values())
        self._warning_counts: Counter[str] = Counter()

    def iter_rows(self) -> Iterator[ParsedRow]:
        """Yield each valid row. Warnings are logged, and options validated, after the last."""
        with closing(self._ids), closing(self._invalid_rows):
            try:
                for table in open_tables(
                    self.source,
                    self.default_columns,
                    streamed=self.streamed,
                    encoding=self.options.get("encoding"),
                ):
                    yield from self._iter_table_rows(table)
                if self.read_labels:
                    validate_label_map(self.label_map, self._used_rubrics)
            except InputError as error:
                self.errors.source_errors.append(str(error))
            self._validate_selected_columns()
            self._validate_project_columns()
            if not self.errors.valid_tables:
                self.errors.source_errors += self._invalid_rows.errors.format_messages()
            if not self.errors:
                self._invalid_rows.save()
                for message, count in self._warning_counts.items():
                    logger.warning(
                        f"{get_source_name(self.source)} ({format_count(count, 'row')}): {message}"
                    )

    def _iter_table_rows(self, table: Table) -> Iterator[ParsedRow]:
        for number, raw in table.rows:
            try:
                rows = self._parse_raw_row(table, number, raw)
            except TableError as error:
                raise InputError(f"{get_source_name(self.source)}: {error}") from error
            except InputError as error:
                if self.options.get("skip_invalid"):
                    row = raw if isinstance(raw, dict) else None
                    self._invalid_rows.add(table.name, number, error, row)
                    continue
                self.errors.add(table.name, number, error)
                if self.errors.is_full:
                    return
            else:
                yield from rows

    def _parse_raw_row(self, table: Table, number: int, raw: Any) -> list[ParsedRow]:
        if isinstance(raw, str):
            raise InputError(raw)
        if isinstance(raw, Item | Example):
            item = raw.item if isinstance(raw, Example) else raw
            self._ids.register(item.id, item.rubric.name, number, None, "")
            self.errors.valid_tables.add(table.name)
            return [ParsedRow(raw, [item], [raw] if isinstance(raw, Example) and raw.votes else [])]
        format = detect_format(tuple(raw))
        converted_rows = format.convert(raw) if format else [raw]
        if format and not converted_rows:
            self._warning_counts[f"skipped {format.name} records that have no output."] += 1
        return [
            ParsedRow(
                raw, *self._parse_row(table, number, self._map_row(table, raw, cells, format))
            )
            for cells in converted_rows
        ]

    def _map_row(
        self, table: Table, raw: Row, cells: Row, format: ForeignFormat | None
    ) -> RowParser:
        key = tuple(cells), tuple(raw) if format else ()
        if (mapping := self._mappings.get(key)) is None:
            if len(self._mappings) >= MAX_CACHED_MAPPINGS:
                self._mappings.clear()
            mapping = ColumnMapping(*key, self.rubrics, self.columns, self.default_columns)
            # In format version 1, only the run record may show that `label` holds verdicts.
            mapping.is_judge_output |= mapping.is_canonical and has_run_record(table.name)
            self._mappings[key] = mapping
            self._resolved_options |= mapping.resolved_options
            self._mapped_columns.update(mapping.fields.items())
            if not self.column_names and table.name:
                self._log_mapping(table, mapping)
            self.column_names = self.column_names or key[0]
        if mapping.expressions:
            document, cells = cells | raw, dict(cells)
            for selector, expression in mapping.expressions.items():
                cells[selector] = value = expression.evaluate(document)
                is_always_null = self._null_expressions.get(selector, True)
                self._null_expressions[selector] = is_always_null and value in (None, [])
        values = {field: cells[column] for field, column in mapping.fields.items()}
        return RowParser(
            cells, mapping, values | mapping.constants, table.is_sheet, format, self.read_labels
        )

    def _log_mapping(self, table: Table, mapping: ColumnMapping) -> None:
        if aliases := mapping.describe_aliases():
            logger.info(f"{table.name}: {aliases}")

    def _parse_row(
        self, table: Table, number: int, row: RowParser
    ) -> tuple[list[Item], list[Example]]:
        default_rubrics = row.format.default_rubrics if row.format else {}
        try:
            item_fields = row.parse_item_fields(self.rubrics or default_rubrics)
        except InputError:
            # An unlabelled line of an annotation sheet is not needed, so it need not be valid.
            if self.read_labels and table.is_sheet and row.mapping.labels and not has_label(row):
                return [], []
            raise
        row_id, rater = parse_name(row.values.get("id")), parse_name(row.values.get("rater"))
        items = []
        for rubric, fields in item_fields:
            content_id = hash_texts(list_judged_texts(fields)) if rater or not row_id else ""
            id = row_id or self._ids.generate_id(content_id, rubric.name, rater)
            if self._ids.register(id, rubric.name, number, rater, content_id) or self.read_labels:
                items.append(Item(id=id, rubric=rubric, **fields))
            if self.label_map:
                self._used_rubrics.add(rubric)
        examples = []
        if self.read_labels:
            location = format_location(table.name, [number])
            examples = parse_examples(row, items, self.label_map, location)
        self.errors.valid_tables.add(table.name)
        if row.warnings:
            self._warning_counts.update(row.warnings)
        return items, examples

    def _validate_selected_columns(self) -> None:
        for field, selector in self.columns.items() if self.column_names else ():
            if not self.read_labels and (field not in FIELDS or field in ANNOTATION_FIELDS):
                continue
            if field not in self._resolved_options or self._null_expressions.get(selector):
                self.errors.source_errors.append(
                    f"{get_source_name(self.source)}: --column {field}={selector} matches nothing "
                    f"in any row. Use one of {format_names(self.column_names)}, or a JMESPath "
                    "expression such as inputs.question."
                )

    def _validate_project_columns(self) -> None:
        """Report each text field that the project file maps and that no row has under any name."""
        present_fields = {
            field
            for field, column in self._mapped_columns
            if not self._null_expressions.get(column)
        }
        for field in OPTIONAL_TEXT_FIELDS if self.column_names else ():
            selector = self.default_columns.get(field)
            is_required = isinstance(selector, OptionalColumn) and selector != NO_COLUMN
            if is_required and field not in present_fields:
                self.errors.source_errors.append(
                    f"{get_source_name(self.source)}: the project file reads the {field} from "
                    f"{selector!r}, which no row has. Name another column with --column "
                    f"{field}=OTHER, or judge without it with --column {field}=none."
                )
