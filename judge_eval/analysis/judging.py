"""Load and call the judge of an analysis."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.formatting import format_count
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics, RubricSource, load_rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.factory import load_judge
from judge_serve.judges.base import Judge
from judge_serve.options import JudgeOptions

JudgeSource = str | Path | Judge


def load_options(options: Mapping[str, Any], *judges: JudgeSource | None) -> JudgeOptions:
    """Validate `options`. The cache defaults to on if any of `judges` may call a paid API."""
    specs = [str(judge) for judge in judges if not isinstance(judge, Judge)]
    may_call_api = any(
        spec.startswith(("openai:", "anthropic:")) or spec.endswith((".yaml", ".yml"))
        for spec in specs
    )
    return validate_model(JudgeOptions, {"cache": may_call_api, **options}, "options")


@contextmanager
def use_judge(
    judge: JudgeSource, rubrics: RubricSource, options: Mapping[str, Any] | JudgeOptions
) -> Iterator[tuple[Judge, Rubrics]]:
    """Yield the judge and its rubrics merged with `rubrics`.

    A spec is loaded with `options` and closed on exit. A `Judge` instance stays open.
    """
    if isinstance(judge, Judge):
        if options and not isinstance(options, JudgeOptions):
            raise InputError(f"The judge is already open; pass {', '.join(options)} to Judge.load.")
        yield judge, judge.merge_rubrics(load_rubrics(rubrics))
        return
    if not isinstance(options, JudgeOptions):
        options = load_options(options, judge)
    with load_judge(str(judge), load_rubrics(rubrics), options) as loaded_judge:
        yield loaded_judge, loaded_judge.rubrics


def judge_allowing_missing(judge: Judge, items: Sequence[Item]) -> list[Verdict]:
    """Judge `items`. Items that a recorded judge lacks get failed verdicts instead of an error."""
    if not items:
        return []
    return judge.judge_all(items) if judge.accepts_new_items else judge.judge_batch(items)


def note_failures(verdicts: Sequence[Verdict], notes: list[str]) -> None:
    """Append to `notes` the number of failed `verdicts` and the first error, if any failed."""
    if failures := [verdict for verdict in verdicts if verdict.error]:
        first = failures[0]
        notes.append(
            f"{len(failures):,} of {format_count(len(verdicts), 'verdict')} failed, such as "
            f"{first.id} ({first.rubric}): {first.error}"
        )
