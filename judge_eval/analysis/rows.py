"""Read and group the rows of an analysis."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Unpack

from judge_core.datasets import ReadOptions, TableSource, read_items, scan_examples
from judge_core.errors import InputError
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, Rubrics


def read_partially_labelled(
    source: TableSource, rubrics: Rubrics, **read_options: Unpack[ReadOptions]
) -> tuple[list[Item], dict[tuple[str, str], Example]]:
    """Return every row of `source` as an item, and the labelled rows as examples by item key."""
    if isinstance(source, Iterator):
        source = list(source)
    items = read_items(source, rubrics, **read_options)
    scan = scan_examples(source, rubrics, **read_options)
    if scan.errors and not scan.has_no_labels:
        raise InputError.from_messages(scan.errors)
    return items, {example.item.key: example for example in scan.examples}


def group_by_rubric[Row: (Item, Example)](
    rows: Iterable[Row], rubric_name: str | None = None
) -> dict[Rubric, list[Row]]:
    """Group `rows` by rubric, keeping only `rubric_name` if it is set."""
    rows_by_rubric: dict[Rubric, list[Row]] = defaultdict(list)
    for row in rows:
        rows_by_rubric[(row.item if isinstance(row, Example) else row).rubric].append(row)
    if not rows_by_rubric:
        raise InputError("There are no rows. Check the file.")
    selected = [rubric for rubric in rows_by_rubric if rubric_name in (None, rubric.name)]
    if not selected:
        names = ", ".join(rubric.name for rubric in rows_by_rubric)
        raise InputError(f"No row has the rubric {rubric_name!r}. The rows have: {names}.")
    return {rubric: rows_by_rubric[rubric] for rubric in selected}


def get_systems(item: Item) -> tuple[str | None, ...]:
    """Return the system that wrote each response of `item`."""
    return (item.system_a, item.system_b) if item.rubric.is_pairwise else (item.system,)
