"""Measure the metrics that a gate's checks need, then run the checks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from judge_core.datasets import ReadOptions, TableSource, read_items
from judge_core.datasets.golden import read_labelled_source
from judge_core.datasets.splits import select_holdout_candidates
from judge_core.errors import InputError
from judge_core.filesystem import write_text_atomic
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics, RubricSource
from judge_core.schema.verdict import Verdict
from judge_eval.analysis import (
    JudgeSource,
    exclude_seen_examples,
    exclude_targeted_examples,
    load_options,
    use_judge,
)
from judge_eval.analysis.filters import is_recording_of, is_teacher_of, validate_verdict_column
from judge_eval.estimates.estimator import estimate_run
from judge_eval.estimates.sample import read_sample
from judge_eval.gates.baseline import (
    LAST_RUN,
    Baseline,
    build_last_run_baseline,
    build_manifest_baseline,
)
from judge_eval.gates.checks import AUXILIARY_METRICS, Check, Threshold, check_remaining_rubrics
from judge_eval.gates.measurement import build_rate_metrics, measure_agreement
from judge_eval.gates.result import GateResult, is_replaceable_output
from judge_eval.gates.snapshot import MetricsSnapshot, RubricMetrics, is_snapshot_path
from judge_eval.judge_results import collect_results
from judge_eval.metrics.partitions import hash_examples, select_scorable_examples
from judge_eval.metrics.registry import OPTIONAL_METRICS
from judge_serve.judges.base import Judge
from judge_serve.judges.recorded import RecordedJudge

DEFAULT_MARGIN = 0.05
DEFAULT_DRIFT_MARGIN = 0.1
"""Wider, because it compares two independent samples."""


def gate(
    judge: JudgeSource,
    golden: TableSource | None = None,
    rubrics: RubricSource = None,
    *,
    minimum: Mapping[str, float | str] | None = None,
    maximum: Mapping[str, float | str] | None = None,
    last: str | Path | None = None,
    drift: bool = False,
    margin: float | None = None,
    items: TableSource | None = None,
    system: str | None = None,
    rubric: str | None = None,
    subject: str | None = None,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    out: str | Path | None = None,
    junit: str | Path | None = None,
    summary: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> GateResult:
    """Check a judge's agreement, or a system's corrected rate, against thresholds and baselines.

    A rubric whose agreement no requested check covers must reach Spearman 0.7 or kappa 0.6.

    Args:
        judge: A judge, or a spec for `Judge.load`. Without `golden`, a report or a gate's JSON.
        golden: The labelled rows.
        rubrics: Rubrics in addition to the judge's.
        minimum: Maps METRIC or RUBRIC.METRIC to its lowest acceptable value.
        maximum: Maps METRIC or RUBRIC.METRIC to its highest acceptable value.
        last: A gate's JSON, a report or a verdict file to be no worse than.
        drift: Be no worse than the metrics in the judge's manifest.
        margin: The acceptable drop. Defaults to 0.05 for `last` and 0.1 for `drift`.
        items: A system's run, for the metrics `rate` and `mean_score`.
        system: Use only this system's rows of `items`.
        rubric: Check only the rubric with this name.
        subject: The judge to check, in a report of several.
        columns: Maps fields to column names.
        label_map: Maps cell values to labels.
        encoding: The codec of text files. Defaults to UTF-8.
        skip_invalid: Write invalid rows to a file and continue.
        out: Also write the result to this JSON file.
        junit: Also write JUnit XML to this file.
        summary: Also write Markdown to this file.
        overwrite: Replace outputs that no gate wrote.
        **options: Passed to `Judge.load`.
    """
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    thresholds = [Threshold.parse(*entry, True) for entry in (minimum or {}).items()]
    thresholds += [Threshold.parse(*entry, False) for entry in (maximum or {}).items()]
    has_rate_threshold = any(threshold.is_rate for threshold in thresholds)
    # A spec with a colon, such as openai:MODEL, is not a path.
    is_path = isinstance(judge, str | Path) and ":" not in str(judge)
    if golden is None and is_path and not Path(str(judge)).exists():
        raise InputError(
            f"{judge} does not exist. Check the path or, if it names a model, add GOLDEN."
        )
    if golden is None and (drift or rubrics or items is not None or not is_snapshot_path(judge)):
        raise InputError(
            "GOLDEN is required, as in `judge gate JUDGE GOLDEN`, unless JUDGE is a report and "
            "--rubrics, --drift and --items are not set."
        )
    if last and (golden is None or items is not None) and not is_snapshot_path(last):
        raise InputError(f"--last must be a report or a gate's --out here, got {last}.")
    if items is None and (has_rate_threshold or system):
        raise InputError("A corrected rate and --system need a run. Pass the run with --items.")
    if items is not None and not (has_rate_threshold or last):
        raise InputError("--items needs a threshold, as in --min rate=0.9, or --last.")
    if margin is not None and not 0 <= margin < math.inf:
        raise InputError(f"--margin must be finite and at least 0, got {margin}.")
    _validate_outputs([out, junit, summary], overwrite, judge, golden, rubrics, last, items)
    last_run: MetricsSnapshot | RecordedJudge | None = None
    if last and is_snapshot_path(last):
        last_run = MetricsSnapshot.load(Path(last), subject)
    elif last:
        last_run = RecordedJudge(last, {})

    examples: list[Example] = []
    drift_baseline = None
    if golden is None:
        snapshot = MetricsSnapshot.load(Path(str(judge)), subject)
        notes = list(snapshot.notes)
    else:
        snapshot, notes = MetricsSnapshot(), []
        # The cache is off by default: it would hide a change in the model behind an API.
        judge_options = load_options({"cache": False} | options)
        with use_judge(judge, rubrics, judge_options) as (live_judge, rubrics):
            read_options["default_columns"] = live_judge.default_columns
            golden = list(golden) if isinstance(golden, Iterator) else golden
            labelled = read_labelled_source(golden, rubrics, **read_options)
            validate_verdict_column(live_judge, labelled, columns)
            if drift:
                drift_baseline = _build_drift_baseline(live_judge, labelled)
            if items is not None:
                run = read_items(items, rubrics, **read_options)
                sample = read_sample(labelled, rubrics, notes)
                estimates = estimate_run(live_judge, run, sample, rubric, system)
                snapshot.rates = build_rate_metrics(estimates, _index_rubrics(run), sample)
                notes += estimates.notes
            if items is None or drift or not all(threshold.is_rate for threshold in thresholds):
                examples = _select_examples(labelled, live_judge, notes)
                all_rubrics = _find_rubrics(golden, labelled, live_judge, rubrics, read_options)
                _measure_judge(live_judge, all_rubrics, examples, thresholds, rubric, snapshot)
            if is_teacher_of(live_judge, select_holdout_candidates(labelled)):
                snapshot.block_all("the judge's own model wrote the labels")
            if is_recording_of(live_judge, golden, labelled):
                snapshot.block_all("JUDGE and GOLDEN are the same file or copies of one")
    if _is_same_file(judge, last):
        snapshot.block_all("JUDGE and --last are the same file")

    agreement = _select_rubric(snapshot.agreement, rubric)
    rates = _select_rubric(snapshot.rates, rubric)
    checks: list[Check] = []
    auxiliary_checks: list[Check] = []
    for threshold in thresholds:
        destination = auxiliary_checks if threshold.metric in AUXILIARY_METRICS else checks
        destination += threshold.check_rubrics(rates if threshold.is_rate else agreement)

    def check_baseline(
        baseline: Baseline, current: Mapping[str, RubricMetrics], default_margin: float
    ) -> None:
        checks.extend(baseline.check_rubrics(current, default_margin if margin is None else margin))
        if rubric is None:
            checks.extend(baseline.check_missing_rubrics(current))

    if isinstance(last_run, MetricsSnapshot) and items is not None:
        ordered_rates, last_rates = _exclude_choices(rates), _exclude_choices(last_run.rates)
        if not ordered_rates:
            raise InputError(
                "The labels of a choice rubric are unordered, so --last cannot compare their "
                "rates. Set a threshold instead, as in --max rate:LABEL=0.1."
            )
        check_baseline(Baseline(LAST_RUN, last_rates), ordered_rates, DEFAULT_MARGIN)
    elif last_run is not None:
        baseline = build_last_run_baseline(last_run, snapshot, examples)
        check_baseline(baseline, agreement, DEFAULT_MARGIN)
    if drift_baseline:
        check_baseline(drift_baseline, agreement, DEFAULT_DRIFT_MARGIN)
    checks += [*check_remaining_rubrics(checks, agreement, rates), *auxiliary_checks]

    result = GateResult(checks=checks, snapshot=snapshot, notes=list(dict.fromkeys(notes)))
    result.save(out)
    for path, render in ((junit, result.render_junit), (summary, result.markdown)):
        if path:
            write_text_atomic(Path(path), render())
    return result


def _validate_outputs(paths: Sequence[str | Path | None], overwrite: bool, *inputs: object) -> None:
    """CI reruns a gate, so its earlier outputs are replaced without `overwrite`."""
    # An earlier output may lie inside an input directory, such as that of a report.
    files = [
        source
        for source in inputs
        if not (isinstance(source, str | Path) and Path(source).is_dir())
    ]
    validate_output_paths(paths, files, overwrite=True)
    other_paths = [path for path in paths if path and not is_replaceable_output(Path(path))]
    validate_output_paths(other_paths, inputs, overwrite=overwrite)


def _is_same_file(*sources: object) -> bool:
    paths = [Path(source) for source in sources if isinstance(source, str | Path)]
    return len(paths) == 2 and all(map(Path.exists, paths)) and paths[0].samefile(paths[1])


def _build_drift_baseline(judge: Judge, examples: Sequence[Example]) -> Baseline:
    if not (judge.manifest and judge.manifest.metrics):
        raise InputError(
            "--drift compares with the metrics in a fitted judge's judge.json, and this judge has "
            "none. Pass an earlier report to --last instead."
        )
    rubrics = _index_rubrics(example.item for example in examples)
    return build_manifest_baseline(judge.manifest, rubrics)


def _index_rubrics(items: Iterable[Item]) -> Rubrics:
    return {item.rubric.name: item.rubric for item in items}


def _find_rubrics(
    golden: TableSource,
    labelled: list[Example],
    judge: Judge,
    rubrics: Rubrics,
    read_options: ReadOptions,
) -> Rubrics:
    """Return the rubrics that have labels, and those of `rubrics` that have rows or verdicts."""
    unlabelled = {}
    with suppress(InputError):  # An annotation sheet does not follow the column mapping.
        unlabelled = _index_rubrics(read_items(golden, rubrics, **read_options))
    if isinstance(judge, RecordedJudge):
        unlabelled |= {name: rubrics[name] for name in rubrics if name in judge.rubric_names}
    unlabelled = {name: rubric for name, rubric in unlabelled.items() if rubric.kind != "rule"}
    return unlabelled | _index_rubrics(example.item for example in labelled)


def _select_examples(labelled: list[Example], judge: Judge, notes: list[str]) -> list[Example]:
    # Targeted rows are harder than average, so they would look like a regression.
    examples = exclude_seen_examples(exclude_targeted_examples(labelled, notes), judge, notes)
    return select_scorable_examples(examples)[0]


def _measure_judge(
    judge: Judge,
    rubrics: Rubrics,
    examples: list[Example],
    thresholds: list[Threshold],
    rubric_name: str | None,
    snapshot: MetricsSnapshot,
) -> None:
    """Judge `examples`, and store in `snapshot` the agreement under each of `rubrics`."""
    # The entry of a rubric without usable labels keeps it from being skipped silently.
    blocker = "it has no usable labels; add them, or select another rubric with --rubric"
    unmeasured = {
        name: RubricMetrics(kind=rubric.kind, blocker=blocker) for name, rubric in rubrics.items()
    }
    # A dry run without verdicts rejects a mistyped check before any verdict is paid for.
    dry_run = _select_rubric(unmeasured | measure_agreement(examples, []), rubric_name)
    for threshold in thresholds:
        if not threshold.is_rate and threshold.metric not in OPTIONAL_METRICS:
            threshold.check_rubrics(dry_run)
    items = [example.item for example in examples]
    selected_items = [item for item in items if item.rubric.name == rubric_name]
    results = collect_results(judge, selected_items or items)
    verdicts, snapshot.fold_count = results.verdicts, results.fold_count
    agreement = unmeasured | measure_agreement(examples, verdicts, results.fold_count)
    snapshot.agreement = _select_rubric(agreement, rubric_name) if selected_items else agreement
    # The hash covers every rubric, so that runs with and without `rubric_name` can be paired.
    snapshot.rows_hash = hash_examples(examples)
    snapshot.verdicts = [
        Verdict(id=verdict.id, rubric=verdict.rubric, label=verdict.label, score=verdict.score)
        for verdict in verdicts
    ]


def _select_rubric(
    metrics_by_rubric: dict[str, RubricMetrics], name: str | None
) -> dict[str, RubricMetrics]:
    """Keep only the entry `name`, if set. A selected aggregate is checked like a rubric."""
    if name is None or not metrics_by_rubric:
        return metrics_by_rubric
    if name not in metrics_by_rubric:
        names = ", ".join(metrics_by_rubric)
        raise InputError(f"There is no rubric {name!r} to check. Use one of: {names}.")
    return {name: metrics_by_rubric[name].model_copy(update={"is_aggregate": False})}


def _exclude_choices(rates: Mapping[str, RubricMetrics]) -> dict[str, RubricMetrics]:
    return {name: metrics for name, metrics in rates.items() if metrics.kind != "choice"}
