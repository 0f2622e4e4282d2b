"""Generation of critiques for rows that have only a label."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from judge_core.datasets import TableSource, read_examples
from judge_core.errors import EngineError, InputError
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, RubricSource, load_rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.batching import iter_index_batches
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import estimate_api_cost
from judge_train.data.critique_text import (
    SCORE_TOLERANCE,
    normalize_response_names,
    strip_stated_verdict,
)
from judge_train.data.output import (
    WriteSummary,
    read_previous_output,
    round_gold_label,
    write_examples,
)

logger = logging.getLogger(__name__)

VERIFICATION_RUBRIC = Rubric(
    name="supports_verdict",
    kind="pass_fail",
    criteria="The response is feedback that was written for the verdict in the request.",
    levels={
        "pass": "Its reasons are consistent with that verdict.",
        "fail": "It argues for another verdict, or says that the verdict was given to its author.",
    },
)
MIN_REJECTION_PROBABILITY = 0.8


class CritiqueOutcome(StrEnum):
    """The result of `critique` for one row. The values are the lines of its summary."""

    ADDED = "got a critique"
    EXISTING = "had a critique already"
    NO_GOLD_LABEL = "without: no majority, or a rule"
    NO_FEEDBACK = "without: the judge gave no feedback"
    REJECTED = "without: the feedback does not support the label"
    VERDICT_MISMATCH = "without: the recorded verdict is missing or differs from the label"


def critique(
    golden: TableSource,
    judge: str | Path | Judge,
    out: str | Path,
    rubrics: RubricSource = None,
    *,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> WriteSummary:
    """Copy `golden` to `out`, adding feedback that supports the label to rows that have none.

    Args:
        golden: The labelled rows, or their file.
        judge: The judge that writes the feedback, or recorded verdicts with feedback.
        out: The .jsonl file to write. A rerun keeps the critiques in it.
        rubrics: The rubrics that the rows name.
        columns: See `ReadOptions`, also for `label_map`, `encoding` and `skip_invalid`.
        overwrite: Whether to replace `out` instead of resuming it.
        **options: Passed to `Judge.load`. The cache is on unless `cache=False`.
    """
    out = Path(out)
    # An existing output is resumed, not rejected.
    validate_output_paths([out], [golden, judge, rubrics], overwrite=True)
    with open_cached_judge(judge, rubrics, options) as critic:
        all_rubrics = critic.rubrics | load_rubrics(rubrics)
        examples = read_examples(
            golden,
            all_rubrics,
            columns=columns,
            label_map=label_map,
            encoding=encoding,
            skip_invalid=skip_invalid,
            default_columns=critic.default_columns,
        )
        rows = {example.item.key: example for example in examples}
        previous_rows = read_previous_output(
            out, all_rubrics, lambda row: _is_same_row(row, rows.get(row.item.key)), overwrite
        )
        rows |= {key: example for key, example in previous_rows.items() if example.feedback}
        summary = WriteSummary(out, len(rows))
        pending_items = [example.item for example in rows.values() if needs_critique(example)]
        # One call writes each critique, and a shorter one verifies it.
        log_api_cost(critic, 2 * pending_items)
        try:
            for example, outcome in iter_critiques(critic, list(rows.values())):
                rows[example.item.key] = example
                summary.outcomes[outcome] += 1
        finally:
            if summary.outcomes:
                write_examples(out, rows.values(), all_rubrics)
    if summary.outcomes.keys() <= {CritiqueOutcome.NO_FEEDBACK, CritiqueOutcome.VERDICT_MISMATCH}:
        if not critic.accepts_new_items:
            raise InputError(
                "No recorded verdict has both the id and label of a row, and `feedback`. "
                "Pass verdicts on these rows, as `judge run --feedback after` writes them."
            )
        raise EngineError(
            f"The judge gave no feedback for any of the {len(rows):,} rows. "
            "`judge run --feedback after` on them shows the errors."
        )
    return summary


def open_cached_judge(
    judge: str | Path | Judge, rubrics: RubricSource, options: Mapping[str, Any]
) -> AbstractContextManager[Judge]:
    """Load `judge` with the cache on, so that a killed run does not repeat its calls."""
    if isinstance(judge, Judge):
        return nullcontext(judge)
    return Judge.load(judge, rubrics, **{"cache": True, **options})


def log_api_cost(judge: Judge, items: Sequence[Item]) -> None:
    """Log the estimated calls and cost of judging `items`, if `judge` calls an API."""
    if estimate := estimate_api_cost(judge, lambda: items):
        logger.info(str(estimate))


def needs_critique(example: Example) -> bool:
    """Return whether `example` has no feedback, and a gold label for feedback to support."""
    is_rule = example.item.rubric.kind == "rule"
    return not (example.feedback or is_rule or example.gold_label is None)


def iter_critiques(
    judge: Judge, examples: Sequence[Example]
) -> Iterator[tuple[Example, CritiqueOutcome]]:
    """Yield each of `examples`, with a critique if `judge` supplied one, in any order."""
    pending = [example for example in examples if needs_critique(example)]
    get_critiques = _generate_critiques if judge.accepts_new_items else _get_recorded_critiques
    items = [example.item for example in pending]
    for indices in iter_index_batches(items, judge.batch_size, "Writing critiques"):
        yield from get_critiques(judge, [pending[index] for index in indices])
    for example in examples:
        if example.feedback:
            yield example, CritiqueOutcome.EXISTING
        elif not needs_critique(example):
            yield example, CritiqueOutcome.NO_GOLD_LABEL


def add_verdict_feedback(example: Example, verdict: Verdict) -> Example:
    """Return `example` with the feedback of `verdict` as its critique, unless it was truncated."""
    is_truncated = (verdict.details or {}).get("feedback_cut_off")
    return _add_feedback(example, None if is_truncated else verdict.feedback)


def _add_feedback(example: Example, text: str | None) -> Example:
    if not (text := strip_stated_verdict(text or "")):
        return example
    if example.item.rubric.is_pairwise:
        text = normalize_response_names(text)
    return replace(example, feedback=text, feedback_source="model")


def _generate_critiques(
    judge: Judge, examples: Sequence[Example]
) -> Iterator[tuple[Example, CritiqueOutcome]]:
    texts = judge.generate_feedback(
        [example.item for example in examples], [round_gold_label(example) for example in examples]
    )
    candidates = [_add_feedback(*pair) for pair in zip(examples, texts, strict=True)]
    rejected_keys = _find_unsupported_keys(judge, [row for row in candidates if row.feedback])
    for example, candidate in zip(examples, candidates, strict=True):
        if not candidate.feedback:
            yield example, CritiqueOutcome.NO_FEEDBACK
        elif example.item.key in rejected_keys:
            yield example, CritiqueOutcome.REJECTED
        else:
            yield candidate, CritiqueOutcome.ADDED


def _find_unsupported_keys(judge: Judge, examples: Sequence[Example]) -> set[tuple[str, str]]:
    """Return the keys of the rows whose critique contradicts their label, according to `judge`."""
    if judge.manifest:  # A fitted judge is tuned to its rubrics, and unreliable on another.
        return set()
    verdicts = judge.judge_batch([_make_verification_item(example) for example in examples])
    return {
        example.item.key
        for example, verdict in zip(examples, verdicts, strict=True)
        if verdict.label == "fail"
        and (not verdict.probs or verdict.probs["fail"] >= MIN_REJECTION_PROBABILITY)
    }


def _make_verification_item(example: Example) -> Item:
    rubric, label = example.item.rubric, round_gold_label(example)
    verdict = str(label)
    if rubric.kind == "score":
        verdict += " on a scale from {} to {}".format(*rubric.scale)
    elif rubric.is_pairwise and label != "tie":
        verdict = f"Response {label} is better"
    if description := rubric.levels.get(str(label)):
        verdict += f" ({description})"
    return Item(
        id=example.item.id,
        rubric=VERIFICATION_RUBRIC,
        input=f"Criteria: {rubric.criteria}\nVerdict: {verdict}",
        response=example.feedback,
    )


def _get_recorded_critiques(
    judge: Judge, examples: Sequence[Example]
) -> Iterator[tuple[Example, CritiqueOutcome]]:
    verdicts = judge.judge_batch([example.item for example in examples], "after")
    for example, verdict in zip(examples, verdicts, strict=True):
        if not matches_gold_label(verdict, example):
            yield example, CritiqueOutcome.VERDICT_MISMATCH
        elif (critiqued := add_verdict_feedback(example, verdict)).feedback:
            yield critiqued, CritiqueOutcome.ADDED
        else:
            yield example, CritiqueOutcome.NO_FEEDBACK


def matches_gold_label(verdict: Verdict, example: Example) -> bool:
    """Return whether `verdict` equals the gold label of `example`, or is within 0.5 of a score."""
    if example.item.rubric.kind == "score" and verdict.label is not None:
        return abs(float(verdict.label) - example.gold_label) <= SCORE_TOLERANCE
    return verdict.label == example.gold_label


def _is_same_row(previous: Example, current: Example | None) -> bool:
    """Return whether the rows differ at most in a critique that `current` does not have."""
    if current is None:
        return False
    fields = (
        "item",
        "label",
        "labels",
        "label_source",
        *(["feedback"] if current.feedback else []),
    )
    return all(getattr(previous, name) == getattr(current, name) for name in fields)
