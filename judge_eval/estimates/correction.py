"""Estimators of a run's mean gold value: prediction-powered inference and Rogan-Gladen."""

from collections.abc import Callable

import numpy as np

from judge_eval.metrics.bootstrap import (
    Array,
    Bounds,
    ClusterBootstrap,
    Interval,
    safe_divide,
    sample_pseudocounts,
)

PSEUDOCOUNT_PER_CELL = 1 / 3


def corrected_rate[Rate: (float, Array)](flagged: Rate, tpr: Rate, tnr: Rate) -> Rate:
    """Return the true failure rate by the Rogan-Gladen formula.

    Args:
        flagged: The fraction of rows that the judge fails.
        tpr: The fraction of true failures that the judge fails.
        tnr: The fraction of true passes that the judge passes.
    """
    return (flagged + tnr - 1) / (tpr + tnr - 1)


class BiasCorrection:
    """Bootstrap draws of the moments of a labelled sample and a run, and estimates from them.

    A group has the same bootstrap weight in both, so the sample may be a subset of the run.

    Args:
        gold: The sample's gold values.
        predicted: The judge's values on the sample.
        groups: The sample's groups.
        run_predicted: The judge's values on the run.
        run_groups: The run's groups.
        bounds: The range of the values.
    """

    def __init__(
        self,
        gold: Array,
        predicted: Array,
        groups: Array,
        run_predicted: Array,
        run_groups: Array,
        bounds: Bounds,
    ) -> None:
        self._bounds = bounds
        bootstrap = ClusterBootstrap([*groups, *run_groups])
        is_sample = np.arange(bootstrap.row_count) < len(gold)
        self._sample, self._run = bootstrap.take(is_sample), bootstrap.take(~is_sample)

        # A small run may miss a rare value by chance. Like a Clopper-Pearson interval, each end
        # of an interval adds to the run one pseudo-group at that end of the scale.
        run_totals = self._run.sample_sums(np.c_[run_predicted, np.ones(len(run_predicted))]).T
        pseudocount = sample_pseudocounts(1, 1, stream=1)[:, 0]
        pseudocount = pseudocount * self._run.row_count / self._run.group_count
        self._run_mean_range = [
            (run_totals[0] + pseudocount * bound) / (run_totals[1] + pseudocount)
            for bound in bounds
        ]

        # A sample may contain no failure or no judge error by chance, so each cell of the 2x2
        # confusion matrix between two adjacent levels gets a pseudocount.
        level = np.clip(np.floor(gold.mean()), bounds[0], bounds[1] - 1)
        cells = _build_moment_terms(level + np.array([0, 0, 1, 1]), level + np.array([0, 1, 0, 1]))
        design_effect = np.sqrt(self._sample.row_count / self._sample.group_count)
        totals = self._sample.sample_sums(_build_moment_terms(gold, predicted))
        totals += design_effect * sample_pseudocounts(4, PSEUDOCOUNT_PER_CELL) @ cells
        moments = (totals[:, 1:] / totals[:, :1]).T
        self._gold_mean, self._predicted_mean, gold_square, predicted_square, product = moments
        covariance = product - self._gold_mean * self._predicted_mean
        self._slope = safe_divide(covariance, gold_square - self._gold_mean**2)
        self._ppi_weight = np.nan_to_num(
            safe_divide(covariance, predicted_square - self._predicted_mean**2)
        )

    def estimate_uncorrected(self) -> Interval:
        """Return the judge's mean on the run."""
        return self._compute_interval(lambda shift: self._predicted_mean + shift)

    def estimate_from_labels(self) -> Interval:
        """Return the mean of the sample's gold values."""
        return self._sample.compute_interval(self._gold_mean, self._bounds)

    def estimate_ppi(self, is_subset: bool) -> Interval:
        """Return the PPI++ estimate. `is_subset` is whether the sample is a subset of the run."""
        weight = self._ppi_weight
        if not is_subset:  # The run's mean then has independent noise.
            weight = weight / (1 + self._sample.row_count / self._run.row_count)
        return self._compute_interval(lambda shift: self._gold_mean + weight * shift)

    def estimate_rogan_gladen(self) -> Interval:
        """Return the Rogan-Gladen estimate, as an inverse regression that also covers scores."""
        return self._compute_interval(
            lambda shift: self._gold_mean + safe_divide(shift, self._slope)
        )

    def estimate_slope(self) -> Interval:
        """Return the slope of the judge's values on gold values: TPR + TNR - 1 for pass/fail."""
        return self._sample.compute_interval(self._slope)

    def compute_shift_z_score(self) -> float:
        """Return the distance between the judge's run and sample means, in standard errors."""
        shifts = np.array(self._run_mean_range) - self._predicted_mean
        return float(abs(shifts[0, 0]) / shifts[:, 1:].std())

    def _compute_interval(self, estimator: Callable[[Array], Array]) -> Interval:
        """Apply `estimator` to draws of the judge's run mean minus its sample mean."""
        lower, upper = (
            self._sample.compute_interval(estimator(run_mean - self._predicted_mean))
            for run_mean in self._run_mean_range
        )
        ends = [end for end in (lower.low, lower.high, upper.low, upper.high) if end is not None]
        if lower.value is None or not ends:
            return lower
        (minimum, maximum), low, high = self._bounds, min(ends), max(ends)
        if low >= maximum or high <= minimum:
            return Interval(
                reason="the judge's verdicts on the run contradict its error rates (TPR and TNR) "
                f"on the labelled rows: the corrected value would be {lower.value:.2f}"
            )
        # An out-of-range estimate moves to the bound with its interval: clipping alone would
        # leave an arbitrarily narrow interval.
        value = float(min(max(lower.value, minimum), maximum))
        offset = value - lower.value
        return Interval(value, max(low + offset, minimum), min(high + offset, maximum))


def _build_moment_terms(gold: Array, predicted: Array) -> Array:
    return np.c_[np.ones(len(gold)), gold, predicted, gold**2, predicted**2, gold * predicted]
