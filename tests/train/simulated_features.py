"""A seeded simulation of cross-fitted closed-form judges on synthetic features."""

from types import SimpleNamespace

import numpy as np
from scipy.special import softmax
from scipy.stats import spearmanr
from sklearn.metrics import cohen_kappa_score

from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Example, Item
from judge_eval.metrics import compute_agreement
from judge_train.closed_form.evaluation import calibrate_head, predict_verdicts
from judge_train.closed_form.features import Features
from judge_train.closed_form.head import fit_verdict_head
from judge_train.config import FitConfig
from judge_train.data.splits import split_dataset
from judge_train.planning import DEFAULT_FOLDS
from tests.fakes import RUBRICS

HIDDEN_SIZE = 32
# The strength of the label's signal at each candidate depth, so that selection matters.
LAYER_SIGNALS = (1.0, 2.0, 2.2)
ROWS_PER_GROUP = 2
# The sampling error of the population metric must be small beside an interval's width.
POPULATION_ROWS = 50_000
METRICS = {"correct": "kappa", "quality": "spearman"}


def simulate_arrays(rng, rubric, row_count, signal_scale):
    """Return label indices and hidden states. Rows of a group share quality and noise."""
    group_indices = np.arange(row_count) // ROWS_PER_GROUP

    def sample_normal(*shape):
        shared, individual = rng.standard_normal((2, row_count, *shape), np.float32)
        return (shared[group_indices] + individual) / 2**0.5

    quality = sample_normal()
    states = 3 + sample_normal(len(LAYER_SIGNALS), 2, HIDDEN_SIZE)
    states[:, :, 0, :4] += (signal_scale * np.outer(quality, LAYER_SIGNALS) / 2)[..., None]
    ratings = quality + 0.5 * rng.normal(size=row_count)
    if rubric.kind == "score":
        return np.clip(np.round(2 + ratings), 0, 4).astype(int), states
    return (ratings <= -0.5).astype(int), states


def simulate_examples(rng, rubric, row_count, signal_scale):
    """Return labelled rows and their features."""
    label_indices, states = simulate_arrays(rng, rubric, row_count, signal_scale)
    examples = [
        Example(
            item=Item(
                id=str(row), rubric=rubric, input=str(row // ROWS_PER_GROUP), response=str(row)
            ),
            label=rubric.labels[label_index],
        )
        for row, label_index in enumerate(label_indices)
    ]
    return examples, Features(
        SimpleNamespace(is_pointwise=lambda _: False),
        list(range(1, len(LAYER_SIGNALS) + 1)),
        {example.item: [state] for example, state in zip(examples, states, strict=True)},
    )


def measure_coverage(rubric_name, row_count, trial_count, signal_scale=1.0, seed=0):
    """Return how often the cross-fitted interval covers the final judge's population metric.

    The second value is the mean of the estimate minus that metric.
    """
    rng, rubric, seen = np.random.default_rng(seed), RUBRICS[rubric_name], TrainingDataHashes()
    population = simulate_arrays(rng, rubric, POPULATION_ROWS, signal_scale)
    is_covered, errors = [], []
    for _ in range(trial_count):
        examples, features = simulate_examples(rng, rubric, row_count, signal_scale)
        test_rows, verdicts = [], []
        # The last splits are those of the final judge, and have no test rows.
        for splits in split_dataset(examples, None, DEFAULT_FOLDS, seen, FitConfig()):
            rows = splits.train + splits.calibration
            head = fit_verdict_head(rows, features)
            calibrations = calibrate_head(head, rows, seen)
            test_rows += splits.test
            verdicts += predict_verdicts(
                head, features, [e.item for e in splits.test], calibrations
            )
        intervals = compute_agreement(test_rows, verdicts, fold_count=DEFAULT_FOLDS)
        interval = intervals[METRICS[rubric_name]]
        true_value = compute_population_metric(rubric, head, calibrations[rubric_name], *population)
        is_covered.append(interval.low <= true_value <= interval.high)
        errors.append(interval.value - true_value)
    return np.mean(is_covered), np.mean(errors)


def compute_population_metric(rubric, head, calibration, label_indices, states):
    """Return Spearman's correlation or Cohen's kappa, from an independent implementation."""
    weight = head.weights[rubric.name]
    logits = np.tensordot(states[:, head.layer_count - 1, : len(weight)], weight, ((1, 2), (0, 2)))
    probs = softmax(calibration.slope * logits + calibration.bias, axis=1)
    if rubric.kind == "score":
        return spearmanr(label_indices, probs @ np.arange(len(rubric.labels))).statistic
    return cohen_kappa_score(label_indices, probs.argmax(axis=1))
