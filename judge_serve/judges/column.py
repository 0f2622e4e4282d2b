"""A judge whose verdicts are a column of the rows being judged."""

from collections.abc import Sequence
from typing import Any

from judge_core.datasets import parse_label
from judge_core.datasets.annotations import is_annotation
from judge_core.datasets.column_names import format_names
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.expressions import compile_expression
from judge_core.datasets.labels import normalize_label
from judge_core.errors import InputError
from judge_core.judge_spec import split_label_map
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.judges.lookup import LookupJudge
from judge_serve.judges.verdict_parser import parse_verdict
from judge_serve.options import FeedbackMode

COLUMN_SPEC_PREFIX = "column:"


class ColumnJudge(LookupJudge):
    """Reads each item's verdict from `Item.extra`.

    Args:
        spec: `column:NAME`, optionally followed by a label map such as `,1=fail,0=pass`. NAME is
            a column or a JMESPath expression, in which `{rubric}` stands for the rubric's name.
        rubrics: The rubrics that items may name.
    """

    def __init__(self, spec: str, rubrics: Rubrics) -> None:
        self.spec, self.rubrics = spec, rubrics
        self._selector, self._label_map = split_label_map(spec.removeprefix(COLUMN_SPEC_PREFIX))

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": "recorded", "file": self.spec}

    def judge_all(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        if items and all(self._get_cell(item) is None for item in items):
            raise InputError(
                f"{self.spec} matches nothing in any row. The columns that are not read as a field "
                f"are: {format_names(list(items[0].extra)) or 'none'}. If the verdicts are read as "
                "the label, select the human labels with --column label=COLUMN, or rename them."
            )
        return self.judge_batch(items, feedback, sample)

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        def look_up_verdict(item: Item) -> Verdict:
            try:
                return parse_verdict(
                    self._build_row(item), item, feedback != "none", self._label_map
                )
            except InputError as error:
                raise InputError(f"{self.spec}, id {item.id!r}: {error}") from None

        return self._collect_verdicts(items, sample, look_up_verdict)

    def get_selector(self, rubric_name: str) -> str:
        """Return the column name or expression that holds the verdicts under `rubric_name`."""
        return self._selector.replace("{rubric}", rubric_name)

    def _get_cell(self, item: Item) -> Any:
        selector = self.get_selector(item.rubric.name)
        if selector in item.extra:
            return item.extra[selector]
        expression = compile_expression(selector, item.extra)
        return expression.evaluate(item.extra) if expression else None

    def _build_row(self, item: Item) -> dict[str, Any]:
        """Return the cell, which is a label or a verdict object, as a row of recorded verdicts."""
        cell = decode_container(self._get_cell(item))
        if isinstance(cell, list) and len(cell) == 1 and is_annotation(cell[0]):
            cell = cell[0]["value"]
        if isinstance(cell, dict):
            return cell
        # A judge can tie even under `ties: false`.
        if item.rubric.is_pairwise and normalize_label(str(cell)) == "tie":
            return {"label": "tie"}
        try:
            label = parse_label(cell, item.rubric, self._label_map, yes_is_pass=False)
        except InputError:
            raise InputError(
                f"{str(cell)[:60]!r} is not a label of rubric {item.rubric.name!r}, or is "
                f"ambiguous. Map it, as in {COLUMN_SPEC_PREFIX}{self._selector},1=pass,0=fail."
            ) from None
        return {"score" if isinstance(label, float) else "label": label}
