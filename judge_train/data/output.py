"""Golden files that the `judge data` commands write."""

import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from judge_core.datasets import read_examples, write_table
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.schema.item import Example
from judge_core.schema.rubric import Label, Rubrics


@dataclass
class WriteSummary:
    """The result of a command that writes a golden file.

    Attributes:
        path: The written file.
        rows: The number of rows in the file.
        outcomes: The number of input rows for each outcome description.
    """

    path: Path
    rows: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)

    def __str__(self) -> str:
        lines = [f"{count:>7,}  {outcome}" for outcome, count in self.outcomes.items() if count]
        return "\n".join([f"Wrote {format_count(self.rows, 'row')} to {self.path}", *lines])


def to_canonical_row(example: Example, rubrics: Rubrics) -> dict[str, Any]:
    """Serialize `example`, with its rubric inline unless `rubrics` contains it."""
    rubric = example.item.rubric
    return example.to_row(inline_rubric=rubrics.get(rubric.name) != rubric)


def round_gold_label(example: Example) -> Label:
    """Return the gold label, with a mean score rounded half up."""
    label = example.gold_label
    return math.floor(label + 0.5) if example.item.rubric.kind == "score" else label


def read_previous_output(
    path: Path, rubrics: Rubrics, is_from_this_run: Callable[[Example], bool], overwrite: bool
) -> dict[tuple[str, str], Example]:
    """Return the rows that a previous run wrote to `path`, by item key; none if `overwrite`.

    Raises:
        InputError: The file contains a row that fails `is_from_this_run`.
    """
    if path.suffix.lower() != ".jsonl":
        raise InputError(f"--out must end in .jsonl, got {path}. `judge data export` converts it.")
    if overwrite or not path.exists():
        return {}
    remedy = "Choose another --out, or add --overwrite to replace it."
    try:
        examples = read_examples(path, rubrics)
    except InputError as error:
        raise InputError(f"{path} exists and is not an output of this command. {remedy}") from error
    for example in examples:
        if not is_from_this_run(example):
            raise InputError(
                f"{path} exists, and its row {example.item.id!r} was made from other input or "
                f"options. {remedy}"
            )
    return {example.item.key: example for example in examples}


def write_examples(path: Path, examples: Collection[Example], rubrics: Rubrics) -> None:
    """Write `examples` to `path` atomically."""
    write_table(path, (to_canonical_row(example, rubrics) for example in examples))
