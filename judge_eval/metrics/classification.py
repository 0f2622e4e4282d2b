"""Classification metrics, computed from bootstrap draws of class counts."""

import numpy as np

from judge_eval.metrics.bootstrap import Array, ClusterBootstrap, safe_divide, sample_pseudocounts
from judge_eval.metrics.correlation import assign_rank_bins

AUROC_BIN_COUNT = 100


def sample_classification_metrics(
    gold: Array,
    predicted: Array,
    class_count: int,
    bootstrap: ClusterBootstrap,
    is_pass_fail: bool,
    stream: int = 0,
) -> dict[str, Array]:
    """Return draws of each classification metric by name.

    Args:
        gold: Each row's gold class index.
        predicted: Each row's predicted class index. `class_count` or more counts as an error.
        class_count: The number of classes.
        bootstrap: The rows' bootstrap weights.
        is_pass_fail: Whether the classes are pass and fail, which adds the binary metrics.
        stream: The random stream of the pseudocounts.
    """
    predicted = np.minimum(predicted, class_count)
    is_correct = gold == predicted
    column_count = class_count + 1
    hits, misses = bootstrap.sample_outcomes(is_correct, gold, class_count, stream)
    gold_counts = hits + misses
    false_positives = bootstrap.sample_counts(predicted, column_count, ~is_correct)
    # Assign error pseudocounts to each class's most frequent confusion.
    confusion = np.bincount(gold * column_count + predicted, minlength=class_count * column_count)
    confusion = confusion.reshape(class_count, column_count)[:, :-1] + 0.5 * (gold_counts[0] > 0)
    np.fill_diagonal(confusion, -1)
    pseudo_misses = misses - bootstrap.sample_counts(gold, class_count, ~is_correct)
    false_positives += pseudo_misses @ np.eye(column_count)[confusion.argmax(1)]

    predicted_counts = hits + false_positives[:, :-1]
    pooled_counts = gold_counts + predicted_counts
    total = gold_counts.sum(1)
    accuracy = safe_divide(hits.sum(1), total)
    chance = safe_divide((gold_counts * predicted_counts).sum(1), total**2)
    f1_scores = safe_divide(2 * hits, pooled_counts)[:, pooled_counts[0] > 0]
    vote_counts = np.column_stack([pooled_counts, false_positives[:, -1]])
    draws = {
        "accuracy": accuracy,
        "kappa": safe_divide(accuracy - chance, 1 - chance),
        "macro_f1": safe_divide(f1_scores.sum(1), f1_scores.shape[1]),
        "alpha": compute_nominal_alpha(1 - accuracy, vote_counts),
    }
    if is_pass_fail:
        draws["tnr"], draws["tpr"] = safe_divide(hits, gold_counts).T
        draws["precision"] = safe_divide(hits, predicted_counts)[:, 1]
    return draws


def sample_auroc(is_positive: Array, scores: Array, bootstrap: ClusterBootstrap) -> Array:
    """Return draws of the area under the ROC curve of `scores` for the rows in `is_positive`."""
    bins, _ = assign_rank_bins(scores, AUROC_BIN_COUNT)
    counts = bootstrap.sample_counts(2 * bins + is_positive, 2 * (bins.max() + 1))
    # Pseudocounts of each class with a random score keep a perfect ranking uncertain.
    random_counts = np.kron(np.bincount(bins) / len(bins), sample_pseudocounts(2, 0.5))
    draws = _compute_auroc(counts + random_counts)
    # Recenter the binned draws on the exact value.
    ranks, _ = assign_rank_bins(scores, len(scores))
    exact_counts = np.bincount(2 * ranks + is_positive, minlength=2 * (ranks.max() + 1))
    return draws + (_compute_auroc(exact_counts[None]) - draws[0])


def _compute_auroc(counts: Array) -> Array:
    """`counts` interleaves the negative and positive counts of each ascending score bin."""
    negatives, positives = counts[:, ::2], counts[:, 1::2]
    ordered_pairs = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return safe_divide(ordered_pairs, positives.sum(1) * negatives.sum(1))


def compute_nominal_alpha(disagreement: Array, vote_counts: Array) -> Array:
    """Return Krippendorff's alpha from the `disagreement` rate and `vote_counts` per class."""
    total = vote_counts.sum(1)
    return 1 - safe_divide(disagreement * total * (total - 1), total**2 - (vote_counts**2).sum(1))
