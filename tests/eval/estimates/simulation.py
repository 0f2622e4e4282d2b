"""Seeded coverage simulations of `estimate`, shared by the tests and scripts/benchmarks."""

from collections import defaultdict
from statistics import fmean

import numpy as np
from scipy.special import ndtr, ndtri

from judge_core.errors import InputError
from judge_eval.estimates.quantity import EncodedVerdicts, estimate_quantity
from judge_eval.scale import LabelScale
from tests.fakes import RUBRICS

SCORE_CUTOFFS = np.array([-1.9, -1.2, -0.5, 0.4])


def sample_clustered_normal(rng, group_count, group_size):
    """Return standard normal values with an intraclass correlation of 0.4."""
    noise = rng.standard_normal((group_count, group_size))
    return (0.4**0.5 * rng.standard_normal((group_count, 1)) + 0.6**0.5 * noise).ravel()


def simulate_estimates(
    trial_count,
    run_rows=3000,
    labelled_rows=300,
    group_size=3,
    failure_rate=0.05,
    tpr=0.8,
    tnr=0.95,
    rubric="correct",
    sample_failure_rate=None,
):
    """Return each estimator's coverage and mean width, over the trials that are not refused.

    Failures and judge errors are both clustered by group. The labelled rows are a subset of the
    run, unless `sample_failure_rate` gives them a distribution of their own.
    """
    rng, scale = np.random.default_rng(0), LabelScale(RUBRICS[rubric])
    is_subset = sample_failure_rate is None
    row_count = run_rows if is_subset else run_rows + labelled_rows
    groups, is_labelled = np.arange(row_count) // group_size, np.arange(row_count) < labelled_rows
    run_mask = slice(None) if is_subset else ~is_labelled
    failure_rates = np.where(is_labelled, sample_failure_rate or failure_rate, failure_rate)
    truth = 1 + ndtr(-SCORE_CUTOFFS).sum() if scale.is_score else 1 - failure_rate
    statistics = defaultdict(list)
    for _ in range(trial_count):
        quality, error = (
            sample_clustered_normal(rng, row_count // group_size, group_size) for _ in range(2)
        )
        if scale.is_score:
            gold = 1.0 + SCORE_CUTOFFS.searchsorted(quality)
            predicted = np.clip(np.round(1.5 + 0.6 * gold + 0.6 * error), 1, 5)
        else:
            gold = 1.0 * (quality > ndtri(failure_rates))
            predicted = np.where(error < ndtri(np.where(gold, tnr, tpr)), gold, 1 - gold)
        sample, run = (
            EncodedVerdicts(predicted[mask], predicted[mask], groups[mask])
            for mask in (is_labelled, run_mask)
        )
        try:
            estimate = estimate_quantity("", scale, gold[is_labelled], sample, run, is_subset)
        except InputError:
            statistics["refused"].append(True)
            continue
        statistics["refused"].append(False)
        for method in ("ppi", "formula", "labels_alone") if is_subset else ("formula",):
            interval = getattr(estimate, method)
            if interval.value is not None:
                statistics[f"{method} coverage"].append(interval.low <= truth <= interval.high)
                statistics[f"{method} width"].append(interval.high - interval.low)
    return {name: fmean(values) for name, values in statistics.items()}
