"""Calibration metrics: expected calibration error (ECE), Brier score and reliability curve."""

import numpy as np

from judge_eval.metrics.bootstrap import Array, ClusterBootstrap, sample_pseudocounts

BIN_COUNT = 10
SIGNIFICANT_Z_SCORE = 2


def sample_calibration_metrics(
    confidence: Array, is_correct: Array, squared_error: Array, bootstrap: ClusterBootstrap
) -> dict[str, Array]:
    """Return draws of ECE from `confidence` and `is_correct`, and of Brier from `squared_error`."""
    row_counts = bootstrap.sample_sums(np.ones(len(is_correct)))
    bin_errors = bootstrap.sample_counts(
        _assign_bins(confidence), BIN_COUNT, is_correct - confidence
    )
    # Pseudocounts of fully confident hits and misses keep extreme values uncertain.
    hits, misses = sample_pseudocounts(2, 0.5).T
    return {
        "ece": _sample_ece(
            bin_errors / row_counts[:, None], hits / row_counts, misses / row_counts
        ),
        "brier": (bootstrap.sample_sums(squared_error) + misses) / (row_counts + hits + misses),
    }


def _sample_ece(bin_errors: Array, hit_rate: Array, miss_rate: Array) -> Array:
    """Sample each tail separately, because sampling noise biases the ECE estimate upward."""
    observed = bin_errors[0]
    ece, noise = abs(observed).sum(), bin_errors[1:] - observed
    # The lower tail keeps only significant bin errors, so that the interval can reach zero.
    significant = observed * (abs(observed) > SIGNIFICANT_Z_SCORE * noise.std(0))
    bias = abs(significant + noise).sum(1) - abs(significant).sum()
    lower_tail = np.sort(ece * (1 - hit_rate[1:]) - bias)
    # The upper tail keeps every bin error.
    draws = ece + noise @ np.sign(observed) + miss_rate[1:]
    half = len(draws) // 2
    draws[np.argsort(draws)[:half]] = lower_tail[:half]
    return np.r_[ece, draws]


def compute_reliability_curve(confidence: Array, is_correct: Array) -> list[dict[str, float]]:
    """Return the mean `confidence`, the accuracy and the row count of each non-empty bin."""
    bins = _assign_bins(confidence)
    return [
        {
            "confidence": float(confidence[mask].mean()),
            "accuracy": float(is_correct[mask].mean()),
            "rows": int(mask.sum()),
        }
        for mask in (bins == index for index in np.unique(bins))
    ]


def _assign_bins(confidence: Array) -> Array:
    return np.minimum((confidence * BIN_COUNT).astype(int), BIN_COUNT - 1)
