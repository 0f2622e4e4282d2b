"""Keyword arguments that every reader accepts."""

from collections.abc import Mapping
from typing import TypedDict


class OptionalColumn(str):
    """A value of `ReadOptions.columns` that is treated as an entry of `default_columns`.

    For `input`, `context` and `reference`, the table must still have the field under some name.
    """

    __slots__ = ()


class ReadOptions(TypedDict, total=False):
    """How to read a table.

    Attributes:
        columns: Field or rubric name to a column name or JMESPath expression (`--column`).
        default_columns: Like `columns`, but an entry applies only if `columns` lacks its field
            and the table has its column. A fitted judge supplies its training mapping here.
        label_map: Raw value to label (`--label`). Readers of unlabelled items ignore it.
        encoding: Codec of text files without a byte-order mark; UTF-8 if None (`--encoding`).
        skip_invalid: Write invalid rows to a file and continue (`--skip-invalid`).
    """

    columns: Mapping[str, str] | None
    default_columns: Mapping[str, str] | None
    label_map: Mapping[str, str] | None
    encoding: str | None
    skip_invalid: bool
