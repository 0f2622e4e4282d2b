"""Parsing of a row's labels and critiques into examples."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from judge_core.datasets.annotations import Annotation, is_annotation, select_preferred_origin
from judge_core.datasets.column_names import format_names, normalize_column_name
from judge_core.datasets.columns import LabelColumns
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.errors import TableError
from judge_core.datasets.labels import add_boolean_polarity, normalize_label, parse_label
from judge_core.datasets.row_parser import RowParser
from judge_core.datasets.values import is_blank, parse_name, to_json
from judge_core.errors import InputError
from judge_core.schema.item import AnnotationSource, Example, Item
from judge_core.schema.rubric import Rubric

# A column that is named after a label states its own polarity.
_LABEL_NAMED_COLUMN = re.compile(r"(pass|fail)(?:ed)?[ ?]*(?:\((?:y/n|yes/no)\)\??)?", re.I)


def has_label(row: RowParser) -> bool:
    """Return whether any label column of `row` is filled in."""
    groups = (row.mapping.labels, *row.mapping.labels_by_rubric.values())
    cells = [row.cells[name] for group in groups for name in group.gold + group.raters]
    return not all(map(is_blank, [*cells, row.values.get("labels"), row.values.get("chosen")]))


def parse_examples(
    row: RowParser, items: list[Item], label_map: Mapping[str, str], location: str
) -> list[Example]:
    """Return an example for each of the `items` of `row` that has a label.

    Args:
        row: The parser that produced `items`.
        items: One item per applicable rubric.
        label_map: See `ReadOptions`. It replaces the numbering of the row's foreign format.
        location: The file and row number, stored in each example.
    """
    default_map = row.format.label_map if row.format else {}
    if default_map and default_map.keys().isdisjoint(normalize_label(str(k)) for k in label_map):
        label_map = {**default_map, **label_map}
    parsed = [
        (example, columns)
        for item, columns in _match_label_columns(row, items)
        if (example := _parse_example(row, item, columns, label_map, location))
    ]
    if len(parsed) > 1 and parse_name(row.values.get("feedback")):
        row.warnings.add(
            f"{row.mapping.fields['feedback']!r} is not used as a critique where a row has labels "
            "under several rubrics, since it could refer to any of them. To attach it to one, put "
            f"the rubric in the column's name, as in '{parsed[0][0].item.rubric.name} notes'."
        )
        return [ex if columns.feedback else replace(ex, feedback=None) for ex, columns in parsed]
    return [example for example, _ in parsed]


def _match_label_columns(row: RowParser, items: list[Item]) -> list[tuple[Item, LabelColumns]]:
    """Return the items that the row's labels refer to, each with its columns."""
    shared, by_rubric = row.mapping.labels, row.mapping.labels_by_rubric
    has_shared_labels = bool(shared or "labels" in row.values or row.chosen_label)
    if len(items) == 1 and has_shared_labels:
        specific = by_rubric.get(items[0].rubric.name, LabelColumns())
        if specific.is_explicit:
            return [(items[0], specific)]
        if shared.is_explicit:
            raters = shared.raters or specific.raters
            return [(items[0], LabelColumns(shared.gold, raters, specific.feedback))]
        if row.mapping.is_judge_output and shared.gold:
            raise TableError(
                "`label` holds the verdicts of `judge run`, not human labels. Use the original "
                "file, or name the column of human labels: --column label=source_label if the "
                "input had a `label` column, or --column label=label if people have corrected it."
            )
        # A column named after the rubric is more specific than `score` or `verdict`.
        is_named_label = "label" in map(normalize_column_name, shared.gold)
        gold = shared.gold if is_named_label else specific.gold or shared.gold
        return [(items[0], LabelColumns(gold, specific.raters or shared.raters, specific.feedback))]
    if matches := [(item, group) for item in items if (group := by_rubric.get(item.rubric.name))]:
        return matches
    model_judged = [item for item in items if item.rubric.kind != "rule"]
    if has_shared_labels and len(model_judged) == 1:
        return _match_label_columns(row, model_judged)
    if has_shared_labels and has_label(row):
        raise InputError(
            f"the label could be for {format_names([item.rubric.name for item in items])}. Add a "
            "`rubric` column, or name the rubric of all rows with --column rubric=NAME."
        )
    return []


def _parse_example(
    row: RowParser, item: Item, columns: LabelColumns, label_map: Mapping[str, str], location: str
) -> Example | None:
    if len(columns.gold) > 1:
        raise InputError(
            f"the columns {format_names(columns.gold)} could each be the label. "
            "Choose one with --column label=COLUMN, or several raters with labels=A,B."
        )
    rubric, label = item.rubric, row.chosen_label
    rater_cells = {name: row.cells[name] for name in columns.raters}
    if "labels" in row.values:
        rater_cells = {"labels": row.values["labels"]} | rater_cells
    for column in columns.gold if label is None else ():
        value = row.cells[column]
        if value not in rubric.labels and _is_vote_list(value := decode_container(value), rubric):
            rater_cells[column] = value
        else:
            label = _parse_cell(column, value, rubric, label_map)

    votes: dict[str, Any] = {}
    annotations: list[Annotation] = []
    for column, value in rater_cells.items():
        for number, annotation in enumerate(_list_annotations(column, value, rubric), 1):
            vote = _parse_cell(column, _get_vote(annotation, rubric), rubric, label_map)
            if vote is not None:
                votes[parse_name(annotation.get("rater")) or f"rater{number}"] = vote
                annotations.append(annotation)
    if label is None and not votes:
        return None

    label_source = _parse_source(row.values.get("label_source"))
    feedback_source = _parse_source(row.values.get("feedback_source"))
    feedback = _parse_feedback(
        row.cells[columns.feedback[0]] if columns.feedback else row.values.get("feedback")
    )
    if label is None and "origin" in annotations[0]:
        label_source = _resolve_origin(row, annotations[0]["origin"])
        comments = (parse_name(annotation.get("comment")) for annotation in annotations)
        if feedback is None and (feedback := next(filter(None, comments), None)):
            feedback_source = label_source
    if label is None and len(annotations) == 1 and annotations[0].get("rater") is None:
        label = votes.popitem()[1]
    if not votes and (rater := parse_name(row.values.get("rater"))):
        label, votes = None, {rater: label}
    return Example(
        item=item,
        label=label,
        labels=votes,
        feedback=feedback,
        label_source=label_source,
        feedback_source=feedback_source,
        location=location,
    )


def _is_vote_list(value: Any, rubric: Rubric) -> bool:
    """Under a choice rubric, a list of plain values may be a multiple selection instead."""
    if not (isinstance(value, list) and value):
        return False
    return is_annotation(value[0]) or (len(value) > 1 and rubric.kind != "choice")


def _parse_cell(column: str, value: Any, rubric: Rubric, label_map: Mapping[str, str]) -> Any:
    if match := _LABEL_NAMED_COLUMN.fullmatch(column):
        label_map = add_boolean_polarity(label_map, true_label=match[1].lower())
    try:
        return parse_label(value, rubric, label_map, yes_is_pass=False)
    except InputError as error:
        raise InputError(f"in {column!r}, {error}.") from None


def _list_annotations(column: str, value: Any, rubric: Rubric) -> list[Annotation]:
    value = decode_container(value)
    if isinstance(value, dict):
        return [Annotation(value=vote, rater=rater) for rater, vote in value.items()]
    rater = column.strip().removeprefix("labels.")
    rater = rater.removeprefix(rubric.name).lstrip(" ._-") or rater
    if isinstance(value, list) and all(map(is_annotation, value)):
        return select_preferred_origin(value)
    if isinstance(value, list) and (len(value) > 1 or column == "labels"):
        return [Annotation(value=vote, rater=f"rater{n}") for n, vote in enumerate(value, 1)]
    return [Annotation(value=value, rater=rater)]


def _get_vote(annotation: Annotation, rubric: Rubric) -> Any:
    value, score = annotation["value"], annotation.get("score")
    if not is_blank(score) and (rubric.kind == "score" or is_blank(value)):
        value = score
    # An evaluator's continuous score is not a categorical label, and no person can correct it.
    is_continuous = isinstance(value, float) and not value.is_integer()
    is_automatic = annotation.get("origin") == "model"
    return None if is_continuous and is_automatic and rubric.kind != "score" else value


def _resolve_origin(row: RowParser, origin: str) -> AnnotationSource:
    if origin == "human":
        return "human"
    if origin != "unknown":
        row.warnings.add("automatic scores are marked as model-labelled.")
    elif parse_name(row.values.get("label_source")):
        return _parse_source(row.values["label_source"])
    else:
        row.warnings.add(
            "the export does not record whether people or evaluators gave its scores, so they are "
            "marked as model-labelled. If people gave them, add --column label_source=human."
        )
    return "model"


def _parse_feedback(value: Any) -> str | None:
    if isinstance(value, list) and all(map(is_annotation, value)):
        value = next((annotation["value"] for annotation in value), None)
    return parse_name(value)


def _parse_source(value: Any) -> AnnotationSource:
    match (parse_name(value) or "human").lower():
        case "human":
            return "human"
        case "model":
            return "model"
    raise InputError(f"a label's source must be human or model, got {to_json(value)[:60]}.")
