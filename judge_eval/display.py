"""Formatting of intervals and tables for the terminal and Markdown, with user text escaped."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from judge_eval.metrics.bootstrap import Interval

PIPE_WIDTH = 240
COLUMN_PADDING = 3
WRAPPED_COLUMN_WIDTH = 22
"""Wider columns may wrap, down to about this width. Narrower ones never do."""
# Control codes, bidirectional overrides, and code points that UTF-8 or XML cannot encode.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
# Markdown syntax, and text that GitHub converts to links, mentions or emoji.
_MARKUP = r"[\\`*_\[\]<>|#~&$@!]|:(?=\S)|(?<=www)\."
_LIST_OR_RULE = r"(?:[-+]|\d+[.)])(?= |$)|-(?=-)"
# An interval cannot form a link, so its brackets stay unescaped.
_INTERVAL = r"\[[-+\d.%]+, [-+\d.%]+\](?![(\[:])"
_MARKDOWN = re.compile(rf"({_INTERVAL})|^(?:{_LIST_OR_RULE})|{_MARKUP}", re.IGNORECASE)
_STACKABLE = re.compile(rf"^(\S+) ({_INTERVAL})$")


def replace_unprintable(text: object) -> str:
    """Replace each unprintable character of `text` with U+FFFD."""
    return _UNPRINTABLE.sub("\ufffd", str(text))


def to_single_line(text: object) -> str:
    """Collapse the whitespace of `text` and replace its unprintable characters."""
    return replace_unprintable(" ".join(str(text).split()))


def truncate_text(text: str, max_length: int) -> str:
    """Truncate `text` to `max_length` characters, ending in an ellipsis."""
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def format_number(value: float, spec: str = ".3f") -> str:
    """Format `value` with `spec`, without negative zero."""
    return format(value, spec.replace(".", "z.", 1) if spec.lstrip("+")[:1] == "." else spec)


def format_interval(interval: Interval | Mapping[str, Any] | None, spec: str = ".3f") -> str:
    """Format `interval` as `0.631 [0.570, 0.690]`. `spec` is a format such as `+.3f` or `.1%`."""
    fields = interval.to_dict() if isinstance(interval, Interval) else interval
    if not fields or fields["value"] is None:
        return "n/a"
    value = format_number(fields["value"], spec)
    if fields["low"] is None:
        return value
    return "{} [{}, {}]".format(value, *format_bounds(fields, spec))


def format_bounds(interval: Mapping[str, Any], spec: str = ".3f") -> tuple[str, str]:
    """Format the bounds of `interval` with `spec`, adding digits until they differ."""
    prefix, _, precision = spec[:-1].partition(".")
    for digits in range(int(precision or 0), int(precision or 0) + 5):
        low, high = (
            format_number(interval[end], f"{prefix}.{digits}{spec[-1]}") for end in ("low", "high")
        )
        if low != high:
            break
    return low, high


def escape_markdown(text: object) -> str:
    """Escape `text` as one line of literal Markdown, for a paragraph or a table cell."""
    return _MARKDOWN.sub(
        lambda match: match[1] or f"{match[0][:-1]}\\{match[0][-1]}", to_single_line(text)
    )


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a Markdown table of `header` and `rows`, with every cell escaped."""
    lines = [[escape_markdown(cell) for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def print_text(text: object = "", style: str = "") -> None:
    """Print `text` as one paragraph to standard output, in the rich `style`."""
    Console(soft_wrap=True).print(Text(to_single_line(text), style))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print a table of `header` and `rows` under `title`, fitted to the terminal's width.

    If it is too wide, intervals move below their values, and then the columns are split into
    several tables that repeat the first. In a pipe, the width is `$COLUMNS` or `PIPE_WIDTH`.
    """
    console = Console()
    if not (console.is_terminal or "COLUMNS" in os.environ):
        console.width = PIPE_WIDTH
    columns = [list(map(to_single_line, cells)) for cells in zip(header, *rows, strict=True)]
    if sum(map(_measure_column, columns)) > console.width:
        columns = [[_STACKABLE.sub(r"\1\n\2", cell) for cell in column] for column in columns]
    if title:
        print_text(title, "bold")
    for part in _split_columns(columns, console.width):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for column in part:
            is_narrow = _measure_column(column) <= WRAPPED_COLUMN_WIDTH
            table.add_column(Text(column[0]), overflow="fold", no_wrap=is_narrow)
        for cells in zip(*(column[1:] for column in part), strict=True):
            if len(part) == len(columns) or any(cells[1:]):
                table.add_row(*map(Text, cells))
        console.print(table)
        print_text()


def _measure_column(cells: Sequence[str]) -> int:
    return COLUMN_PADDING + max(cell_len(line) for cell in cells for line in cell.split("\n"))


def _split_columns(columns: list[list[str]], max_width: int) -> list[list[list[str]]]:
    def measure_min_width(part: Iterable[list[str]]) -> int:
        return sum(min(_measure_column(column), WRAPPED_COLUMN_WIDTH) for column in part)

    parts = [columns[:2]]
    for column in columns[2:]:
        if measure_min_width([*parts[-1], column]) > max_width + COLUMN_PADDING:
            parts.append([columns[0]])
        parts[-1].append(column)
    return parts
