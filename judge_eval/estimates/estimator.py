"""Collect a judge's verdicts on a run and a labelled sample, and estimate each quantity."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import numpy as np

from judge_core.datasets import ReadOptions, TableSource, read_items
from judge_core.datasets.golden import GoldenSource
from judge_core.errors import InputError
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, RubricSource
from judge_core.schema.verdict import Verdict
from judge_eval.analysis import (
    JudgeSource,
    exclude_seen_examples,
    get_systems,
    group_by_rubric,
    judge_allowing_missing,
    note_failures,
    use_judge,
)
from judge_eval.analysis.filters import validate_independent_labels
from judge_eval.display import to_single_line
from judge_eval.estimates.quantity import (
    CorrectionMethod,
    EncodedVerdicts,
    estimate_quantity,
    validate_sample,
)
from judge_eval.estimates.result import Estimates
from judge_eval.estimates.sample import match_sample_to_run, read_sample, select_system_sample
from judge_eval.metrics.bootstrap import Array
from judge_eval.scale import LabelScale
from judge_serve.judges.base import Judge


def estimate(
    judge: JudgeSource,
    items: TableSource,
    labels: GoldenSource,
    rubrics: RubricSource = None,
    *,
    rubric: str | None = None,
    system: str | None = None,
    method: CorrectionMethod = "auto",
    labelled_verdicts: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Estimates:
    """Estimate the rate or mean score that human raters would give a run.

    Args:
        judge: A judge, or a spec for `Judge.load`.
        items: The unlabelled run.
        labels: The labelled sample, or a list of such files.
        rubrics: Rubrics in addition to the judge's.
        rubric: Estimate only the rubric with this name.
        system: Estimate only for this system's rows.
        method: The correction. `auto` is `ppi` if the sample is a subset of the run.
        labelled_verdicts: The judge's recorded verdicts on the sample, if in a separate file.
        columns: Maps fields to column names.
        label_map: Maps cell values to labels.
        encoding: The codec of text files. Defaults to UTF-8.
        skip_invalid: Write invalid rows to a file and continue.
        out: Also write the result to this JSON file.
        overwrite: Replace `out` if it exists.
        **options: Passed to `Judge.load`.

    Raises:
        InputError: No quantity can be estimated.
    """
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    if method not in get_args(CorrectionMethod):
        raise InputError(f"`method` must be auto, ppi or formula, got {method!r}.")
    validate_output_paths(
        [out], [judge, items, labels, rubrics, labelled_verdicts], overwrite=overwrite
    )
    notes: list[str] = []
    with use_judge(judge, rubrics, options) as (judge, rubrics):
        read_options["default_columns"] = judge.default_columns
        run = read_items(items, rubrics, **read_options)
        sample = read_sample(labels, rubrics, notes, **read_options)
        sample_judge = Judge.load(labelled_verdicts, rubrics) if labelled_verdicts else None
        validate_independent_labels(sample_judge or judge, labels, sample, columns)
        result = estimate_run(judge, run, sample, rubric, system, method, sample_judge)
    result.notes = notes + result.notes
    if not result.estimates:
        reasons = [f"{name}: {reason}" for name, reason in result.refused.items()]
        raise InputError("\n".join(map(to_single_line, reasons + result.notes)))
    result.save(out)
    return result


def estimate_run(
    judge: Judge,
    run: list[Item],
    sample: list[Example],
    rubric_name: str | None,
    system: str | None,
    method: CorrectionMethod = "auto",
    sample_judge: Judge | None = None,
) -> Estimates:
    """Like `estimate`, on rows that are already read. Errors are returned in `refused`."""
    result = Estimates(estimates=[], refused={})
    runs = group_by_rubric(_filter_by_system(run, system), rubric_name)
    samples = group_by_rubric(exclude_seen_examples(sample, judge, result.notes))
    for rubric, items in runs.items():
        if rubric in samples:
            _estimate_rubric(result, items, samples[rubric], judge, sample_judge, system, method)
        else:
            result.refused[rubric.name] = "No labelled row has this rubric."
    return result


def _estimate_rubric(
    result: Estimates,
    run: list[Item],
    sample: list[Example],
    judge: Judge,
    sample_judge: Judge | None,
    system: str | None,
    method: CorrectionMethod,
) -> None:
    rubric = run[0].rubric
    require_unique_ids = not judge.accepts_new_items and sample_judge is None
    sample, matched_items = match_sample_to_run(sample, run, require_unique_ids)
    if system:
        sample = select_system_sample(system, sample, result.notes)
    system = system or (_find_common_system(run) if rubric.is_pairwise else None)
    sample_items = [example.item for example in sample]
    matched = [item for item in dict.fromkeys(sample_items) if item in matched_items]
    unmatched = [item for item in sample_items if item not in matched_items]
    if matched and unmatched:
        result.notes.append(
            f"{rubric.name}: {len(unmatched):,} of {len(sample):,} labelled rows, such as "
            f"{unmatched[0].id!r}, are not rows of the run."
        )
    verdicts: dict[Item, Verdict] = {}

    def collect_verdicts(source: Judge, items: list[Item]) -> None:
        verdicts.update(zip(items, judge_allowing_missing(source, items), strict=True))

    collect_verdicts(judge, matched)
    collect_verdicts(sample_judge or judge, unmatched)
    valid_quantities = {}
    for quantity, scale in _build_quantity_scales(rubric, system).items():
        gold = _orient_values(system, sample_items, scale.encode_gold_labels(sample))
        sample_verdicts = _encode_verdicts(sample_items, verdicts, scale, system)
        with _record_input_error(result, rubric, quantity):
            validate_sample(scale, gold, sample_verdicts)
            valid_quantities[quantity] = scale, gold, sample_verdicts
    if valid_quantities:
        collect_verdicts(judge, [item for item in run if item not in verdicts])
    note_failures(list(verdicts.values()), result.notes)
    for quantity, (scale, gold, sample_verdicts) in valid_quantities.items():
        run_verdicts = _encode_verdicts(run, verdicts, scale, system)
        with _record_input_error(result, rubric, quantity):
            result.estimates.append(
                estimate_quantity(
                    quantity, scale, gold, sample_verdicts, run_verdicts, not unmatched, method
                )
            )


@contextmanager
def _record_input_error(result: Estimates, rubric: Rubric, quantity: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        result.refused[f"{rubric.name}: {quantity}"] = str(error)


def _build_quantity_scales(rubric: Rubric, system: str | None) -> dict[str, LabelScale]:
    if rubric.kind == "choice":
        return {f"rate of {label}": LabelScale(rubric, label) for label in rubric.labels}
    names = {"score": "mean score", "pairwise": f"win rate of {system or 'A'}"}
    return {names.get(rubric.kind, "pass rate"): LabelScale(rubric)}


def _encode_verdicts(
    items: Sequence[Item],
    verdicts_by_item: Mapping[Item, Verdict],
    scale: LabelScale,
    system: str | None,
) -> EncodedVerdicts:
    verdicts = [verdicts_by_item[item] for item in items]
    return EncodedVerdicts(
        _orient_values(system, items, scale.encode_verdicts(verdicts)),
        _orient_values(system, items, scale.compute_expected_values(verdicts)),
        np.array([item.group for item in items], dtype=object),
    )


def _orient_values(system: str | None, items: Sequence[Item], values: Array) -> Array:
    """Convert the `values` of response A to those of `system`, which may be A or B."""
    if system is None:
        return values
    return np.where([item.system_b == system for item in items], 1 - values, values)


def _filter_by_system(items: list[Item], system: str | None) -> list[Item]:
    if system is None:
        return items
    system_items = [item for item in items if get_systems(item).count(system) == 1]
    if not system_items:
        names = sorted({name for item in items for name in get_systems(item) if name})
        raise InputError(
            f"No row of the run is from the system {system!r}. "
            f"The systems are: {', '.join(names[:20]) or 'none'}."
        )
    return system_items


def _find_common_system(pairs: Sequence[Item]) -> str | None:
    """Return the system that is in every pair, or None to report the win rate of side A."""
    for system in get_systems(pairs[0]):
        if system and all(get_systems(pair).count(system) == 1 for pair in pairs):
            return system
    if len({pair.system_a for pair in pairs}) == 1:
        return None
    raise InputError(
        "The pairs compare several systems. Name one with --system, or use `judge rank`."
    )
