"""Prometheus's Feedback Collection and Preference Collection rows."""

import math
import re
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from judge_core.datasets.formats.base import (
    ForeignFormat,
    UnsupportedExampleError,
    drop_columns,
    get_provenance,
)
from judge_core.datasets.values import Row, parse_list, parse_name, parse_text
from judge_core.errors import InputError
from judge_core.schema.item import Example

_SCORE_TASK = (
    "Below are a request, one response to it, sometimes a reference answer, and a rubric.\n"
    "Assess the response on that rubric alone. Give your reasons first. "
    "End with [RESULT] and a whole number from 1 to 5, and add nothing after it."
)
_PAIR_TASK = (
    "Below are a request, two responses to it, sometimes a reference answer, and a rubric.\n"
    "Compare the responses on that rubric alone. Give your reasons first. "
    "End with [RESULT] and the letter of the better one, A or B, and add nothing after it."
)
_SECTION_TITLES = {
    "input": "(?:The instruction to evaluate|Instruction)",
    "response": "Response to evaluate",
    "response_a": "Response A(?: to evaluate)?",
    "response_b": "Response B(?: to evaluate)?",
    "reference": r"Reference Answer(?: \(Score \d+\))?",
    "rubric": "Score Rubrics?",
    "end": "Feedback",
}
_TITLE_GROUPS = "|".join(f"(?P<{name}>{title})" for name, title in _SECTION_TITLES.items())
_HEADING = re.compile(f"^###(?:{_TITLE_GROUPS}): ?\n?", re.MULTILINE)
_HEADING_LOOKALIKE = re.compile(
    r"^(?=[ \t]*### ?(?:Task Description|The instruction|Instruction|Response|Reference Answer"
    r"|Score Rubric|Feedback)[^\n:]{0,20}:)",
    re.MULTILINE | re.IGNORECASE,
)
_LEVEL = re.compile(r"^Score (-?\d{1,9}): ?", re.MULTILINE)


def to_prometheus_row(example: Example) -> Row:
    """Return `example` with both the judging prompt and the `orig_` columns.

    Raises:
        UnsupportedExampleError: It is neither a score from 1 to 5 nor a pair with a winner.
    """
    item, rubric, gold_label = example.item, example.item.rubric, example.gold_label
    if not rubric.is_pairwise and (rubric.kind, rubric.scale) != ("score", (1, 5)):
        raise UnsupportedExampleError("Prometheus has only scores from 1 to 5, and pairs")
    if gold_label in (None, "tie"):
        raise UnsupportedExampleError("Prometheus has no ties, nor pairs without a majority")
    instruction = "\n\n".join(filter(None, [item.input_text, *item.context]))
    reference, feedback = "\n\n".join(item.reference), example.feedback or ""
    if rubric.is_pairwise:
        label = str(gold_label)
        columns = {"orig_response_A": item.response_a, "orig_response_B": item.response_b}
        columns["orig_preference"] = label
        sections = {
            "Task Description": _PAIR_TASK,
            "Instruction": instruction,
            "Response A": item.response_a,
            "Response B": item.response_b,
            "Reference Answer": reference or None,
            "Score Rubric": f"[{rubric.criteria}]",
        }
    else:
        label = str(math.floor(gold_label + 0.5))
        columns = {"orig_response": item.response, "orig_score": label}
        for score in rubric.labels:
            columns[f"orig_score{score}_description"] = rubric.levels.get(str(score), "")
        levels = [f"Score {score}: {text}" for score, text in sorted(rubric.levels.items())]
        sections = {
            "Task Description": _SCORE_TASK,
            "The instruction to evaluate": instruction,
            "Response to evaluate": item.response,
            "Reference Answer (Score 5)": reference or None,
            "Score Rubrics": "\n".join([f"[{rubric.criteria}]", *levels]),
        }
    prompt = "".join(
        f"###{title}:\n{_HEADING_LOOKALIKE.sub(r'\\', text)}\n\n"
        for title, text in sections.items()
        if text is not None
    )
    return {
        "instruction": f"{prompt}###Feedback: ",
        "input": "",
        "output": f"{feedback} [RESULT] {label}".lstrip(),
        "orig_instruction": instruction,
        "orig_reference_answer": reference,
        "orig_criteria": rubric.criteria,
        "orig_feedback": feedback,
        **columns,
        **get_provenance(example),
    }


def _convert_orig_columns(row: Row) -> list[Row]:
    is_pair = "orig_response" not in row or any(row.get(f"orig_response_{side}") for side in "AB")
    levels = {level: row.get(f"orig_score{level}_description") for level in range(1, 6)}
    suffixes = {"response_a": "_A", "response_b": "_B"} if is_pair else {"response": ""}
    fields = {
        **drop_columns(row, "orig_.*|instruction|input|output|messages"),
        "rubric": _build_rubric(row["orig_criteria"], levels, is_pair),
        "input": row["orig_instruction"],
        **{name: row.get(f"orig_response{suffix}") for name, suffix in suffixes.items()},
        "reference": row.get("orig_reference_answer"),
        "label": row.get("orig_preference" if is_pair else "orig_score"),
        "feedback": row.get("orig_feedback"),
    }
    return [_mark_model_labelled(fields)]


def _convert_prompt(row: Row) -> list[Row]:
    """Parse the judging prompt in `instruction`. A row with any other instruction is unchanged."""
    prompt = row["instruction"]
    is_prompt = isinstance(prompt, str) and "###Score Rubric" in prompt
    sections = _split_sections(prompt) if is_prompt else {}
    if not {"input", "rubric"} < set(sections):
        return [row]
    criteria, *parts = _LEVEL.split(sections["rubric"])
    levels = {int(n): text.strip() for n, text in zip(parts[::2], parts[1::2], strict=True)}
    criteria = re.sub(r"^\[(.*)\]$", r"\1", criteria.strip(), flags=re.DOTALL)
    consumed = "instruction|input|output|messages|response_source|(gpt4|human)_(score|feedback)"
    fields = drop_columns(row, consumed) | sections
    fields["rubric"] = _build_rubric(criteria, levels, "response_a" in sections)
    fields.setdefault("system", row.get("response_source"))
    feedback, marker, label = (parse_text(row.get("output")) or "").rpartition("[RESULT]")
    if marker:
        fields |= {"label": label, "feedback": feedback.strip().removeprefix("Feedback:")}
    elif scores := parse_list(row.get("human_score")):
        fields |= {"labels": _build_votes_by_rater("human", scores), "label_source": "human"}
    elif scores := parse_list(row.get("gpt4_score")):
        fields["labels"] = _build_votes_by_rater("gpt4", scores)
        fields["feedback"] = _select_critique(scores, parse_list(row.get("gpt4_feedback")))
    return [_mark_model_labelled(fields)]


def _mark_model_labelled(row: Row) -> Row:
    """Prometheus's labels and feedback come from GPT-4, unless the row states another source."""
    return row | {name: row.get(name) or "model" for name in ("label_source", "feedback_source")}


def _build_rubric(criteria: Any, levels: Mapping[int, Any], is_pair: bool) -> Row:
    if is_pair:
        return {"kind": "pairwise", "ties": False, "criteria": criteria}
    descriptions = {str(level): text for level, text in levels.items() if parse_name(text)}
    scale = [min([1, *levels]), max([5, *levels])]
    return {"kind": "score", "criteria": criteria, "scale": scale, "levels": descriptions}


def _split_sections(prompt: str) -> dict[str, str]:
    headings = list(_HEADING.finditer(prompt))
    ends = [*(heading.start() for heading in headings[1:]), len(prompt)]
    sections = {
        str(heading.lastgroup): prompt[heading.end() : end].removesuffix("\n").removesuffix("\n")
        for heading, end in zip(headings, ends, strict=False)
    }
    if len(sections) < len(headings):
        raise InputError(
            "a ### heading repeats in the Prometheus prompt, so its sections are ambiguous. "
            "Give the sections as orig_* columns, or remove the row."
        )
    sections.pop("end", None)
    return sections


def _build_votes_by_rater(rater: str, scores: list[Any]) -> Row:
    return {f"{rater}_{number}": score for number, score in enumerate(scores, 1)}


def _select_critique(scores: list[Any], critiques: list[Any]) -> Any:
    """Return the sampled critique whose score is nearest the mean score."""
    pairs = [(s, c) for s, c in zip(scores, critiques, strict=False) if s in range(1, 6)]
    if not pairs:
        return critiques[0] if len(critiques) == 1 else None
    mean_score = fmean(score for score, _ in pairs)
    return min(pairs, key=lambda pair: abs(pair[0] - mean_score))[1]


FORMATS = (
    ForeignFormat(
        "Prometheus", {"orig_instruction", "orig_criteria"}.issubset, _convert_orig_columns
    ),
    ForeignFormat(
        "Prometheus",
        lambda names: "instruction" in names and "response" not in names,
        _convert_prompt,
    ),
)
