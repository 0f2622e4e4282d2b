"""Conversion between the rows of Python callers and a judge's items and verdicts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

from judge_core.datasets import ReadOptions, TableSource, iter_items, read_items
from judge_core.errors import InputError
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric, Rubrics, parse_inline_rubric
from judge_core.schema.verdict import Verdict

if TYPE_CHECKING:
    from pandas import DataFrame, Index

RubricSelector = str | Rubric | Mapping[str, Any] | None

_ROW_INDEX_COLUMN = "_judgesmith_row_index"
_DATAFRAME_COLUMNS = ("id", "rubric", "label", "score", "confidence", "probs", "error")


class ItemReader:
    """Reads rows as items, with fixed rubrics and read options.

    Args:
        rubrics: The rubrics that rows may name.
        rubric: The name or definition of a rubric for all rows. It overrides a `rubric` column.
        **read_options: The options of `read_items`.
    """

    def __init__(
        self, rubrics: Rubrics, rubric: RubricSelector = None, **read_options: Unpack[ReadOptions]
    ) -> None:
        self.rubrics, self.read_options = rubrics, read_options
        self.rubric = None if rubric is None else _resolve_rubric(rubric, rubrics)
        if self.rubric:
            self.rubrics = {self.rubric.name: self.rubric}
            read_options["columns"] = {**(read_options.get("columns") or {}), "rubric": "none"}

    def iter_items(self, source: TableSource) -> Iterator[tuple[Item, dict[str, Any]]]:
        """Stream each item of `source` with its original row."""
        for item, row in iter_items(source, self.rubrics, **self.read_options):
            if self.rubric and item.rubric != self.rubric:
                raise InputError(
                    f"Item {item.id!r} has rubric {item.rubric.name!r}, but `rubric` is "
                    f"{self.rubric.name!r}. Pass rows instead of items, or omit `rubric`."
                )
            yield item, row

    def read_indexed_items(self, source: Any) -> tuple[list[Item], Index | None]:
        """Return the items of `source`, and for a DataFrame the index label of each item."""
        if not hasattr(source, "iterrows"):
            return [item for item, _ in self.iter_items(source)], None
        pairs = list(self.iter_items(source.assign(**{_ROW_INDEX_COLUMN: range(len(source))})))
        index = source.index.take([row[_ROW_INDEX_COLUMN] for _, row in pairs])
        return [item for item, _ in pairs], index

    def read_single_item(self, row: Mapping[str, Any]) -> Item:
        """Return the item of `row`, or raise an `InputError` if several rubrics apply to it."""
        items = read_items([row], self.rubrics, **self.read_options)
        if len(items) > 1:
            names = ", ".join(item.rubric.name for item in items)
            raise InputError(f"Several rubrics match this item ({names}). Name one with `rubric=`.")
        return items[0]


def format_verdicts(verdicts: Sequence[Verdict], index: Index | None) -> list[Verdict] | DataFrame:
    """Return `verdicts` as a DataFrame with `index`, or as a list if `index` is None."""
    if index is None:
        return list(verdicts)
    from pandas import DataFrame

    rows = [verdict.to_row() | {"confidence": verdict.confidence} for verdict in verdicts]
    columns = dict.fromkeys([*_DATAFRAME_COLUMNS, *(name for row in rows for name in row)])
    return DataFrame(rows, index=index, columns=list(columns))


def _resolve_rubric(rubric: str | Rubric | Mapping[str, Any], rubrics: Rubrics) -> Rubric:
    if isinstance(rubric, Rubric):
        return rubric
    if isinstance(rubric, Mapping):
        return parse_inline_rubric(rubric, "rubric")
    if not isinstance(rubric, str) or rubric not in rubrics:
        remedy = f"Use one of: {', '.join(rubrics)}" if rubrics else "Define it with --rubrics"
        raise InputError(f"There is no rubric {rubric!r}. {remedy}.")
    return rubrics[rubric]
