"""Reading golden sets and items from tables, and writing tables."""

from judge_core.datasets.labels import parse_label
from judge_core.datasets.loader import (
    NoLabelsError,
    iter_items,
    read_examples,
    read_items,
    scan_examples,
)
from judge_core.datasets.options import ReadOptions
from judge_core.datasets.sources import TableSource
from judge_core.datasets.writer import validate_table_suffix, write_table

__all__ = [
    "NoLabelsError",
    "ReadOptions",
    "TableSource",
    "iter_items",
    "parse_label",
    "read_examples",
    "read_items",
    "scan_examples",
    "validate_table_suffix",
    "write_table",
]
