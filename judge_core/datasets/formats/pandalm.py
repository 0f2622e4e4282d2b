"""PandaLM's test set rows."""

import re
from collections.abc import Set

from judge_core.datasets.formats.base import (
    PREFERENCE_RUBRICS,
    ForeignFormat,
    UnsupportedExampleError,
    drop_columns,
    get_provenance,
)
from judge_core.datasets.values import Row
from judge_core.schema.item import Example

_NUMBER_BY_LABEL = {"A": 1, "B": 2, "tie": 0}
_TEXT_COLUMNS = {"instruction", "input", "response1", "response2"}
# `idx` alone is too common to imply PandaLM's numbering. Exports always have `feedback_source`.
_SIGNATURE_COLUMNS = ("cmp_key", "motivation_app", "annotator1", "feedback_source")


def to_pandalm_row(example: Example) -> Row:
    """Return `example` as a PandaLM row, without `idx`.

    Raises:
        UnsupportedExampleError: It is not a pair.
    """
    item = example.item
    if not item.rubric.is_pairwise:
        raise UnsupportedExampleError("PandaLM has only pairs")
    row: Row = {}
    if item.system_a and item.system_b:
        row["cmp_key"] = f"{item.system_a}_{item.system_b}"
    row |= {"instruction": item.input_text, "input": "\n\n".join(item.context)}
    row |= {"response1": item.response_a, "response2": item.response_b}
    for number, vote in enumerate(example.labels.values(), 1):
        row[f"annotator{number}"] = _NUMBER_BY_LABEL[str(vote)]
    if example.label is not None:
        row["label"] = _NUMBER_BY_LABEL[str(example.label)]
    if example.feedback:
        row["reason"] = re.sub(
            r"(?<=\bResponse )[AB]\b", lambda m: str(_NUMBER_BY_LABEL[m[0]]), example.feedback
        )
    if item.reference:
        row["reference"] = "\n\n".join(item.reference)
    return row | {"rubric": item.rubric.name} | get_provenance(example)


def _has_signature(names: Set[str]) -> bool:
    is_identified = not names.isdisjoint(["cmp_key", "motivation_app", "idx"])
    return names >= _TEXT_COLUMNS and is_identified and not names.isdisjoint(_SIGNATURE_COLUMNS)


def _convert_row(row: Row) -> list[Row]:
    fields = drop_columns(row, "idx|cmp_key")
    if row.get("idx") is not None:
        fields.setdefault("id", row["idx"])
    systems = str(row.get("cmp_key") or "").split("_")
    if len(systems) == 2:
        fields = {"system_a": systems[0], "system_b": systems[1]} | fields
    return [fields]


FORMATS = (
    ForeignFormat(
        "PandaLM",
        _has_signature,
        _convert_row,
        label_map={str(number): label for label, number in _NUMBER_BY_LABEL.items()},
        default_rubrics=PREFERENCE_RUBRICS,
    ),
    ForeignFormat(
        "PandaLM",
        {"idx", *_TEXT_COLUMNS}.issubset,
        _convert_row,
        default_rubrics=PREFERENCE_RUBRICS,
    ),
)
