"""Conversion of cell values to strings and containers."""

import json
from collections.abc import Mapping
from typing import Any

from judge_core.datasets.decoding import decode_container
from judge_core.errors import InputError

Row = dict[str, Any]


def to_json(value: Any) -> str:
    """Serialize `value` as JSON, with arrays as lists and unsupported types as strings."""
    return json.dumps(value, ensure_ascii=False, default=_to_serializable)


def _to_serializable(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def is_blank(value: Any) -> bool:
    """Return whether `value` is None or a string of whitespace."""
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def parse_text(value: Any) -> str | None:
    """Return a string unchanged, None for null or NaN, and any other `value` as JSON text."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and value != value):
        return None
    if isinstance(value, bytes):
        raise InputError("a text value has the type bytes. Decode it first.")
    return to_json(value) if isinstance(value, bool | list | tuple | Mapping) else str(value)


def parse_name(value: Any) -> str | None:
    """Return `value` as a stripped identifier, or None if blank. A spreadsheet's 7.0 is "7"."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return (parse_text(value) or "").strip() or None


def parse_list(value: Any) -> list[Any]:
    """Return the list that `value` is or serializes, [] if blank, and otherwise [value]."""
    decoded = decode_container(value)
    if isinstance(decoded, list):
        return decoded
    return [] if parse_name(value) is None else [value]


def parse_dict(value: Any) -> Row:
    """Return the dict that `value` is or serializes, and otherwise {}."""
    decoded = decode_container(value)
    return decoded if isinstance(decoded, dict) else {}
