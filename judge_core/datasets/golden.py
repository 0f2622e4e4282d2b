"""Reading of a golden set as `fit` reads it, so that other commands can reproduce its split."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from judge_core.datasets.column_names import normalize_column_name
from judge_core.datasets.loader import ScanResult, get_valid_examples, scan_examples
from judge_core.datasets.options import ReadOptions
from judge_core.datasets.sources import TableSource, open_tables
from judge_core.datasets.splits import SELECTION_REASON_COLUMN
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.schema.item import Example
from judge_core.schema.rubric import Rubrics

logger = logging.getLogger(__name__)

GoldenSource = TableSource | Sequence[str | Path]


def list_sources(source: Any) -> list[Any]:
    """Return `source` if it is a list of paths, and otherwise [source]."""
    is_path_list = isinstance(source, list | tuple) and source and isinstance(source[0], str | Path)
    return list(source) if is_path_list else [source]


def read_labelled_source(
    source: TableSource, rubrics: Rubrics, **options: Unpack[ReadOptions]
) -> list[Example]:
    """Call `read_examples` on a `source` that may be an annotation sheet from `judge review`.

    Such a sheet has the canonical column names, whatever `columns` maps for the other files.
    """
    return get_valid_examples(_scan_labelled_source(source, rubrics, options), source)


def scan_golden(
    source: GoldenSource, rubrics: Rubrics, **options: Unpack[ReadOptions]
) -> ScanResult:
    """Read `source` as `read_golden` does, but return the errors instead of raising them."""
    scans = [_scan_labelled_source(table, rubrics, options) for table in list_sources(source)]
    examples = (example for scan in scans for example in scan.examples)
    return ScanResult(
        _select_trainable(_merge_examples(examples)),
        [error for scan in scans for error in scan.errors],
        sum(scan.unlabelled_count for scan in scans),
        has_no_labels=all(scan.has_no_labels for scan in scans),
    )


def read_golden(
    source: GoldenSource, rubrics: Rubrics, **options: Unpack[ReadOptions]
) -> list[Example]:
    """Return the trainable examples of `source`. In a list of files, a later label wins."""
    merged = _merge_examples(
        example
        for table_source in list_sources(source)
        for example in read_labelled_source(table_source, rubrics, **options)
    )
    examples = _select_trainable(merged)
    if excluded_count := len(merged) - len(examples):
        logger.warning(
            f"Excluding {format_count(excluded_count, 'row')}: few-shot examples, or judged by a "
            "rule."
        )
    return examples


def _scan_labelled_source(
    source: TableSource, rubrics: Rubrics, options: ReadOptions
) -> ScanResult:
    scan = scan_examples(source, rubrics, **options)
    if scan.errors and _has_inapplicable_columns(source, options):
        sheet_options: ReadOptions = {**options, "columns": None}
        scan = scan_examples(source, rubrics, **sheet_options)
    return replace(scan, examples=list(map(_normalize_selection_reason, scan.examples)))


def _merge_examples(examples: Iterable[Example]) -> list[Example]:
    merged: dict[tuple[str, str, str], Example] = {}
    for example in examples:
        key = (*example.item.key, example.item.row_hash)
        merged[key] = _merge_labels(merged[key], example) if key in merged else example
    return _deduplicate_ids(merged.values())


def _select_trainable(examples: Iterable[Example]) -> list[Example]:
    return [
        example
        for example in examples
        if example.item.rubric.kind != "rule" and not example.item.is_few_shot_example
    ]


def _merge_labels(earlier: Example, later: Example) -> Example:
    if earlier.label_source != later.label_source:
        return earlier if earlier.label_source == "human" else later
    if later.item.is_swap_of(earlier.item):
        later = later.swap_responses()
    if later.gold_label == earlier.gold_label and not later.feedback:
        later = replace(later, feedback=earlier.feedback, feedback_source=earlier.feedback_source)
    return replace(later, item=earlier.item)


def _has_inapplicable_columns(source: TableSource, options: ReadOptions) -> bool:
    """Return whether `options` maps columns although `source` is an annotation sheet."""
    with suppress(InputError):
        if options.get("columns") and isinstance(source, str | Path):
            encoding = options.get("encoding")
            for _, row in open_tables(source, {}, streamed=True, encoding=encoding)[0].rows:
                return SELECTION_REASON_COLUMN in map(normalize_column_name, row)
    return False


def _normalize_selection_reason(example: Example) -> Example:
    """A header edited to `Picked As` must still exclude targeted rows from the metrics."""
    item = example.item
    for name, reason in item.extra.items():
        if name != SELECTION_REASON_COLUMN == normalize_column_name(name):
            extra = {**item.extra, SELECTION_REASON_COLUMN: reason}
            return replace(example, item=replace(item, extra=extra))
    return example


def _deduplicate_ids(examples: Iterable[Example]) -> list[Example]:
    """Add a suffix to ids that collide, as when two files each number their rows from 1."""
    seen_keys: set[tuple[str, str]] = set()
    unique_examples = []
    for example in examples:
        item = example.item
        if item.key in seen_keys:
            example = replace(example, item=replace(item, id=f"{item.id}-{item.row_hash[:8]}"))
        seen_keys.add(example.item.key)
        unique_examples.append(example)
    return unique_examples
