import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from judge_eval.display import format_interval
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics import compute_agreement, compute_paired_difference
from judge_eval.metrics.bootstrap import (
    ClusterBootstrap,
    compute_mean_interval,
    compute_rate_interval,
)
from judge_eval.metrics.calibration import sample_calibration_metrics
from tests.eval.factories import make_examples, make_report, make_verdict, make_verdicts
from tests.eval.metrics.simulation import ClusteredPopulation
from tests.fakes import RUBRICS, make_example


@pytest.mark.parametrize(
    ("population", "run_count"),
    [(ClusteredPopulation(100, 3, failure_rate=0.05), 300), (ClusteredPopulation(50, 6), 100)],
)
def test_intervals_have_nominal_coverage(population, run_count):
    """The full-size run is scripts/benchmarks/bench_coverage.py."""
    coverage = population.measure_coverage(run_count, population_size=200_000)
    assert min(coverage.values()) >= 0.89, coverage
    assert 0.92 <= np.mean(list(coverage.values())) <= 0.975, coverage


def test_duplicate_rows_in_a_group_do_not_narrow_the_interval():
    scores = np.random.default_rng(0).normal(size=40)
    original = compute_mean_interval(scores, range(40))
    duplicated = compute_mean_interval(scores.repeat(10), np.arange(40).repeat(10))
    assert (duplicated.low, duplicated.high) == pytest.approx((original.low, original.high))


def test_error_free_judge_has_uncertain_metrics():
    examples = make_examples(40)
    verdicts = [v.model_copy(update={"probs": {v.label: 1.0}}) for v in make_verdicts(examples)]
    actual = compute_agreement(examples, verdicts)
    assert actual["kappa"].low < 0.95 < actual["kappa"].value
    assert min(actual["brier"].high, actual["ece"].high) > 0.03


def test_ece_interval_includes_zero_only_for_a_calibrated_judge():
    rng, bootstrap = np.random.default_rng(0), ClusterBootstrap(range(600))
    confidence, uniform = rng.uniform(0.5, 1, 600), rng.random(600)
    calibrated, overconfident = (
        bootstrap.compute_interval(
            sample_calibration_metrics(
                confidence, uniform < confidence - bias, confidence, bootstrap
            )["ece"],
            (0, 1),
        )
        for bias in (0, 0.15)
    )
    assert calibrated.low == 0 < calibrated.value
    assert 0.05 < overconfident.low < 0.15 < overconfident.high


def test_single_group_has_no_interval():
    actual = compute_rate_interval([True, False], ["same", "same"])
    assert (actual.value, actual.low) == (0.5, None)
    assert "two or more groups" in actual.reason


@settings(max_examples=60)
@given(st.data(), st.sampled_from(["correct", "stance", "better", "quality"]))
def test_no_metric_or_paired_difference_has_a_zero_width_interval(data, rubric):
    labels = st.sampled_from(RUBRICS[rubric].labels)
    patterns = st.lists(labels, min_size=1, max_size=2).map(lambda pattern: (pattern * 12)[:12])
    examples = [make_example(label, rubric, row) for row, label in enumerate(data.draw(patterns))]
    first, second = (
        [
            make_verdict(example, label, probs={str(label): 1.0})
            for example, label in zip(examples, data.draw(patterns), strict=True)
        ]
        for _ in range(2)
    )
    for intervals in (
        compute_agreement(examples, first),
        compute_paired_difference(examples, first, second),
        compute_paired_difference(examples, first, first),
    ):
        for name, interval in intervals.items():
            assert interval.reason or interval.high - interval.low > 0.01, name
        assert intervals["mae" if rubric == "quality" else "accuracy"].low is not None


def test_constant_values_get_the_clopper_pearson_bound_or_no_interval():
    bounded = compute_mean_interval(np.zeros(10), range(10), (-1, 1))
    assert (bounded.low, bounded.high) == pytest.approx((-0.3085, 0.3085), abs=1e-4)
    unbounded = compute_mean_interval(np.zeros(10), range(10))
    assert (unbounded.value, unbounded.low) == (0, None)


def test_rounding_does_not_print_a_zero_width_interval():
    assert format_interval({"value": 1, "low": 0.99997, "high": 1}) == "1.000 [0.99997, 1.00000]"


def test_cross_fitting_widens_metrics_and_differences_by_the_nadeau_bengio_factor():
    examples = make_examples()
    verdicts = make_verdicts(examples, range(40))

    def measure_widths(identity):
        judges = {
            "tuned": JudgeResults(verdicts, identity),
            "other": make_verdicts(examples, range(20, 70)),
        }
        data = make_report(examples, judges).data
        metrics = data["judges"]["tuned"]["correct"]
        differences = data["comparisons"]["other"]["correct"]["differences"]
        return np.array([m["kappa"]["high"] - m["kappa"]["low"] for m in (metrics, differences)])

    for identity in ({"folds": 5}, {"kind": "recorded", "made_by": {"folds": 5}}):
        assert measure_widths(identity) == pytest.approx(1.5 * measure_widths({}))
