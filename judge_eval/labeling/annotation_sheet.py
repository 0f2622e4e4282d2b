"""The annotation sheet, and the column that records why each row was selected."""

from typing import Any

from judge_core.datasets.splits import SELECTION_REASON_COLUMN, is_targeted
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, Rubrics

RANDOM_REASON = "random"
# Columns that raters do not need come after those that they fill in.
_COLUMN_ORDER = (
    *("id", "rubric", "input", "context", "reference", "response", "response_a", "response_b"),
    *("variables", "how_to_label", "label", "feedback", SELECTION_REASON_COLUMN),
    *("group", "system", "system_a", "system_b"),
)


def is_randomly_sampled(item: Item) -> bool:
    """Return whether `item` is marked as part of a sheet's random sample."""
    return str(item.extra.get(SELECTION_REASON_COLUMN)).strip().lower() == RANDOM_REASON


def select_random_sample(examples: list[Example]) -> list[Example]:
    """Return the `examples` marked as random or, if none is marked, all that are not targeted."""
    marked = [example for example in examples if is_randomly_sampled(example.item)]
    return marked or [example for example in examples if not is_targeted(example.item)]


def build_sheet_rows(selections: list[tuple[Item, str]], rubrics: Rubrics) -> list[dict[str, Any]]:
    """Return a sheet row for each (item, reason) in `selections`.

    Verdicts, earlier labels and extra columns are omitted, because they would anchor the raters.
    A rubric that is not in `rubrics` is written inline.
    """
    rows = [
        {
            **item.to_row(inline_rubric=rubrics.get(item.rubric.name) != item.rubric),
            "how_to_label": _format_instructions(
                item.rubric.substitute_variables(dict(item.variables))
            ),
            "label": None,
            "feedback": None,
            SELECTION_REASON_COLUMN: reason,
        }
        for item, reason in selections
    ]
    columns = [name for name in _COLUMN_ORDER if any(name in row for row in rows)]
    return [{name: row.get(name) for name in columns} for row in rows]


def _format_instructions(rubric: Rubric) -> str:
    levels = [f"{label}: {description}" for label, description in rubric.levels.items()]
    return "\n".join([rubric.criteria, f"Labels: {', '.join(map(str, rubric.labels))}", *levels])
