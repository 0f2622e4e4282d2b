"""One rubric's linear head: a ridge regression from hidden states to label logits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import orth
from scipy.special import softmax

from judge_core.prompts.pointwise import compute_pair_logits
from judge_core.schema.calibration import average_orders
from judge_core.schema.item import Example
from judge_core.schema.rubric import Rubric
from judge_train.closed_form.ridge import RELATIVE_PENALTIES, fit_ridge, fit_two_stage_ridge

# The last token's weight in the standardised features, relative to the response mean.
LAST_TOKEN_WEIGHT = 0.5
# The variance of an earlier head's logits as features, relative to all other features together.
PRIOR_VARIANCE = 10.0
# Floor of a column's standard deviation, relative to its magnitude.
ROUNDING_FLOOR = 0.02
# Floor of the residual variance, which bounds the logits where the labels are separable.
MIN_RESIDUAL_VARIANCE = 0.05
# With fewer human labels, a second regression that corrects a teacher's fit selects noise.
MIN_LABELS_FOR_CORRECTION, MIN_SCORES_FOR_CORRECTION = 30, 60


@dataclass(frozen=True)
class RubricHead:
    """A fitted head.

    Attributes:
        weight: Shape (sources, label tokens, hidden size). Source 0 multiplies the last token's
            state and source 1, if present, the mean state of the response.
        out_of_fold_probs: Shape (examples, labels), each row from a fit without its group.
        relative_error: The out-of-fold squared error, divided by that of a constant prediction.
        relative_penalty: The selected ridge penalty.
    """

    weight: np.ndarray
    out_of_fold_probs: np.ndarray
    relative_error: float
    relative_penalty: float


def fit_rubric_head(
    examples: Sequence[Example],
    states: np.ndarray,
    is_pointwise: bool,
    prior_weight: np.ndarray | None = None,
    penalties: Sequence[float] = RELATIVE_PENALTIES,
    null_directions: np.ndarray | None = None,
) -> RubricHead:
    """Regress the labels of one rubric on hidden states.

    The output head of a language model has no bias. The features are therefore not centred: their
    large mean acts as the intercept, and a regression on a constant target supplies label priors.

    Args:
        examples: The rubric's examples. Human labels, if there are any, select the penalty and
            correct the fit to the other labels.
        states: Shape (examples, prompts, sources, hidden size). A pair has two prompts: one for
            each response if `is_pointwise`, otherwise one for each order.
        is_pointwise: Whether a pair's logits are the difference of its responses' scores.
        prior_weight: The `weight` of an earlier head, whose logits become features.
        penalties: The candidate ridge penalties.
        null_directions: Differences of states that must not change the logits, of shape
            (directions, sources, hidden size).
    """
    rubric = examples[0].item.rubric
    _, prompt_count, source_count, hidden_size = states.shape
    inputs = states.reshape(-1, source_count * hidden_size).astype(np.float64)
    scale = compute_feature_scale(inputs, source_count)
    prior = np.empty((inputs.shape[1], 0))
    if prior_weight is not None:
        prior = prior_weight.mT.reshape(inputs.shape[1], -1)
        prior_variance = (inputs @ prior).var(axis=0).sum() + 1e-12
        prior = prior * np.sqrt(PRIOR_VARIANCE * inputs.shape[1] / prior_variance)

    def compute_features(values: np.ndarray) -> np.ndarray:
        return np.hstack([values * scale, values @ prior])

    features = compute_features(inputs)
    null_inputs = np.reshape(() if null_directions is None else null_directions, (-1, len(scale)))
    if is_pointwise:
        # Without the mean direction, scores stay near 0, where bfloat16 resolves them.
        null_inputs = np.vstack([null_inputs, inputs.mean(axis=0)])
        features = features[0::2] - features[1::2]
        rows = list(examples)
    elif prompt_count == 2:
        rows = [row for example in examples for row in (example, example.swap_responses())]
    else:
        rows = list(examples)
    # Ridge coefficients lie in the span of the features, so they are orthogonal to this basis too.
    null_basis = orth(compute_features(null_inputs).T)
    features -= features @ null_basis @ null_basis.T
    target_probs = np.array([row.target_probs for row in rows])
    is_validation = np.array([row.label_source == "human" for row in rows])
    is_validation |= not is_validation.any()

    targets = _encode_targets(rubric, target_probs, is_pointwise)
    # The last output is the constant 1. It is scaled so that it does not affect the penalty.
    constant = 0.0 if is_pointwise else 1e-3
    outputs = np.hstack([targets, np.full((len(rows), 1), constant)])
    min_row_count = (
        MIN_SCORES_FOR_CORRECTION if rubric.kind == "score" else MIN_LABELS_FOR_CORRECTION
    )
    fit = fit_two_stage_ridge if is_validation.sum() >= min_row_count else fit_ridge
    solution = fit(features, outputs, [row.item.group for row in rows], is_validation, penalties)
    link = _build_link(rubric, target_probs, solution.squared_error, is_pointwise)
    link[-1] /= constant or 1

    coefficients = solution.coefficients @ link
    weight = scale[:, None] * coefficients[: len(scale)] + prior @ coefficients[len(scale) :]
    logits = solution.out_of_fold_predictions @ link
    if is_pointwise:  # The difference is scored against a response whose logits are 0.
        logits = np.stack([logits, np.zeros_like(logits)], axis=1)
    return RubricHead(
        weight.reshape(source_count, hidden_size, -1).mT,
        compute_probs(rubric, logits.reshape(len(examples), prompt_count, -1), is_pointwise),
        solution.squared_error / max(np.square(targets[is_validation]).sum(axis=1).mean(), 1e-6),
        solution.relative_penalty,
    )


def compute_logits(states: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Apply a `RubricHead.weight` to `states`, giving shape (items, prompts, label tokens)."""
    return np.tensordot(states, weight, axes=((2, 3), (0, 2)))


def compute_probs(rubric: Rubric, logits: np.ndarray, is_pointwise: bool) -> np.ndarray:
    """Convert `logits` of shape (items, prompts, label tokens) to each item's probabilities."""
    if is_pointwise:
        log_odds = logits[..., 0] - logits[..., 1]
        pair_logits = compute_pair_logits(log_odds[:, 0] - log_odds[:, 1])
        return softmax(np.stack(pair_logits[: len(rubric.labels)], axis=1), axis=1)
    return np.array([average_orders(orders) for orders in softmax(logits, axis=-1)])


def compute_feature_scale(inputs: np.ndarray, source_count: int) -> np.ndarray:
    """Return the factors that standardise each column and weight each source."""
    deviations = inputs.std(axis=0).reshape(source_count, -1)
    # The floors keep a nearly constant column from amplifying bfloat16 rounding errors.
    rounding_floor = ROUNDING_FLOOR * np.abs(inputs).mean(axis=0).reshape(source_count, -1) + 1e-6
    floor = np.maximum(0.1 * np.median(deviations, axis=1, keepdims=True), rounding_floor)
    weights = np.array([LAST_TOKEN_WEIGHT, 1.0][:source_count])
    weights /= np.sqrt(np.square(weights).mean())
    return (weights[:, None] / np.maximum(deviations, floor)).ravel()


def _encode_targets(rubric: Rubric, target_probs: np.ndarray, is_pointwise: bool) -> np.ndarray:
    """Return the centred regression targets: a preference, a score or the label distribution."""
    if is_pointwise:
        return target_probs[:, :1] - target_probs[:, 1:2]
    if rubric.kind == "score":
        scores = target_probs @ np.arange(len(rubric.labels))
        return (scores - scores.mean())[:, None]
    return target_probs - target_probs.mean(axis=0)


def _build_link(
    rubric: Rubric, target_probs: np.ndarray, squared_error: float, is_pointwise: bool
) -> np.ndarray:
    """Return the matrix from the outputs and the constant to logits, for Gaussian residuals."""
    variance = max(squared_error, MIN_RESIDUAL_VARIANCE)
    if is_pointwise:
        return np.array([[1.0, -1.0], [0.0, 0.0]]) / variance
    priors = (target_probs.sum(axis=0) + 0.5) / (len(target_probs) + 0.5 * len(rubric.labels))
    if rubric.kind == "score":
        levels = np.arange(len(priors))
        levels = levels - (target_probs @ levels).mean()
        # Disagreement among raters adds to the residual variance of a single vote.
        variance += (target_probs @ levels**2 - (target_probs @ levels) ** 2).mean()
        return np.stack([levels, -(levels**2) / 2]) / variance
    return np.vstack([np.eye(len(priors)) / variance, np.log(priors)])
