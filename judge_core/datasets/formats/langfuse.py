"""Langfuse traces, from the public API or from the UI's batch export."""

from collections import defaultdict
from collections.abc import Set

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.formats.base import (
    ForeignFormat,
    add_annotations,
    drop_columns,
    expand_payload,
)
from judge_core.datasets.values import Row, is_blank, parse_list

# A score sent through the API may come from an end user or from code.
_ORIGIN_BY_SOURCE = {"ANNOTATION": "human", "EVAL": "model"}
_NON_SCORE_COLUMNS = ("input", "output", "metadata", "tags", "comments", "observations", "scores")


def _is_trace(names: Set[str]) -> bool:
    return names >= {"id", "input", "output"} and not names.isdisjoint(["bookmarked", "scores"])


def _convert_trace(row: Row) -> list[Row]:
    annotations: dict[str, list[Annotation]] = defaultdict(list)
    for score in parse_list(row.get("scores")):
        match score:
            case {"name": str(name), "source": str(source)}:
                is_categorical = score.get("dataType") == "CATEGORICAL" and score.get("stringValue")
                annotation = Annotation(
                    value=score.get("stringValue" if is_categorical else "value"),
                    rater=score.get("authorUserId"),
                    comment=score.get("comment"),
                    origin=_ORIGIN_BY_SOURCE.get(source, "unknown"),
                )
                annotations[name].append(annotation)
    fields = drop_columns(row, "input|output|comments|scores")
    if "bookmarked" in row:
        # The batch export has a list of values under each score name, and no sources.
        for name, cell in row.items():
            if name not in _NON_SCORE_COLUMNS and isinstance(
                values := decode_container(cell), list
            ):
                annotations[name] = [Annotation(value=value, origin="unknown") for value in values]
                del fields[name]
    elif not annotations and row["scores"] != []:
        return [row]
    if is_blank(row["output"]):
        return []
    fields |= expand_payload(row["input"], "input") | expand_payload(row["output"], "response")
    return [add_annotations(fields, annotations)]


FORMATS = (ForeignFormat("Langfuse", _is_trace, _convert_trace),)
