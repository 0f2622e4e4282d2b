"""The report of a cross-fitted judge, on synthetic features."""

from tests.train.simulated_features import measure_coverage


def test_intervals_cover_the_final_judge():
    coverage, _ = measure_coverage("correct", row_count=100, trial_count=30)
    assert coverage >= 0.9


def test_selection_on_uninformative_features_does_not_inflate_the_estimate():
    _, bias = measure_coverage("correct", row_count=60, trial_count=15, signal_scale=0)
    assert bias < 0.03
