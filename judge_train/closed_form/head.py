"""Select the depth and the pooling of a judge's output head by grouped cross-validation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from judge_core.schema.item import Example, Item
from judge_train.closed_form.features import Features
from judge_train.closed_form.invariance import constrain_head
from judge_train.closed_form.regression import (
    RubricHead,
    compute_logits,
    compute_probs,
    fit_rubric_head,
)
from judge_train.closed_form.ridge import RELATIVE_PENALTIES
from judge_train.data.contrasts import Contrast

# The fractions by which pooling and more layers must lower the cross-validated error.
MIN_POOLING_GAIN = 0.01
MIN_DEPTH_GAIN = 0.01
# A head that already fits its training rows leaves gradient steps little error to learn from.
INITIAL_PENALTY = 10.0

HeadWeights = Mapping[str, np.ndarray]
"""Each rubric's `RubricHead.weight`, by rubric name."""


@dataclass(frozen=True)
class VerdictHead:
    """A linear head for each rubric, on the base model truncated to `layer_count` layers.

    Attributes:
        layer_count: The number of decoder layers that the judge runs.
        weights: The head of each rubric.
        out_of_fold_probs: Each training example's probabilities from a fit without its group.
        record: The selected settings and the errors of the alternatives, as JSON.
    """

    layer_count: int
    weights: HeadWeights
    out_of_fold_probs: list[list[float]]
    record: dict[str, Any]

    def compute_logits(self, items: Sequence[Item], features: Features) -> np.ndarray:
        """Return the logits of one rubric's `items`, of shape (items, prompts, label tokens)."""
        weight = self.weights[items[0].rubric.name]
        states = features.stack_states(items, self.layer_count, pooled=len(weight) > 1)
        return compute_logits(states, weight)

    def predict_probs(self, items: Sequence[Item], features: Features) -> list[list[float]]:
        """Return the uncalibrated probabilities that the served judge gives to `items`."""
        probs: dict[int, list[float]] = {}
        for indices in _group_indices_by_rubric(items).values():
            rubric = items[indices[0]].rubric
            logits = self.compute_logits([items[index] for index in indices], features)
            rows = compute_probs(rubric, logits, features.renderer.is_pointwise(rubric))
            probs.update(zip(indices, rows.tolist(), strict=True))
        return [probs[index] for index in range(len(items))]


def fit_verdict_head(
    examples: Sequence[Example],
    features: Features,
    prior_weights: HeadWeights | None = None,
    is_initial: bool = False,
    contrasts: Sequence[Contrast] = (),
) -> VerdictHead:
    """Fit every rubric at every candidate depth, and keep the shallowest of the best depths.

    Args:
        examples: The training examples.
        features: Their hidden states.
        prior_weights: An earlier judge's heads. A rubric without examples keeps its head.
        is_initial: Fit the starting point of gradient steps, at the greatest depth and with
            `INITIAL_PENALTY`.
        contrasts: The distractions whose gains `constrain_head` removes at the selected depth.
    """
    prior_weights = prior_weights or {}
    indices_by_rubric = _group_indices_by_rubric([example.item for example in examples])
    heads_by_depth = {
        layer_count: {
            name: _select_pooling(
                [examples[index] for index in indices],
                features,
                layer_count,
                prior_weights.get(name),
                [INITIAL_PENALTY] if is_initial else RELATIVE_PENALTIES,
            )
            for name, indices in indices_by_rubric.items()
        }
        for layer_count in features.layer_counts[-1 if is_initial else 0 :]
    }
    errors = {
        layer_count: fmean(head.relative_error for head in heads.values())
        for layer_count, heads in heads_by_depth.items()
    }
    max_error = min(errors.values()) * (1 + MIN_DEPTH_GAIN)
    layer_count = min(count for count, error in errors.items() if error <= max_error)
    heads = heads_by_depth[layer_count]

    probs: dict[int, list[float]] = {}
    distractions = {}
    for name, indices in indices_by_rubric.items():
        heads[name], distractions[name] = constrain_head(
            heads[name],
            [examples[index] for index in indices],
            features,
            layer_count,
            prior_weights.get(name),
            contrasts,
        )
        probs.update(zip(indices, heads[name].out_of_fold_probs.tolist(), strict=True))
    return VerdictHead(
        layer_count,
        {**prior_weights, **{name: head.weight for name, head in heads.items()}},
        [probs[index] for index in range(len(examples))],
        {
            "relative_error_by_layer_count": {str(count): error for count, error in errors.items()},
            "relative_penalties": {name: head.relative_penalty for name, head in heads.items()},
            "distractions": distractions,
        },
    )


def _select_pooling(
    examples: Sequence[Example],
    features: Features,
    layer_count: int,
    prior: np.ndarray | None,
    penalties: Sequence[float],
) -> RubricHead:
    """Fit one rubric with and without the response's mean state, and return the better head."""
    items = [example.item for example in examples]
    is_pointwise = features.renderer.is_pointwise(items[0].rubric)

    def fit_head(pooled: bool) -> RubricHead:
        states = features.stack_states(items, layer_count, pooled)
        return fit_rubric_head(examples, states, is_pointwise, prior, penalties)

    if prior is not None:
        return fit_head(pooled=len(prior) > 1)
    last_token_head = fit_head(pooled=False)
    if items[0].rubric.is_pairwise and not is_pointwise:
        return last_token_head  # A joint prompt has no single response to pool.
    pooled_head = fit_head(pooled=True)
    max_error = last_token_head.relative_error * (1 - MIN_POOLING_GAIN)
    return pooled_head if pooled_head.relative_error < max_error else last_token_head


def _group_indices_by_rubric(items: Sequence[Item]) -> dict[str, list[int]]:
    indices = defaultdict(list)
    for index, item in enumerate(items):
        indices[item.rubric.name].append(index)
    return indices
