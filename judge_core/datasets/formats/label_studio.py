"""Label Studio's JSON export, and its flat JSON-MIN and CSV exports."""

from collections import defaultdict
from typing import Any

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.formats.base import (
    ForeignFormat,
    add_annotations,
    drop_columns,
    prefix_columns,
)
from judge_core.datasets.values import Row, parse_dict, parse_list

_LABEL_BY_SIDE = {"left": "A", "right": "B"}


def _convert_task(row: Row) -> list[Row]:
    """Convert a task. Its `predictions` are a model's, and are never read as labels."""
    if not (data := parse_dict(row["data"])):
        return [row]
    completed = [
        a for a in map(parse_dict, parse_list(row["annotations"])) if not a.get("was_cancelled")
    ]
    annotations: dict[str, list[Annotation]] = defaultdict(list)
    for annotation in [a for a in completed if a.get("ground_truth")] or completed:
        rater = annotation.get("completed_by")
        if isinstance(rater, dict):
            rater = rater.get("email") or rater.get("id")
        for result in parse_list(annotation.get("result")):
            match result:
                # A result with `start` annotates a span, not the whole response.
                case {"from_name": str(name), "value": dict(value)} if "start" not in value:
                    vote = Annotation(value=_extract_value(value), rater=rater, origin="human")
                    annotations[name].append(vote)
    fields = prefix_columns(data, "data.") | {"id": row.get("id")}
    return [add_annotations(fields, annotations)]


def _convert_flat_row(row: Row) -> list[Row]:
    fields = drop_columns(row, "annotation_id")
    for name, cell in fields.items():
        match decode_container(cell):
            case [{"rating": _} | {"number": _} | {"selected": _} as value] if len(value) == 1:
                fields[name] = _extract_value(value)
    return [fields]


def _extract_value(value: Row) -> Any:
    match value:
        case {"choices": [choice]} | {"rating": choice} | {"number": choice}:
            return choice
        case {"selected": str(side)}:
            return _LABEL_BY_SIDE.get(side, side)
        case {"text": list(lines)}:
            return "\n".join(map(str, lines))
    return value


FORMATS = (
    ForeignFormat("Label Studio", {"data", "annotations"}.issubset, _convert_task),
    ForeignFormat("Label Studio", {"annotation_id", "lead_time"}.issubset, _convert_flat_row),
)
