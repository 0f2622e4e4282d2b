"""The decision rule behind a recommendation: superiority and non-inferiority tests."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from judge_eval.metrics.baselines import BASELINE_TITLES, predict_baseline
from judge_eval.metrics.bootstrap import Array, Interval
from judge_eval.metrics.comparisons import estimate_additional_rows, summarize_comparison
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.partitions import RubricPartition
from judge_eval.metrics.registry import DEFAULT_MINIMUMS, MIN_COVERAGE, compute_intervals
from judge_eval.report.options import DEFAULT_MARGIN
from judge_eval.report.schema import JsonObject

MIN_GROUPS = 20
MIN_ALTERNATIVE_AGREEMENT = 0.4
"""Without raters, a judge that is shown to be below this kappa or Spearman is inadequate."""
SAVED_CALL_FRACTIONS = np.linspace(0.5, 0.95, 10)
CASCADE_MARGIN_FRACTION = 0.25
"""A cascade's point estimate may be below its second judge's by this fraction of the margin."""


@dataclass(frozen=True)
class Requirement:
    """The test that the subject's metric minus a reference's is above `bound`."""

    reference: str
    value: float | None
    reference_value: float | None
    difference: Interval
    bound: float
    row_count: int
    group_count: int

    @classmethod
    def from_comparison(cls, reference: str, comparison: JsonObject, bound: float) -> Requirement:
        """Test a `comparison` from `summarize_comparison` with `reference` against `bound`."""
        difference = Interval(**comparison["differences"][comparison["metric"]])
        values = comparison["ours"], comparison["theirs"]
        return cls(reference, *values, difference, bound, comparison["rows"], comparison["groups"])

    @property
    def slack(self) -> Interval:
        """The interval of `difference - bound`."""
        return _shift_interval(self.difference, -self.bound)

    @property
    def is_met(self) -> bool:
        """Whether `slack` is significantly positive, on at least `MIN_GROUPS` groups."""
        return self.slack.sign > 0 and self.group_count >= MIN_GROUPS


@dataclass(frozen=True)
class CascadeOption:
    """A confidence threshold at which a cascade meets `requirement` against its second judge."""

    threshold: float
    saved_call_fraction: float
    requirement: Requirement


@dataclass(frozen=True)
class Decision:
    """The outcome of the rule for one rubric.

    Attributes:
        outcome: Use the subject, use it in a cascade, keep the alternative, or collect labels.
        alternative: The best other usable judge, if any.
        requirements: The test against the alternative, then those against the baselines. Empty
            if the subject is degenerate or the gold labels are constant.
        additional_rows: The estimated number of further test rows that would decide the tests.
        cascade: The threshold, if `outcome` is `cascade`.
        inadequate_judge: The best other judge and the adequacy test that it fails. It remains
            the alternative only if the subject improves on it.
    """

    outcome: Literal["use", "cascade", "keep", "too_few_labels"]
    alternative: str | None
    requirements: Sequence[Requirement] = ()
    additional_rows: int | None = None
    cascade: CascadeOption | None = None
    inadequate_judge: tuple[str, Requirement] | None = None


def decide_rubric(
    partition: RubricPartition,
    subject: str,
    margin: float,
    rater_comparisons: Mapping[str, JsonObject] | None = None,
) -> Decision:
    """Decide whether judge `subject` can replace its best alternative.

    Args:
        partition: The rows of one rubric, with every judge's predictions.
        subject: The name of the judge under evaluation.
        margin: The non-inferiority margin in the primary metric.
        rater_comparisons: Each judge's comparison with a held-out rater.
    """
    evaluation_set = partition.evaluation_set
    has_label_variance = evaluation_set.primary_metric in DEFAULT_MINIMUMS
    alternative = _find_alternative(partition, subject) if has_label_variance else None
    rater_comparisons = {
        name: comparison
        for name, comparison in (rater_comparisons or {}).items()
        if comparison and comparison["groups"] >= MIN_GROUPS
    }
    inadequate_judge = None
    if alternative:
        adequacy = _test_adequacy(partition, alternative, margin, rater_comparisons)
        if adequacy.slack.sign < 0:
            inadequate_judge = alternative, adequacy
            if not _improves_on(partition, subject, alternative, margin):
                alternative = None
    if _is_degenerate(partition, subject):
        return Decision("keep", alternative, inadequate_judge=inadequate_judge)
    if not has_label_variance:
        return Decision("too_few_labels", None)

    predictions = partition.predictions[subject]
    if alternative:
        mask = partition.get_comparable_mask(subject, alternative)
        second = partition.predictions[alternative]
        primary = _test_difference(evaluation_set, mask, predictions, second, alternative, -margin)
    elif subject in rater_comparisons:
        primary = Requirement.from_comparison("a single rater", rater_comparisons[subject], -margin)
    else:
        minimum = DEFAULT_MINIMUMS[evaluation_set.primary_metric]
        primary = _test_minimum(partition, subject, "the default minimum", minimum)
    baselines = list(_test_baselines(partition, subject))
    requirements = [primary, *baselines]
    decision = Decision("keep", alternative, requirements, inadequate_judge=inadequate_judge)
    if all(requirement.is_met for requirement in requirements):
        decision = replace(decision, outcome="use")
        # A judge that is measurably worse, though within the margin, is better used in a cascade.
        if primary.difference.sign >= 0 or _is_near_parity(primary, margin):
            return decision
    elif not any(requirement.slack.sign < 0 for requirement in requirements):
        decision = replace(
            decision, outcome="too_few_labels", additional_rows=_estimate_rows(requirements)
        )
    beats_baselines = all(requirement.is_met for requirement in baselines)
    cascade = alternative and beats_baselines and _find_cascade(partition, subject, primary, margin)
    return replace(decision, outcome="cascade", cascade=cascade) if cascade else decision


def _improves_on(partition: RubricPartition, subject: str, other: str, margin: float) -> bool:
    """Return whether `subject` scores above judge `other` and meets every test against it."""
    mask = partition.get_comparable_mask(subject, other)
    first, second = partition.predictions[subject], partition.predictions[other]
    primary = _test_difference(partition.evaluation_set, mask, first, second, other, -margin)
    requirements = [primary, *_test_baselines(partition, subject)]
    return (primary.difference.value or 0) > 0 and all(test.is_met for test in requirements)


def _is_near_parity(requirement: Requirement, margin: float) -> bool:
    return (requirement.difference.value or 0) >= -margin * CASCADE_MARGIN_FRACTION


def _is_degenerate(partition: RubricPartition, name: str) -> bool:
    is_answered = partition.predictions[name].is_answered[partition.evaluation_set.has_gold]
    has_low_coverage = bool(is_answered.sum() < MIN_COVERAGE * len(is_answered))
    return has_low_coverage or partition.find_constant_label(name) is not None


def _find_alternative(partition: RubricPartition, subject: str) -> str | None:
    """Return the best other judge that is above chance and scores above every baseline."""
    values = {}
    for name in partition.predictions:
        # The untuned base model of a fit is an ablation, not a judge that is in use.
        if name == subject or (subject, name) == ("tuned", "base"):
            continue
        chance, *baselines = _test_baselines(partition, name)
        is_above_baselines = all((baseline.difference.value or 0) > 0 for baseline in baselines)
        if chance.slack.sign > 0 and is_above_baselines and not _is_degenerate(partition, name):
            values[name] = chance.value or 0
    return max(values, key=values.__getitem__, default=None)


def _test_adequacy(
    partition: RubricPartition,
    name: str,
    margin: float,
    rater_comparisons: Mapping[str, JsonObject],
) -> Requirement:
    """Return the test that judge `name` must not fail in order to be the alternative."""
    if name in rater_comparisons:
        # A small `margin` tightens the comparison with the alternative without disqualifying it.
        bound = -max(margin, DEFAULT_MARGIN)
        return Requirement.from_comparison("a single rater", rater_comparisons[name], bound)
    reference = "the minimum for an alternative"
    return _test_minimum(partition, name, reference, MIN_ALTERNATIVE_AGREEMENT)


def _test_baselines(partition: RubricPartition, name: str) -> Iterator[Requirement]:
    yield _test_minimum(partition, name, "chance", 0.0)
    mask, predictions = partition.get_comparable_mask(name), partition.predictions[name]
    for baseline_name, title in BASELINE_TITLES.items():
        baseline = predict_baseline(partition, baseline_name)
        # A constant baseline is at chance, which is tested above.
        if baseline is not None and len(np.unique(baseline.value[mask])) > 1:
            yield _test_difference(
                partition.evaluation_set, mask, predictions, baseline, f"the {title}", 0.0
            )


def _test_minimum(
    partition: RubricPartition, name: str, reference: str, minimum: float
) -> Requirement:
    metric, mask = partition.evaluation_set.primary_metric, partition.get_comparable_mask(name)
    subset = partition.evaluation_set.take(mask)
    statistic = subset.sample_agreement(partition.predictions[name].take(mask))[metric]
    interval = compute_intervals({metric: statistic})[metric]
    sizes = statistic.bootstrap.row_count, statistic.bootstrap.group_count
    difference = _shift_interval(interval, -minimum)
    return Requirement(reference, interval.value, minimum, difference, 0.0, *sizes)


def _test_difference(
    evaluation_set: EvaluationSet,
    mask: Array,
    first: Predictions,
    second: Predictions,
    reference: str,
    bound: float,
) -> Requirement:
    metric = evaluation_set.primary_metric
    differences = evaluation_set.take(mask).sample_differences(first.take(mask), second.take(mask))
    comparison = summarize_comparison({metric: differences[metric]}, metric)
    return Requirement.from_comparison(reference, comparison, bound)


def _find_cascade(
    partition: RubricPartition, subject: str, primary: Requirement, margin: float
) -> CascadeOption | None:
    """Return the threshold that saves the most calls to the judge that `primary` tests against.

    Testing in fixed sequence, up to the first failure, needs no multiple-comparison correction.
    """
    evaluation_set = partition.evaluation_set
    first, second = partition.predictions[subject], partition.predictions[primary.reference]
    mask = partition.get_comparable_mask(subject, primary.reference) & evaluation_set.has_gold
    if np.isnan(first.confidence[mask]).all() or not np.isnan(first.escalated).all():
        return None
    confidence, best_option = np.nan_to_num(first.confidence), None
    for quantile in np.unique(np.quantile(confidence[mask], 1 - SAVED_CALL_FRACTIONS))[::-1]:
        threshold = max(math.floor(quantile * 1e4), 1) / 1e4
        is_escalated = confidence < threshold
        cascade = replace(
            first,
            label=np.where(is_escalated, second.label, first.label),
            value=np.where(is_escalated, second.value, first.value),
        )
        test = _test_difference(evaluation_set, mask, cascade, second, primary.reference, -margin)
        if not (test.is_met and _is_near_parity(test, margin)):
            break
        best_option = CascadeOption(threshold, float(1 - is_escalated[mask].mean()), test)
    return best_option


def _estimate_rows(requirements: Sequence[Requirement]) -> int:
    """Return the further rows at which one test would fail or, if none would, all would pass."""
    to_pass = [1]
    to_fail: list[int] = []
    for requirement in requirements:
        rows_per_group = requirement.row_count / max(requirement.group_count, 1) or 1
        missing_rows = math.ceil((MIN_GROUPS - requirement.group_count) * rows_per_group)
        row_count = estimate_additional_rows(requirement.slack, requirement.row_count) or 0
        is_failing = (requirement.slack.value or 0) < 0
        (to_fail if is_failing else to_pass).append(max(row_count, missing_rows, 1))
    return min(to_fail) if to_fail else max(to_pass)


def _shift_interval(interval: Interval, offset: float) -> Interval:
    value, low, high = (
        None if number is None else number + offset
        for number in (interval.value, interval.low, interval.high)
    )
    return Interval(value, low, high, interval.reason)
