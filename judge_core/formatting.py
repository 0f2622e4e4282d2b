"""Formatting of counts in messages."""


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "1,200 rows". `noun` is singular, and its plural must end in an added s."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
