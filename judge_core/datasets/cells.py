"""Encoding of values in spreadsheet cells, which hold only text and numbers."""

import re
from collections.abc import Callable
from datetime import date, time, timedelta
from typing import Any

from judge_core.datasets.conversations import unwrap_payload
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.messages import is_message
from judge_core.datasets.values import to_json
from judge_core.errors import InputError

ESCAPE_PREFIX = "' "
"""Precedes text that a spreadsheet would run as a formula or the reader would deserialize."""

_FORMULA = re.compile(r"(' )*(\s*[=+\-@]|[\t\r])")
_CONTAINER = re.compile(r"""(' )*\s*[\[{]\s*["'{\d\]]""")
# Responses are often JSON text, which must not need escaping.
_MESSAGE = re.compile(r"""(' )*\s*+(\[\s*+)?\{(?=.*["'](role|choices)["']\s*:)""", re.DOTALL)


def encode_cell(value: Any, field: str | None, *, escape_formulas: bool) -> Any:
    """Return `value` as the text or number to store in a column that holds `field`."""
    if isinstance(value, str):
        is_formula = (escape_formulas or value.startswith(ESCAPE_PREFIX)) and _FORMULA.match(value)
        return ESCAPE_PREFIX + value if is_formula or _looks_serialized(value, field) else value
    if isinstance(value, date | time | timedelta):
        return str(value)
    return value if value is None or isinstance(value, int | float) else to_json(value)


def decode_cell(text: str, field: str | None) -> Any:
    """Return `text` unescaped, or the container that it serializes if `field` accepts that."""
    is_serialized = _looks_serialized(text, field)
    if text.startswith(ESCAPE_PREFIX):
        return text.removeprefix(ESCAPE_PREFIX) if is_serialized or _FORMULA.match(text) else text
    if is_serialized and _CONTAINER_FIELDS[field][1](value := decode_container(text)):
        return value
    return text


def _looks_serialized(text: str, field: str | None) -> bool:
    return field in _CONTAINER_FIELDS and _CONTAINER_FIELDS[field][0].match(text) is not None


def _is_payload(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(is_message, value))
    try:
        return isinstance(value, dict) and unwrap_payload(value) is not None
    except InputError:
        return True  # The row parser reports the error with its row number.


def _is_text_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


_CONTAINER_FIELDS: dict[str | None, tuple[re.Pattern[str], Callable[[Any], bool]]] = {
    "input": (_CONTAINER, _is_payload),
    "response": (_MESSAGE, _is_payload),
    "response_a": (_MESSAGE, _is_payload),
    "response_b": (_MESSAGE, _is_payload),
    "chosen": (_CONTAINER, _is_payload),
    "rejected": (_CONTAINER, _is_payload),
    "context": (_CONTAINER, _is_text_list),
    "reference": (_CONTAINER, _is_text_list),
    "rubric": (_CONTAINER, lambda value: isinstance(value, dict)),
    "labels": (_CONTAINER, lambda value: isinstance(value, dict | list)),
}
