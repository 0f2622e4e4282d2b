"""Correlation and error metrics for scores, computed from bootstrap draws of moments."""

import numpy as np

from judge_eval.metrics.bootstrap import (
    Array,
    Bounds,
    ClusterBootstrap,
    safe_divide,
    sample_pseudocounts,
)

RANK_BIN_COUNT = 20
RANDOM_PSEUDOCOUNT = 0.5
"""The weight of a pseudo-row with a random score, which keeps perfect agreement uncertain."""


def round_to_level(scores: Array) -> Array:
    """Round `scores` half up to integer levels."""
    return np.floor(scores + 0.5)


def sample_score_metrics(
    gold: Array,
    scores: Array,
    levels: Array,
    scale: Bounds,
    bootstrap: ClusterBootstrap,
    stream: int = 0,
) -> dict[str, Array]:
    """Return draws of each score metric by name.

    Args:
        gold: Each row's gold score.
        scores: Each row's predicted score, which may be fractional.
        levels: Each row's predicted label.
        scale: The lowest and the highest level.
        bootstrap: The rows' bootstrap weights.
        stream: The random stream of the pseudocounts.
    """
    pseudocounts = sample_pseudocounts(1, RANDOM_PSEUDOCOUNT, stream)
    row_counts, x, y, xx, yy, xy, mae = _sample_moments(
        gold, scores, scale, bootstrap, pseudocounts
    )
    std_product = np.sqrt(np.maximum(xx - x**2, 0) * np.maximum(yy - y**2, 0))
    has_variance = len(gold) > 0 and np.ptp(gold) > 0 and np.ptp(scores) > 0
    draws = {
        "pearson": safe_divide(xy - x * y, std_product * has_variance),
        "mae": mae,
        "alpha": compute_interval_alpha(
            xx + yy - 2 * xy, 2 * row_counts, (x + y) / 2, (xx + yy) / 2
        ),
    }
    _, x, y, xx, yy, xy, _ = _sample_moments(
        round_to_level(gold), round_to_level(levels), scale, bootstrap, pseudocounts
    )
    draws["weighted_kappa"] = safe_divide(2 * (xy - x * y), xx + yy - 2 * x * y)
    if not has_variance:
        return draws | dict.fromkeys(("spearman", "kendall"), draws["pearson"])
    return draws | _sample_rank_correlations(gold, scores, bootstrap, pseudocounts)


def compute_interval_alpha(
    disagreement: Array, vote_count: Array, mean: Array, mean_square: Array
) -> Array:
    """Return Krippendorff's alpha from the mean squared `disagreement` and the votes' moments."""
    variance = mean_square - mean**2
    return 1 - safe_divide(disagreement * (vote_count - 1), 2 * vote_count * variance)


def _sample_moments(
    x: Array, y: Array, scale: Bounds, bootstrap: ClusterBootstrap, pseudocounts: Array
) -> Array:
    """Return draws of the row count and of the means of x, y, xx, yy, xy and |x - y|."""

    def stack_terms(y: Array) -> Array:
        return np.column_stack([np.ones(len(x)), x, y, x * x, y * y, x * y, abs(x - y)])

    # Uniform scores, unlike a permutation of y, also vary when y is constant.
    random_scores = np.random.default_rng(0).permutation(np.linspace(*scale, len(y)))
    pseudo_row = stack_terms(random_scores).sum(0) / max(len(x), 1)
    sums = (bootstrap.sample_sums(stack_terms(y)) + pseudocounts * pseudo_row).T
    return np.vstack([sums[0], safe_divide(sums[1:], sums[0])])


def _sample_rank_correlations(
    x: Array, y: Array, bootstrap: ClusterBootstrap, pseudocounts: Array
) -> dict[str, Array]:
    (x_bins, is_x_exact), (y_bins, is_y_exact) = assign_rank_bins(x), assign_rank_bins(y)
    height, width = x_bins.max() + 1, y_bins.max() + 1
    independent = np.outer(np.bincount(x_bins), np.bincount(y_bins)).ravel() / len(x) ** 2
    counts = bootstrap.sample_counts(x_bins * width + y_bins, height * width)
    counts += pseudocounts * independent
    joint = (counts / counts.sum(1, keepdims=True)).reshape(-1, height, width)
    x_marginal, y_marginal = joint.sum(2), joint.sum(1)
    x_ranks, y_ranks = (p.cumsum(1) - p / 2 - 0.5 for p in (x_marginal, y_marginal))
    std_product = np.sqrt((x_marginal * x_ranks**2).sum(1) * (y_marginal * y_ranks**2).sum(1))
    spearman = safe_divide((x_ranks[:, None] @ joint @ y_ranks[..., None]).ravel(), std_product)
    x_signs, y_signs = (np.sign(np.subtract.outer(range(n), range(n))) for n in (height, width))
    concordance = np.einsum("dij,dij->d", 1.0 * x_signs @ joint, joint @ (1.0 * y_signs))
    tie_correction = np.sqrt((1 - (x_marginal**2).sum(1)) * (1 - (y_marginal**2).sum(1)))
    kendall = safe_divide(concordance, tie_correction)
    if not (is_x_exact and is_y_exact):
        from scipy import stats

        # Binning barely changes the sampling variance, so recenter the draws on the exact value.
        spearman += stats.spearmanr(x, y).statistic - spearman[0]
        kendall += stats.kendalltau(x, y).statistic - kendall[0]
    return {"spearman": spearman, "kendall": kendall}


def assign_rank_bins(values: Array, bin_count: int = RANK_BIN_COUNT) -> tuple[Array, bool]:
    """Return the quantile bin of each of `values`, and whether no bin merges distinct values."""
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(counts) <= bin_count:
        return indices, True
    bins = ((counts.cumsum() - counts / 2) / len(values) * bin_count).astype(int)
    return np.unique(bins, return_inverse=True)[1][indices], False
