"""Output rows: a verdict followed by the columns of its input row."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from judge_core.schema.verdict import Verdict
from judge_serve.judges.provenance import SOURCE_COLUMN_PREFIX, VERDICT_COLUMNS


def build_output_row(verdict: Verdict, source_row: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `verdict` and `source_row`, renaming a column that collides to `source_NAME`."""
    row = verdict.to_row()
    if verdict.confidence is not None:
        row["confidence"] = verdict.confidence
    # As a top-level column, it can filter a spreadsheet.
    if verdict.details and "needs_review" in verdict.details:
        row["needs_review"] = verdict.details["needs_review"]
    for name, value in source_row.items():
        if name in ("id", "rubric") and (value in (None, "") or str(value) == row[name]):
            continue
        if name in VERDICT_COLUMNS:
            while name in VERDICT_COLUMNS or name in source_row:
                name = SOURCE_COLUMN_PREFIX + name
        row[name] = value
    return row


def encode_json_line(row: Mapping[str, Any]) -> bytes:
    """Encode `row` as one line of JSON Lines."""
    return to_json(row, inf_nan_mode="null", bytes_mode="base64", fallback=str) + b"\n"
