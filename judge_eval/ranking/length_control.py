"""A safeguard of length-controlled win rates against truncation.

A system that truncates the responses that it would lose anyway makes a regression on length
attribute its losses to length. So each regression estimate is checked against a robust estimate,
which measures a system's verbosity on its winning responses only. Truncation can still inflate
the length coefficient, so a system gains from that coefficient only as far as the comparisons
between other systems confirm it.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from judge_eval.metrics.bootstrap import Array, Interval
from judge_eval.ranking.bradley_terry import (
    LENGTH_PRIOR_PRECISION,
    Comparisons,
    fit_logistic_regression,
)

TOLERANCE = 0.05
"""The maximum distance from the robust estimate. Truncation can gain at most twice this."""
MAX_SLOPE_ROWS = 20_000
"""Bounds the cost of the leave-one-system-out fits."""
STRENGTH_PRIOR_PRECISION = 1 / 10**2
GROUP_EFFECT_PENALTY = 0.25
_WITHHELD = Interval(
    reason="the length-controlled win rate is withheld: no comparisons between other systems "
    "confirm the length effect, and truncating losing responses can produce one"
)


def guard_length_control(
    comparisons: Comparisons, strengths: Array, regression_rates: list[Interval]
) -> list[Interval]:
    """Return each system's length-controlled win rate: unchanged, replaced or withheld.

    Args:
        comparisons: The decided comparisons of one connected component.
        strengths: Each system's strength without length control.
        regression_rates: Each system's win rate from the fit with a length covariate.
    """
    system_count = len(strengths)
    log_lengths = _estimate_winning_log_lengths(comparisons, system_count)

    def compute_win_rate(system: int, slope: float) -> float:
        # tanh of half a log-length difference is the regression's (a - b) / (a + b).
        length_differences = np.tanh((log_lengths[system] - log_lengths) / 2)
        probs = expit(strengths[system] - strengths - slope * length_differences)
        return float((probs.sum() - 0.5) / (system_count - 1))

    row_count = len(comparisons.outcome)
    sample = comparisons.take(np.random.default_rng(0).permutation(row_count)[:MAX_SLOPE_ROWS])
    held_out_fits = [
        _fit_length_slope(
            sample.take((sample.system_a != system) & (sample.system_b != system)), system_count
        )
        for system in range(system_count)
    ]
    # Truncation only raises the slope, and cannot affect the fit that leaves its system out.
    pooled_slope, _ = _fit_length_slope(sample, system_count)
    robust_slope = min(pooled_slope, *(slope + error for slope, error in held_out_fits))

    rates = []
    for system, (rate, (slope, error)) in enumerate(
        zip(regression_rates, held_out_fits, strict=True)
    ):
        assert rate.value is not None
        robust_value = compute_win_rate(system, robust_slope)
        value = rate.value if abs(rate.value - robust_value) <= TOLERANCE else robust_value
        confirmed_slope = np.sign(slope) * max(abs(slope) - error, 0)
        low, high = sorted([compute_win_rate(system, 0), compute_win_rate(system, confirmed_slope)])
        # Truncation cannot remove a penalty for verbosity, but it can remove one for brevity.
        if value > high + TOLERANCE or (robust_slope < 0 and value < low - TOLERANCE):
            value = min(max(value, low), high)
            if not (rate.low or 0) <= value <= (rate.high or 1):
                rates.append(_WITHHELD)
                continue
        rates.append(rate if value == rate.value else _replace_estimate(rate, value))
    return rates


def _replace_estimate(rate: Interval, value: float) -> Interval:
    """Move `rate` to `value`, with an interval that covers both estimates."""
    reason = (
        f"the length-controlled win rate is unreliable: the regression gives {rate.value:.1%}, "
        "but that depends on the lengths of losing responses"
    )
    if rate.low is None or rate.high is None:
        return Interval(value, reason=reason)
    radius = (rate.high - rate.low) / 2
    low, high = max(0, min(rate.low, value - radius)), min(1, max(rate.high, value + radius))
    return Interval(value, low, high, reason)


def _fit_length_slope(comparisons: Comparisons, system_count: int) -> tuple[float, float]:
    """Return the length coefficient and its standard error; the prior's if there are no rows."""
    penalty = np.diag([STRENGTH_PRIOR_PRECISION] * system_count + [LENGTH_PRIOR_PRECISION])
    design = comparisons.build_design_matrix(system_count, control_length=True)
    parameters, hessian = fit_logistic_regression(design, comparisons.outcome, penalty)
    return parameters[-1], 1 / np.linalg.cholesky(hessian)[-1, -1]


def _estimate_winning_log_lengths(comparisons: Comparisons, system_count: int) -> Array:
    """Return the system effects in a ridge fit of log length = system + group, on wins and ties."""
    weights = np.r_[comparisons.outcome, 1 - comparisons.outcome]
    systems = np.r_[comparisons.system_a, comparisons.system_b]
    groups = np.tile(np.unique(comparisons.groups, return_inverse=True)[1], 2)
    log_lengths = np.log1p(np.r_[comparisons.length_a, comparisons.length_b])
    targets = weights * (log_lengths - np.average(log_lengths, weights=weights))
    # The Schur complement eliminates the group effects from the normal equations.
    counts = csr_array((weights, (groups, systems)), (groups.max() + 1, system_count))
    projection = (counts * (1 / (counts.sum(1) + GROUP_EFFECT_PENALTY))[:, None]).T
    gram = np.diag(counts.sum(0) + 1e-6) - (projection @ counts).toarray()
    moments = np.bincount(systems, targets, system_count) - projection @ np.bincount(
        groups, targets
    )
    return np.linalg.solve(gram, moments)
