"""AlpacaEval's annotations, whose `preference` runs from 1 (first output) to 2 (second)."""

from judge_core.datasets.formats.base import PREFERENCE_RUBRICS, ForeignFormat, drop_columns
from judge_core.datasets.values import Row, parse_name

_COLUMNS = {"output_1", "output_2", "generator_1", "generator_2", "annotator", "preference"}


def _convert_row(row: Row) -> list[Row]:
    # `annotator` names an automatic annotator's configuration, except in the human annotations.
    annotator = parse_name(row["annotator"]) or ""
    if annotator.lower().startswith("human"):
        return [drop_columns(row, "annotator") | {"rater": row.get("annotator_index")}]
    return [{"label_source": "model"} | drop_columns(row, "annotator") | {"judged_by": annotator}]


FORMATS = (
    ForeignFormat(
        "AlpacaEval",
        _COLUMNS.issubset,
        _convert_row,
        label_map={"1": "A", "2": "B", "1.5": "tie", "0": "tie"},
        default_rubrics=PREFERENCE_RUBRICS,
    ),
)
