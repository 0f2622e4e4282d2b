"""Parsing of raw label values into a rubric's labels."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

from judge_core.errors import InputError
from judge_core.schema.rubric import Label, Rubric

LabelPairs = tuple[tuple[str, str], ...]

_MISSING_VALUES = {"", "nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-"}
_PASS_FAIL_SYNONYMS = {
    **dict.fromkeys(["pass", "passed", "passes", "good", "ok", "acceptable", "correct"], "pass"),
    **dict.fromkeys(["fail", "failed", "fails", "bad", "unacceptable", "incorrect"], "fail"),
}
# These have no polarity of their own: the column may be `hallucinated`.
_BOOLEAN_PAIRS = (("1", "0"), ("yes", "no"), ("true", "false"), ("y", "n"), ("t", "f"))
_BOOLEAN_PAIR_BY_VALUE = {value: pair for pair in _BOOLEAN_PAIRS for value in pair}
_TIE_SYNONYMS = {"tie", "tied", "draw", "equal", "same", "both", "neither", "both good", "both bad"}
_TIE_SYNONYMS |= {"tie (bothbad)", "tie (both bad)", "bothbad", "tie (inconsistent)", "a=b"}
_RESPONSE_NOUN = "(?:response|model|answer|output|assistant|option|completion|system)"
# A bare 1 is not matched: it may be a zero-based or a one-based index.
_PAIR_SIDE = re.compile(
    rf"(?:{_RESPONSE_NOUN} ?\(?([ab12])\)?|([ab]))(?: is better| better| wins)?"
)
_NUMBER = re.compile(r"[-+]?\d{1,20}(?:[.,]\d+)?(?:e[-+]?\d{1,2})?")
_COMMENTED_VALUE = re.compile(
    r"(?P<value>.{1,60}?)(?: ?\((?P<note>.*)\)|(?: ?[:=\u2013\u2014]| -|\.(?= )) ?(?P<text>.+))"
)


def parse_label(
    value: Any,
    rubric: Rubric,
    label_map: Mapping[str, str] | None = None,
    *,
    yes_is_pass: bool = True,
    allow_comment: bool = True,
) -> Label | float | None:
    """Return the label of `rubric` that `value` denotes, or None if it is missing.

    Args:
        value: A scalar or a one-element list.
        rubric: Defines the valid labels. A score may be fractional.
        label_map: Raw value to label, or to "none". It takes precedence over every synonym.
        yes_is_pass: Whether yes, true and 1 mean pass. If False, they need a `label_map` entry.
        allow_comment: Whether a comment may follow the label, as in "5 - Excellent".

    Raises:
        InputError: `value` is not a label, or is ambiguous.
    """
    if isinstance(value, list | tuple) and len(value) <= 1:
        value = value[0] if value else None
    if value is None:
        return None
    if not isinstance(value, str) and isinstance(value, list | tuple | Mapping):
        raise InputError(f"the label must be a single value, got a {type(value).__name__}")
    pairs = tuple((str(raw), str(label)) for raw, label in (label_map or {}).items())
    return _parse_text(str(value), rubric, pairs, yes_is_pass, allow_comment)


def validate_label_map(label_map: Mapping[str, str], rubrics: Collection[Rubric]) -> None:
    """Raise InputError if `label_map` maps a value to a label that none of `rubrics` has."""
    for value, label in label_map.items():
        is_valid = any(_match_label(str(label), rubric) is not None for rubric in rubrics)
        if rubrics and not is_valid and normalize_label(str(label)) not in _MISSING_VALUES:
            raise InputError(
                f"--label {value}={label}: {label!r} is not a label of any rubric in use. "
                f"Correct it, or use --label {value}=none for no label."
            )


def add_boolean_polarity(label_map: Mapping[str, str], true_label: str) -> dict[str, str]:
    """Return `label_map` extended so that true means `true_label`, "pass" or "fail"."""
    labels = (true_label, "fail" if true_label == "pass" else "pass")
    extended = dict(label_map)
    for pair in _BOOLEAN_PAIRS:
        for value, label in zip(pair, labels, strict=True):
            extended.setdefault(value, label)
    return extended


def normalize_label(raw: str) -> str:
    """Return `raw` without differences of case, spacing, character width or a trailing `.0`."""
    text = unicodedata.normalize("NFKC", raw).casefold().replace("\N{MINUS SIGN}", "-")
    text = " ".join(re.sub(r"_|(?<=[^\W\d])-(?=\w)", " ", text).split()).rstrip(".")
    if _NUMBER.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return text


@lru_cache(maxsize=4096)
def _parse_text(
    raw: str, rubric: Rubric, label_pairs: LabelPairs, yes_is_pass: bool, allow_comment: bool
) -> Label | float | None:
    text = normalize_label(raw)
    for value, target in label_pairs:
        if normalize_label(value) == text:
            # An entry such as 1=fail does not apply to the score rubrics of the same file.
            label = _match_label(target, rubric)
            if label is not None or normalize_label(target) in _MISSING_VALUES:
                return label
    label = _match_label(raw, rubric)
    if label is not None or text in _MISSING_VALUES:
        return label
    if rubric.labels == ("pass", "fail") and text in _BOOLEAN_PAIR_BY_VALUE:
        true, false = _BOOLEAN_PAIR_BY_VALUE[text]
        if yes_is_pass:
            return "pass" if text == true else "fail"
        raise InputError(
            f"{true!r} and {false!r} could mean pass or fail. Set the polarity with --label "
            f"{true}=pass --label {false}=fail, or --label {true}=fail --label {false}=pass"
        )
    if rubric.is_pairwise and _NUMBER.fullmatch(text):
        text = _round_preference(float(text), rubric, label_pairs)
        if text in rubric.labels:
            return text
    if rubric.is_pairwise and text in _TIE_SYNONYMS:
        raise InputError(
            f"{raw!r} is a tie, but rubric {rubric.name!r} has `ties: false`. "
            "Allow ties, or choose A or B"
        )
    if allow_comment and (uncommented := _strip_comment(text, rubric)) is not None:
        return _parse_text(uncommented, rubric, label_pairs, yes_is_pass, allow_comment)
    low, high = rubric.scale
    valid = f"{low} to {high}" if rubric.kind == "score" else ", ".join(map(str, rubric.labels))
    raise InputError(
        f"{raw[:60]!r} is not a label of rubric {rubric.name!r} ({valid}). "
        "Correct it, or map it with --label VALUE=LABEL (VALUE=none for no label)"
    )


def _round_preference(number: float, rubric: Rubric, label_pairs: LabelPairs) -> str:
    """Round a graded preference between the numbers mapped to A and B; the midpoint is a tie."""
    endpoints = {
        _match_label(target, rubric): float(text)
        for value, target in label_pairs
        if _NUMBER.fullmatch(text := normalize_label(value))
    }
    a, b = endpoints.get("A", number), endpoints.get("B", number)
    if number.is_integer() or not min(a, b) < number < max(a, b):
        raise InputError(
            f"{number:g} could mean A, B or a tie. Map each number, "
            "as in --label 1=A --label 2=B --label 0=tie"
        )
    if number == (a + b) / 2:
        return "tie"
    return "A" if abs(number - a) < abs(number - b) else "B"


def _strip_comment(text: str, rubric: Rubric) -> str | None:
    """Return the value before a comment, unless the comment could change its meaning."""
    if not (match := _COMMENTED_VALUE.fullmatch(text)):
        return None
    value, comment = match["value"], match["note"] or match["text"] or ""
    if value in _MISSING_VALUES:
        return value
    # Rejected: "4 (out of 10)", "pass - fail", "correct: no" and "A - worse".
    if rubric.kind == "score":
        is_ambiguous = any(map(str.isdigit, comment))
    elif rubric.is_pairwise:
        is_ambiguous = match["note"] is None
    else:
        comment_label = _match_label(comment, rubric)
        is_ambiguous = comment in _BOOLEAN_PAIR_BY_VALUE and value not in _BOOLEAN_PAIR_BY_VALUE
        is_ambiguous |= comment_label not in (None, _match_label(value, rubric) or comment_label)
        # "Correct: nein" may be a question with its answer, in any language.
        is_synonym = rubric.kind == "pass_fail" and value not in rubric.labels
        is_ambiguous |= is_synonym and text[len(value) :].lstrip().startswith(":")
    return None if is_ambiguous else value


def _match_label(raw: str, rubric: Rubric) -> Label | float | None:
    """Return the label that `raw` names unambiguously, or None."""
    text = normalize_label(raw)
    if rubric.kind == "score":
        return _match_score(text, rubric)
    if raw.strip() in rubric.labels:
        return raw.strip()
    if rubric.kind == "choice":
        matches = [label for label in rubric.labels if normalize_label(str(label)) == text]
        # Spreadsheets and YAML convert yes and no to booleans.
        if not matches and text in ("true", "false") and len(rubric.labels) == 2:
            return _match_label("yes" if text == "true" else "no", rubric)
        return matches[0] if len(matches) == 1 else None
    if not rubric.is_pairwise:
        return _PASS_FAIL_SYNONYMS.get(text)
    if side := _PAIR_SIDE.fullmatch(text):
        return "A" if (side[1] or side[2]) in "a1" else "B"
    return "tie" if rubric.ties and text in _TIE_SYNONYMS else None


def _match_score(text: str, rubric: Rubric) -> int | float | None:
    low, high = rubric.scale
    text = re.sub(rf"( ?(/|out of) ?{high})?( stars?| points?)?$", "", text)
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    if not low <= number <= high:
        return None
    return int(number) if number.is_integer() else number
