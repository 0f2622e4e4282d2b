"""Detection of a foreign format from column names."""

from functools import lru_cache

from judge_core.datasets.formats import (
    alpaca_eval,
    arena,
    argilla,
    label_studio,
    langfuse,
    langsmith,
    pandalm,
    phoenix,
    preferences,
    prometheus,
    promptfoo,
)
from judge_core.datasets.formats.base import ForeignFormat

# The first match wins. Annotation tools come first, since their rows include user columns.
_FORMATS = (
    *label_studio.FORMATS,
    *argilla.FORMATS,
    *promptfoo.FORMATS,
    *phoenix.FORMATS,
    *langsmith.FORMATS,
    *langfuse.FORMATS,
    *pandalm.FORMATS,
    *alpaca_eval.FORMATS,
    *arena.FORMATS,
    *preferences.FORMATS,
    *prometheus.FORMATS,
)


@lru_cache(maxsize=1024)
def detect_format(names: tuple[str, ...]) -> ForeignFormat | None:
    """Return the format of a row with the column `names`, or None for a plain row."""
    name_set = frozenset(names)
    return next((format for format in _FORMATS if format.matches(name_set)), None)
