"""Finds the model's JSON answer in generated text, ignoring thinking and echoed input."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

MAX_CANDIDATES = 64
_THINKING_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THINKING_START = re.compile(rf"<{_THINKING_TAG}>|\[THINK\]|<\|channel\|?>(analysis|thought)", re.I)
_THINKING_END = re.compile(
    rf"</{_THINKING_TAG}>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>", re.I
)
_OBJECT_START = re.compile(r'\{\s*"')
_FENCE_START = re.compile(r"[\s\ufeff]*(?:`{3}\w*\s*)?")
_LINE_END = re.compile(r"[ \t`]*(?:[\r\n]|$)")
_IGNORED_IN_COMPARISON = re.compile(r"[\s\\'\"]+")


@dataclass(frozen=True)
class JsonSpan:
    """A decoded JSON object, and its range in the text."""

    fields: dict[str, Any]
    start: int
    end: int

    def get_field(self, *names: str) -> Any:
        """Return the value of the first of `names` that is present, in any letter case."""
        fields = {name.casefold(): value for name, value in self.fields.items()}
        return next((fields[name] for name in names if name in fields), None)


def strip_thinking(text: str) -> tuple[int, str]:
    """Return the offset and the text of the part of `text` that follows the model's thinking.

    The opening tag may be missing, since many chat templates put it in the prompt.
    """
    offset = max((match.end() for match in _THINKING_END.finditer(text)), default=0)
    return offset, _THINKING_START.split(text[offset:], maxsplit=1)[0]


def extract_answer(text: str, prompt: str, field: str | None = None) -> JsonSpan | None:
    """Return the model's answer in `text`, or None if there is none or it is ambiguous.

    Args:
        text: The generated text.
        prompt: The user message. An object that also occurs in it is an echo, not an answer.
        field: A key that distinguishes the answer from other objects in the text.
    """
    spans = [span] if (span := _find_sole_object(text)) else list(_iter_embedded_objects(text))
    comparable_prompt = _normalize_text(prompt)
    answers = [
        span
        for span in spans
        if (field is None or span.get_field(field) is not None)
        and _normalize_text(text[span.start : span.end]) not in comparable_prompt
    ]
    if not answers or any(span.fields != answers[0].fields for span in answers):
        return None
    answer = answers[-1]
    # Prose can misquote the input, so if the input imitates an answer, the real one must be last.
    is_imitated = field is not None and f"{field}:" in comparable_prompt
    return None if is_imitated and _has_text_after(text, answer) else answer


def _find_sole_object(text: str) -> JsonSpan | None:
    """Match a reply that is thinking followed by one object, whose strings may contain tags."""
    tag_ends = (match.end() for match in _THINKING_END.finditer(text))
    for offset in [0, *islice(tag_ends, MAX_CANDIDATES)]:
        fence = _FENCE_START.match(text, offset)
        span = _decode_object(text, fence.end() if fence else offset)
        if span and not _has_text_after(text, span):
            return span
    return None


def _iter_embedded_objects(text: str) -> Iterator[JsonSpan]:
    """Yield the top-level objects that end a line. One in mid-sentence is a quotation."""
    offset, visible_text = strip_thinking(text)
    text = text[: offset + len(visible_text)]
    starts = [match.start() for match in _OBJECT_START.finditer(text, offset)]
    for start in starts if len(starts) <= MAX_CANDIDATES else ():
        if start >= offset and (span := _decode_object(text, start)):
            offset = span.end
            if _LINE_END.match(text, span.end):
                yield span


def _decode_object(text: str, start: int) -> JsonSpan | None:
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_reject_conflicting_keys)
    try:
        value, end = decoder.raw_decode(text, start)
    except ValueError, RecursionError:
        return None
    return JsonSpan(value, start, end) if isinstance(value, dict) else None


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if values.setdefault(key.casefold(), value) != value:
            raise ValueError(f"key {key!r} has conflicting values")
    return dict(pairs)


def _has_text_after(text: str, span: JsonSpan) -> bool:
    return bool(text[span.end :].strip("` \t\r\n"))


def _normalize_text(text: str) -> str:
    return _IGNORED_IN_COMPARISON.sub("", text).casefold()
