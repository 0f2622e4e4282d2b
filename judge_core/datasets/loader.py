"""Public functions that read a table as items or examples."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Unpack

from judge_core.datasets.column_names import format_names
from judge_core.datasets.columns import LABEL_COLUMN_HINT
from judge_core.datasets.options import ReadOptions
from judge_core.datasets.source_reader import SourceReader
from judge_core.datasets.sources import TableSource, get_source_name
from judge_core.datasets.values import Row
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics

logger = logging.getLogger(__name__)


class NoLabelsError(InputError):
    """Every row is valid, and none has a label."""


@dataclass(frozen=True)
class ScanResult:
    """The outcome of `scan_examples`.

    Attributes:
        examples: The valid labelled rows.
        errors: One message per distinct error, with its location.
        unlabelled_count: The number of valid rows without a label.
        has_no_labels: Whether the only error is that no row has a label.
    """

    examples: list[Example]
    errors: list[str]
    unlabelled_count: int
    has_no_labels: bool


def read_items(source: TableSource, rubrics: Rubrics, **options: Unpack[ReadOptions]) -> list[Item]:
    """Return an item for each row of `source` and each of `rubrics` that applies to it.

    Raises:
        InputError: Lists every invalid row.
    """
    return [item for item, _ in _iter_valid_items(SourceReader(source, rubrics, options))]


def iter_items(
    source: TableSource, rubrics: Rubrics, **options: Unpack[ReadOptions]
) -> Iterator[tuple[Item, Row]]:
    """Stream the items of `read_items`, each with its raw row, in constant memory.

    Nothing is yielded after an invalid row. The InputError follows the last row and lists all.
    """
    return _iter_valid_items(SourceReader(source, rubrics, options, streamed=True))


def read_examples(
    source: TableSource, rubrics: Rubrics, **options: Unpack[ReadOptions]
) -> list[Example]:
    """Return the labelled rows of `source` under `rubrics`, with a warning for unlabelled ones.

    Raises:
        NoLabelsError: No row has a label.
        InputError: Lists every invalid row.
    """
    return get_valid_examples(scan_examples(source, rubrics, **options), source)


def get_valid_examples(scan: ScanResult, source: TableSource) -> list[Example]:
    """Return the examples in the `scan` of `source`, or raise its errors."""
    if scan.errors:
        raise (NoLabelsError if scan.has_no_labels else InputError).from_messages(scan.errors)
    if scan.unlabelled_count:
        name = get_source_name(source)
        logger.warning(
            f"{name}: skipped {format_count(scan.unlabelled_count, 'row')} with no label."
        )
    return scan.examples


def scan_examples(
    source: TableSource, rubrics: Rubrics, **options: Unpack[ReadOptions]
) -> ScanResult:
    """Read `source` as `read_examples` does, but return the errors instead of raising them."""
    reader = SourceReader(source, rubrics, options, read_labels=True)
    examples: dict[tuple[str, str], Example] = {}
    unlabelled_count = 0
    for row in reader.iter_rows():
        unlabelled_count += not row.examples
        for example in row.examples:
            earlier = examples.get(example.item.key)
            examples[example.item.key] = _merge_raters(earlier, example) if earlier else example
    errors = reader.errors.format_messages()
    if examples or errors:
        return ScanResult(list(examples.values()), errors, unlabelled_count, has_no_labels=False)
    name = get_source_name(source)
    message = f"{name} has no rows. Add labelled rows, under a header if it is a sheet."
    if unlabelled_count:
        columns = f" among {format_names(reader.column_names)}" if reader.column_names else ""
        message = (
            f"{name}: no row has a label{columns}. Fill in a `label` column, or name yours with "
            f"{LABEL_COLUMN_HINT}."
        )
    return ScanResult([], [message], unlabelled_count, has_no_labels=unlabelled_count > 0)


def _merge_raters(earlier: Example, later: Example) -> Example:
    """Merge two raters' rows for the same item."""
    if earlier.label_source != later.label_source:
        # A model's vote must not shift the human label that judges are measured against.
        return earlier if earlier.label_source == "human" else later
    return replace(
        earlier if earlier.feedback else later,
        item=earlier.item,
        location=earlier.location,
        labels={**earlier.labels, **later.labels},
        label=later.label if earlier.label is None else earlier.label,
    )


def _iter_valid_items(reader: SourceReader) -> Iterator[tuple[Item, Row]]:
    for raw, items, _ in reader.iter_rows():
        if not reader.errors:
            row = raw if isinstance(raw, dict) else raw.to_row()
            yield from ((item, row) for item in items)
    if reader.errors:
        raise InputError.from_messages(reader.errors.format_messages())
