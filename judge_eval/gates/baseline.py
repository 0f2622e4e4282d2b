"""Non-inferiority checks against an earlier run or a judge's manifest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from judge_core.errors import InputError
from judge_core.manifest import JudgeManifest
from judge_core.schema.item import Example
from judge_core.schema.rubric import Rubrics
from judge_eval.display import format_interval
from judge_eval.gates.checks import Check, Outcome
from judge_eval.gates.measurement import measure_agreement, measure_paired_changes
from judge_eval.gates.snapshot import MetricsSnapshot, RubricMetrics, parse_intervals
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.bootstrap import Interval
from judge_eval.metrics.partitions import hash_examples
from judge_eval.metrics.registry import METRICS, MIN_COVERAGE
from judge_serve.judges.recorded import RecordedJudge

LAST_RUN = "the last run"


@dataclass
class Baseline:
    """Earlier metrics that the current ones must not be worse than."""

    name: str
    metrics: Mapping[str, RubricMetrics]
    has_same_rows: bool = False
    paired_changes: Mapping[str, Interval] = field(default_factory=dict)
    """Current minus baseline by rubric, where both runs' verdicts on the same rows exist."""

    def check_rubrics(self, current: Mapping[str, RubricMetrics], margin: float) -> Iterator[Check]:
        """Check each rubric of `current`. A pass rules out a drop of more than `margin`."""
        for key, metrics in current.items():
            if not metrics.is_aggregate:
                yield self._check_rubric(key, metrics, margin).apply_blocker(metrics.blocker)

    def check_missing_rubrics(self, current: Mapping[str, RubricMetrics]) -> Iterator[Check]:
        """Yield an inconclusive check for each baseline rubric that `current` lacks."""
        for key, metrics in self.metrics.items():
            if key not in current and not metrics.is_aggregate:
                detail = "this rubric has no rows now; add them, or select one with --rubric"
                yield Check(key, f"no worse than {self.name}", "inconclusive", Interval(), detail)

    def _check_rubric(self, rubric: str, current: RubricMetrics, margin: float) -> Check:
        metric, previous = current.primary_metric, self.metrics.get(rubric)

        def build_check(outcome: Outcome, detail: str, change: Interval | None = None) -> Check:
            name = f"{metric} no worse than {self.name}".lstrip()
            return Check(rubric, name, outcome, change or Interval(), detail)

        if metric not in current.intervals:
            return build_check("inconclusive", "")
        if previous is None or metric not in previous.intervals:
            return build_check("inconclusive", f"{self.name} has no {metric} for this rubric")
        if previous.coverage < MIN_COVERAGE:
            detail = f"{self.name} has verdicts for only {previous.coverage:.0%} of the rows"
            return build_check("inconclusive", detail)
        interval = current.intervals[metric]
        if self.has_same_rows and interval.low is not None and _has_equal_values(current, previous):
            change = Interval(0.0, reason="every metric is unchanged on the same rows")
            return build_check("pass", f"unchanged at {format_interval(interval)}", change)
        paired = self.paired_changes.get(rubric)
        change = paired or _subtract_independent(interval, previous.intervals[metric])
        if change.low is None or change.high is None:
            return build_check("inconclusive", str(change.reason), change)
        min_gain, max_gain = change.low, change.high
        if metric in METRICS and not METRICS[metric].higher_is_better:
            min_gain, max_gain = -max_gain, -min_gain
        detail = f"{format_interval(interval)} now, a change of {format_interval(change, '+.3f')}"
        detail += ", paired by row" if paired else ""
        if min_gain >= -margin:
            return build_check("pass", detail, change)
        if max_gain < 0:
            return build_check("fail", detail, change)
        detail += f"; a drop of more than {margin:g} is neither shown nor ruled out"
        return build_check("inconclusive", detail, change)


def build_last_run_baseline(
    last: MetricsSnapshot | RecordedJudge, current: MetricsSnapshot, examples: Sequence[Example]
) -> Baseline:
    """Return the agreement of `last`, paired with `current` if both judged `examples`."""
    items = [example.item for example in examples]
    if isinstance(last, RecordedJudge):
        results = JudgeResults(last.judge_all(items), last.identity)
        last = MetricsSnapshot(
            rows_hash=hash_examples(examples),
            verdicts=results.verdicts,
            fold_count=results.fold_count,
        )
    baseline = Baseline(LAST_RUN, last.agreement, current.rows_hash == last.rows_hash)
    if not (baseline.has_same_rows and examples):
        return baseline
    verdicts, fold_count = last.verdicts, last.fold_count
    if last.verdict_file:
        with suppress(InputError):  # Verdicts under an edited rubric only prevent the pairing.
            judge = RecordedJudge(last.verdict_file, {})
            results = JudgeResults(judge.judge_all(items), judge.identity)
            verdicts, fold_count = results.verdicts, results.fold_count
    if verdicts:
        baseline.metrics = measure_agreement(examples, verdicts, fold_count)
        baseline.paired_changes = measure_paired_changes(
            examples, current.verdicts, verdicts, max(current.fold_count, fold_count)
        )
    return baseline


def build_manifest_baseline(manifest: JudgeManifest, rubrics: Rubrics) -> Baseline:
    """Return the test metrics in `manifest`, except for those of `rubrics` that were edited."""
    metrics = {
        key: RubricMetrics(
            kind="", is_aggregate=key not in manifest.rubrics, intervals=parse_intervals(entry)
        )
        for key, entry in manifest.metrics.items()
        if key not in rubrics or rubrics[key] == manifest.rubrics.get(key, rubrics[key])
    }
    return Baseline("the fit", metrics)


def _has_equal_values(current: RubricMetrics, previous: RubricMetrics) -> bool:
    """Compare the metrics that both have: a snapshot's verdicts carry no probabilities."""
    return all(
        math.isclose(interval.value or 0, previous.intervals[name].value or 0, abs_tol=1e-9)
        for name, interval in current.intervals.items()
        if name in previous.intervals
    )


def _subtract_independent(first: Interval, second: Interval) -> Interval:
    """Return `first` minus `second`, by Newcombe's method for asymmetric intervals."""
    if first.value is None or first.low is None or first.high is None:
        return Interval(reason=first.reason)
    if second.value is None or second.low is None or second.high is None:
        return Interval(reason=second.reason)
    difference = first.value - second.value
    return Interval(
        difference,
        difference - math.hypot(first.value - first.low, second.high - second.value),
        difference + math.hypot(first.high - first.value, second.value - second.low),
    )
