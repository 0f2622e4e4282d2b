"""Phoenix spans, alone or joined with their annotations at one row per annotation."""

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.formats.base import (
    ForeignFormat,
    add_annotations,
    drop_columns,
    expand_payload,
)
from judge_core.datasets.values import Row, is_blank, parse_name

_INPUT, _OUTPUT = "attributes.input.value", "attributes.output.value"
_CONSUMED = r"attributes\.(in|out)put\.value|result\..*|annotation_name|annotator_kind|id"
_ORIGIN_BY_KIND = {"HUMAN": "human", "LLM": "model", "CODE": "model"}


def _convert_span(row: Row) -> list[Row]:
    if is_blank(row[_OUTPUT]):
        return []
    fields = drop_columns(row, _CONSUMED)
    fields["id"] = row.get("context.span_id") or row.get("span_id")
    fields |= expand_payload(row[_INPUT], "input") | expand_payload(row[_OUTPUT], "response")
    if (name := parse_name(row.get("annotation_name"))) is None:
        return [fields]
    kind = parse_name(row.get("annotator_kind")) or ""
    rater = parse_name(row.get("identifier")) or parse_name(row.get("user_id")) or kind.lower()
    annotation = Annotation(
        value=row.get("result.label"),
        score=row.get("result.score"),
        rater=rater,
        comment=row.get("result.explanation"),
        origin=_ORIGIN_BY_KIND.get(kind, "unknown"),
    )
    # A distinct `rater` lets the span's id repeat.
    return [add_annotations(fields | {"rater": f"{name}/{kind}/{rater}"}, {name: [annotation]})]


FORMATS = (ForeignFormat("Phoenix", {_INPUT, _OUTPUT}.issubset, _convert_span),)
