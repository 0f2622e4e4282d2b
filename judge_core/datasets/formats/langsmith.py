"""LangSmith runs and dataset examples."""

from collections.abc import Set
from typing import Any

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.column_names import RESPONSE_FIELDS, get_field
from judge_core.datasets.formats.base import (
    ForeignFormat,
    add_annotations,
    drop_columns,
    expand_payload,
)
from judge_core.datasets.values import Row, parse_dict, parse_list, parse_name

_MAX_VOTE_COUNT = 1_000


def _convert_run(row: Row) -> list[Row]:
    if parse_name(row["outputs"]) in (None, "{}"):
        return []
    fields = drop_columns(row, "inputs|outputs|feedback_stats")
    fields |= expand_payload(row["inputs"], "input") | expand_payload(row["outputs"], "response")
    statistics = parse_dict(row.get("feedback_stats"))
    annotations = {key: _list_annotations(parse_dict(value)) for key, value in statistics.items()}
    return [add_annotations(fields, annotations)]


def _list_annotations(statistics: Row) -> list[Annotation]:
    """Recover the votes from the aggregate of one feedback key."""
    counts = dict(parse_dict(statistics.get("values")))
    match statistics:
        case {"avg": float(mean), "n": int(count)} if 0 < mean < 1 < count <= _MAX_VOTE_COUNT:
            # The mean of several binary votes.
            positive_count = round(mean * count)
            is_binary = statistics.get("min") in (0, None) and statistics.get("max") in (1, None)
            if not counts and is_binary and abs(positive_count - mean * count) < 0.01:
                counts = {"1": positive_count, "0": count - positive_count}
    values: list[Any] = [
        value
        for value, count in counts.items()
        if isinstance(count, int)
        for _ in range(min(count, _MAX_VOTE_COUNT))
    ]
    sources = {
        parse_name(source.get("type") if isinstance(source, dict) else source)
        for source in parse_list(statistics.get("sources"))
    }
    # Feedback sent through the API may come from an end user or from code.
    origin = "human" if sources == {"app"} else "unknown"
    if sources and not sources & {"app", "api"}:
        origin = "model"
    comment = next(filter(None, parse_list(statistics.get("comments"))), None)
    return [
        Annotation(value=value, comment=comment, origin=origin)
        for value in values or [statistics.get("avg")]
    ]


def _is_example(names: Set[str]) -> bool:
    return names >= {"inputs", "outputs"} and "input" not in map(get_field, names)


def _convert_example(row: Row) -> list[Row]:
    inputs, outputs = parse_dict(row["inputs"]), parse_dict(row["outputs"])
    if not inputs:
        return [row]
    fields = drop_columns(row, "inputs|outputs")
    if any(get_field(name) in RESPONSE_FIELDS for name in inputs):
        # A dataset for an evaluator: the response is an input, and the label is an output.
        renamed = {"reference" if get_field(k) == "response" else k: v for k, v in outputs.items()}
        return [fields | renamed | inputs]
    return [fields | expand_payload(inputs, "input") | expand_payload(outputs or None, "response")]


FORMATS = (
    ForeignFormat("LangSmith", {"inputs", "outputs", "run_type"}.issubset, _convert_run),
    ForeignFormat("LangSmith", _is_example, _convert_example),
)
