"""promptfoo's evaluation results, as JSON, JSON Lines or CSV."""

import re
from collections import Counter

from judge_core.datasets.annotations import Annotation
from judge_core.datasets.column_names import get_field
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.formats.base import ForeignFormat
from judge_core.datasets.messages import is_message
from judge_core.datasets.values import Row, parse_dict, parse_list, parse_text

_CSV_COLUMNS = {"Status", "Score", "Grader Reason"}
_RESULT_COLUMN = re.compile(
    r"(Status|Score|Named Scores|Grader Reason|Comment|Metric: .*?)( #\d+)?"
)
_PROVIDER_PREFIX = re.compile(
    r"(?:\[(?P<provider>[^\]]*)\] )?(?P<template>.*?)(?: #\d+)?", re.DOTALL
)
_PLACEHOLDER = re.compile(r"\{\{\s*(\w+)\s*\}\}")
_MANUAL_RATING_REASON = "Manual result"


def number_repeated_columns(names: list[str]) -> list[str]:
    """Return a CSV header with ` #2` and so on after the columns that repeat for each prompt."""
    if not _CSV_COLUMNS.issubset(names):
        return names
    counts: Counter[str] = Counter()
    numbered = []
    for name in names:
        counts[name] += 1
        numbered.append(f"{name} #{counts[name]}" if name and counts[name] > 1 else name)
    return numbered


def _convert_result(row: Row) -> list[Row]:
    if (output := parse_dict(row.get("response")).get("output")) is None:
        return []
    grading, provider = parse_dict(row.get("gradingResult")), parse_dict(row["provider"])
    components = list(map(parse_dict, parse_list(grading.get("componentResults"))))
    ratings = [c for c in components if parse_dict(c.get("assertion")).get("type") == "human"]
    fields = _convert_variables(parse_dict(row.get("vars"))) | {
        "id": row.get("id"),
        "input": _decode_prompt(parse_dict(row["prompt"]).get("raw")),
        "response": output,
        "system": provider.get("label") or provider.get("id"),
    }
    # A test without assertions passes, which says nothing about the output.
    if components and isinstance(passed := (ratings or [grading])[0].get("pass"), bool):
        comment = ratings[0].get("comment") if ratings else None
        fields["verdict"] = _build_verdict("pass" if passed else "fail", bool(ratings), comment)
    return [fields]


def _convert_csv_row(row: Row) -> list[Row]:
    """Return a row for each prompt, whose output column precedes its `Status` column."""
    names = list(row)
    output_columns = {
        names[index - 1]: name.removeprefix("Status")
        for index, name in enumerate(names)
        if index and re.fullmatch(r"Status( #\d+)?", name)
    }
    other_cells = {
        name: cell
        for name, cell in row.items()
        if name not in output_columns and not _RESULT_COLUMN.fullmatch(name)
    }
    variables = {
        name: row[name]
        for name in names[: names.index(next(iter(output_columns), "Status"))]
        if name != "Description"
    }
    rows = []
    for column, suffix in output_columns.items():
        status = row[f"Status{suffix}"]
        heading = _PROVIDER_PREFIX.fullmatch(column)
        if status not in ("PASS", "FAIL") or heading is None:
            continue
        reason = parse_text(row.get(f"Grader Reason{suffix}")) or ""
        fields = _convert_variables(variables) | {
            **{name: cell for name, cell in other_cells.items() if name not in variables},
            "input": _render_prompt(heading["template"], variables),
            "response": row[column],
            "system": heading["provider"],
        }
        if reason != "No assertions":
            is_manual = reason.startswith(_MANUAL_RATING_REASON)
            comment = row.get(f"Comment{suffix}") if is_manual else None
            fields["verdict"] = _build_verdict(status.lower(), is_manual, comment)
        rows.append(fields)
    return rows


def _build_verdict(label: str, is_manual: bool, comment: object) -> list[Annotation]:
    return [Annotation(value=label, comment=comment, origin="human" if is_manual else "model")]


def _convert_variables(variables: Row) -> Row:
    """Keep a reference answer as such. Other variables are already part of the prompt."""
    return {
        name if get_field(name) == "reference" else f"vars.{name}": value
        for name, value in variables.items()
    }


def _decode_prompt(prompt: object) -> object:
    messages = decode_container(prompt)
    is_chat = isinstance(messages, list) and messages and all(map(is_message, messages))
    return messages if is_chat else prompt


def _render_prompt(template: str, variables: Row) -> str:
    """Fill in `template`. A CSV has no rendered prompt, and may have a label for a template."""
    texts = {name: parse_text(value) or "" for name, value in variables.items()}
    placeholders = set(_PLACEHOLDER.findall(template))
    if not texts or (placeholders and placeholders <= texts.keys()):
        return _PLACEHOLDER.sub(lambda match: texts.get(match[1], match[0]), template)
    texts = {name: text for name, text in texts.items() if get_field(name) != "reference"}
    if len(texts) == 1:
        return texts.popitem()[1]
    return "\n".join(f"{name}: {text}" for name, text in texts.items())


FORMATS = (
    ForeignFormat("promptfoo", {"prompt", "provider", "success", "vars"}.issubset, _convert_result),
    ForeignFormat("promptfoo", _CSV_COLUMNS.issubset, _convert_csv_row),
)
