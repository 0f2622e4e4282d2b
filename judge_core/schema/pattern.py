"""Validation of the regular expressions in rule rubrics."""

import re

MAX_PATTERN_SIZE = 100_000
# An escape, a character class, a repetition count, or any other character.
_TOKEN = re.compile(r"\\.|\[(?:\\.|[^]\\[])+\]|\{\s*(\d+)[\s\d,]*\}|.", re.DOTALL)


def validate_pattern(pattern: str) -> None:
    """Raise a `ValueError` unless the `regex` library can compile `pattern` in bounded memory."""
    import regex

    if _compute_unrolled_size(pattern) > MAX_PATTERN_SIZE:
        raise ValueError(
            f"`pattern` has over {MAX_PATTERN_SIZE:,} elements with its repetitions unrolled; "
            "lower the counts in {}, or use `min_length`"
        )
    try:
        regex.compile(pattern)
    # For some malformed patterns, `regex` raises built-in exceptions instead of `regex.error`.
    except Exception as error:
        raise ValueError(f"`pattern` is not a regular expression: {error}") from error


def _compute_unrolled_size(pattern: str) -> int:
    """Estimate the compiled size: `regex` unrolls each repetition's minimum count."""
    group_sizes, last_size = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[1]:
            count = max(int(token[1]), 1)
            group_sizes[-1] += last_size * (count - 1)
            last_size *= count
        elif token[0] == "(":
            group_sizes.append(0)
        elif not token[0].isspace():
            last_size = group_sizes.pop() if token[0] == ")" and len(group_sizes) > 1 else 1
            group_sizes[-1] += last_size
        if group_sizes[-1] > MAX_PATTERN_SIZE:
            break
    return sum(group_sizes)
