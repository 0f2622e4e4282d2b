"""Decoding of bytes and serialized values, and the validation of all text that enters."""

import ast
import codecs
import gzip
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from judge_core.datasets.limits import MAX_NESTING_DEPTH
from judge_core.errors import InputError

# The UTF-32 LE mark starts with the UTF-16 LE mark, so it is listed first.
_CODEC_BY_BOM = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIST_ELEMENT = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|\})(\s++(?=['"{]))?""")
_SCALAR_TYPES = frozenset([int, float, bool, type(None)])
ENCODING_REMEDY = "Save it as UTF-8, or name its encoding, as in --encoding cp1252."


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[TextIO]:
    """Open `path` with the codec of its byte-order mark, else `encoding`, else UTF-8.

    Raises:
        InputError: `encoding` is not a text codec, or the bytes do not decode.
    """
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        prefix = file.peek(4)
        bom_codecs = (codec for bom, codec in _CODEC_BY_BOM.items() if prefix.startswith(bom))
        codec = next(bom_codecs, encoding or "UTF-8")
        try:
            text = io.TextIOWrapper(file, encoding=codec, newline=newline)
        except LookupError as error:
            raise InputError(
                f"--encoding must be a text codec such as cp1252, got {encoding!r}."
            ) from error
        try:
            with text:
                yield text
        except UnicodeError as error:
            raise InputError(f"{path} is not {codec} text. {ENCODING_REMEDY}") from error


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which loggers leave when they truncate an emoji, by U+FFFD."""
    return text if text.isascii() else _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def sanitize_value(value: Any, depth: int = 0) -> Any:
    """Return `value` with containers as dicts and lists, string keys and no lone surrogates.

    Raises:
        InputError: `value` is nested deeper than `MAX_NESTING_DEPTH`.
    """
    if type(value) is dict and _is_flat_ascii(value):
        return value
    if isinstance(value, str):
        return replace_surrogates(value)
    if value is None or isinstance(value, int | float):
        return value
    if depth >= MAX_NESTING_DEPTH:
        raise InputError(f"the row is nested over {MAX_NESTING_DEPTH} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return {
            replace_surrogates(str(key)): sanitize_value(child, depth + 1)
            for key, child in value.items()
        }
    if isinstance(value, list | tuple):
        return [sanitize_value(child, depth + 1) for child in value]
    return sanitize_value(value.tolist(), depth + 1) if hasattr(value, "tolist") else value


def _is_flat_ascii(row: dict[Any, Any]) -> bool:
    for key, value in row.items():
        is_plain = value.isascii() if type(value) is str else type(value) in _SCALAR_TYPES
        if not (is_plain and type(key) is str and key.isascii()):
            return False
    return True


def decode_container(value: Any) -> Any:
    """Return the list or dict that a string holds as JSON or a Python literal, else `value`."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    for parse in (json.loads, _parse_python_literal):
        try:
            container = sanitize_value(parse(value.strip()))
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
        return container if isinstance(container, list | dict) else value
    return value


def _parse_python_literal(text: str) -> Any:
    # NumPy prints arrays without commas, and Python would parse ['a' 'b'] as ['ab'].
    text = _LIST_ELEMENT.sub(lambda match: match[1] + "," * bool(match[2]), text)
    with warnings.catch_warnings(action="ignore"):
        return ast.literal_eval(text)
