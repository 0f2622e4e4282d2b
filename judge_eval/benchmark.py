"""Benchmark several judges against a golden set."""

import json
import logging
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from judge_core.datasets import TableSource
from judge_core.datasets.golden import read_labelled_source
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.manifest import MANIFEST_FILENAME
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics, RubricSource, load_rubrics
from judge_eval.analysis import load_options
from judge_eval.analysis.filters import validate_independent_labels
from judge_eval.judge_results import (
    JudgeResults,
    collect_results,
    get_verdict_path,
    resolve_feedback_mode,
)
from judge_eval.metrics.partitions import hash_examples, select_scorable_examples
from judge_eval.report import Report, ReportOptions, build_report
from judge_eval.report.schema import REPORT_FILENAMES
from judge_serve.batch.runner import RunSummary, run
from judge_serve.factory import load_judge
from judge_serve.judges.base import Judge
from judge_serve.judges.recorded import RecordedJudge
from judge_serve.options import FeedbackMode

logger = logging.getLogger(__name__)

__all__ = ["JudgeResults", "Report", "bench", "build_report", "collect_results"]


def bench(
    golden: TableSource,
    rubrics: RubricSource,
    judges: Mapping[str, str | Path | Judge],
    out: str | Path | None = None,
    *,
    subject: str | None = None,
    feedback: FeedbackMode = "none",
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Report:
    """Score each judge against the labels and return the report.

    Args:
        golden: The labelled rows.
        rubrics: The rubrics. None uses those of the judges.
        judges: The judges by name.
        out: The directory for the report and the verdicts. A rerun requests only missing verdicts.
        subject: The judge under evaluation. Defaults to `tuned`, a fitted judge, or the first.
        feedback: Whether judges generate feedback `before` or `after` the verdict.
        columns: The source column of each field.
        label_map: The label that each raw value stands for.
        encoding: The text encoding of `golden`. Defaults to UTF-8.
        skip_invalid: Whether to skip invalid rows instead of raising an error.
        overwrite: Whether to replace a different report in `out`, and all saved verdicts.
        **options: `margin`, `hourly_price` and `token_prices` (see `ReportOptions`), and the
            keyword arguments of `Judge.load`.
    """
    report_options = ReportOptions.pop_from(options, judges)
    directory = None if out is None else Path(out)
    # With `out`, the verdict files preserve paid results, and a cache would distort the timing.
    loaded, active_rubrics = open_judges(
        judges, rubrics, {"cache": False} | options if directory else options
    )
    if subject is not None and subject not in loaded:
        raise InputError(f"--subject is {subject!r}, but the judges are {', '.join(loaded)}.")
    examples = read_labelled_source(
        golden,
        active_rubrics,
        columns=columns,
        label_map=label_map,
        encoding=encoding,
        skip_invalid=skip_invalid,
        default_columns=_merge_default_columns(loaded, columns or {}),
    )
    for judge in loaded.values():
        validate_independent_labels(judge, golden, examples, columns)
    examples = _exclude_omitted_training_rows(examples, loaded)
    scorable, _ = select_scorable_examples(examples)
    if directory:
        outputs = [directory / filename for filename in REPORT_FILENAMES]
        outputs += [get_verdict_path(directory, n) for n in loaded if loaded[n].accepts_new_items]
        # A rerun replaces its own files, so `_prepare_output_directory` decides on `overwrite`.
        validate_output_paths(outputs, [golden, rubrics, judges], overwrite=True)
        _prepare_output_directory(directory, scorable, loaded, overwrite)
    items = [example.item for example in scorable]
    results = _run_judges(loaded, items, directory, feedback, overwrite)
    report = build_report(examples, results, subject=subject, specs=judges, options=report_options)
    if directory:
        report.save(directory, verdicts=False)
    return report


def open_judges(
    specs: Mapping[str, str | Path | Judge], rubrics: RubricSource, options: Mapping[str, Any]
) -> tuple[dict[str, Judge], Rubrics]:
    """Open the judges in `specs` with `options`, without loading model weights.

    Returns:
        The judges by name, and `rubrics` or, if there are none, the judges' rubrics.
    """
    if not specs:
        raise InputError("There is no judge to score. Pass one with --judge NAME=JUDGE.")
    explicit_rubrics = load_rubrics(rubrics)
    # Shared options share the spending cap. Autotuning would add its compilation to the timing.
    judge_options = load_options({"autotune": False, **options}, *specs.values())
    judges, errors = {}, []
    for name, spec in specs.items():
        try:
            judges[name] = (
                spec
                if isinstance(spec, Judge)
                else load_judge(str(spec), explicit_rubrics, judge_options)
            )
        except InputError as error:
            errors.append(f"judge {name!r}: {error}")
    if errors:
        raise InputError.from_messages(errors)
    return judges, explicit_rubrics or dict(ChainMap(*(j.rubrics for j in judges.values())))


def _merge_default_columns(
    judges: Mapping[str, Judge], columns: Mapping[str, str]
) -> dict[str, str]:
    """Merge the column mappings that `judges` were fitted with, unless they conflict."""
    merged: dict[str, str] = {}
    for judge in judges.values():
        for field, column in judge.default_columns.items():
            if merged.setdefault(field, column) != column and field not in columns:
                raise InputError(
                    f"The judges read {field} from different columns: {merged[field]!r} and "
                    f"{column!r}. Choose one with --column {field}=COLUMN."
                )
    return merged


def _exclude_omitted_training_rows(
    examples: list[Example], judges: Mapping[str, Judge]
) -> list[Example]:
    """Drop the rows that a recorded judge has no verdict for because it was trained on them."""
    for name, judge in judges.items():
        if isinstance(judge, RecordedJudge):
            held_out = [e for e in examples if not judge.is_omitted_training_row(e.item)]
            if 0 < len(held_out) < len(examples):
                excluded_count = len(examples) - len(held_out)
                logger.warning(
                    f"Excluding {format_count(excluded_count, 'row')} that {name} was trained on."
                )
                examples = held_out
    return examples


def _run_judges(
    judges: Mapping[str, Judge],
    items: Sequence[Item],
    directory: Path | None,
    feedback: FeedbackMode,
    overwrite: bool,
) -> dict[str, JudgeResults]:
    live = {name: judge for name, judge in judges.items() if judge.accepts_new_items}
    # Read recordings and dry-run the outputs first, so that errors precede any inference.
    results = {name: collect_results(judges[name], items) for name in judges if name not in live}
    # Saving only the prompt fields keeps saved verdicts valid when a metadata column changes.
    prompt_items = [
        replace(item, group="", system=None, system_a=None, system_b=None, extra={})
        for item in items
    ]
    jobs = {
        name: partial(
            run,
            judge,
            prompt_items,
            get_verdict_path(directory, name),
            feedback=resolve_feedback_mode(judge, items, feedback),
            overwrite=overwrite,
        )
        for name, judge in live.items()
        if directory
    }
    pending_counts = {name: job(dry_run=True).judged for name, job in jobs.items()}
    for name, judge in live.items():
        pending_count = pending_counts.get(name, len(items))
        logger.info(f"{name}: judging {pending_count:,} of {len(items):,} rows")
        results[name] = (
            _run_job(jobs[name], judge, items, pending_count)
            if directory
            else collect_results(judge, items, feedback)
        )
    return {name: results[name] for name in judges}


def _run_job(
    job: Callable[[], RunSummary], judge: Judge, items: Sequence[Item], pending_count: int
) -> JudgeResults:
    with judge:
        if pending_count:
            judge.start()  # Excludes model loading from the timing.
        path = job().path
    saved = collect_results(RecordedJudge(path, judge.rubrics), items)
    return replace(saved, identity=judge.identity, manifest=judge.manifest)


def _prepare_output_directory(
    directory: Path, examples: Sequence[Example], judges: Mapping[str, Judge], overwrite: bool
) -> None:
    if (directory / MANIFEST_FILENAME).exists():
        raise InputError(f"{directory} is a fitted judge with its report. Choose another --out.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create {directory}: {error.strerror}. Choose another --out."
        ) from error
    has_report = any((directory / filename).exists() for filename in REPORT_FILENAMES)
    if has_report and not overwrite and not _is_rerun(directory, examples, judges):
        raise InputError(
            f"{directory} holds a report on other rows or other judges. "
            "Choose another --out, or pass --overwrite, which reruns every judge. "
            f"To reuse saved verdicts, pass a file in {directory / 'verdicts'} as the judge."
        )


def _is_rerun(directory: Path, examples: Sequence[Example], judges: Mapping[str, Judge]) -> bool:
    try:
        previous = json.loads((directory / "report.json").read_bytes())
        has_same_rows: bool = previous["rows_hash"] == hash_examples(examples)
        return has_same_rows and set(previous["judges"]) <= set(judges)
    except OSError, ValueError, LookupError, TypeError:
        return False
