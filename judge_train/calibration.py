"""Fit a temperature, label biases and the weight of tie evidence on held-out predictions."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import log_softmax

from judge_core.schema.calibration import (
    MIN_CALIBRATION_ROWS,
    MIN_PROBABILITY,
    Calibration,
    build_verdict,
    compute_tie_evidence,
)
from judge_core.schema.item import Example, Item
from judge_core.schema.verdict import Verdict

# Gaussian priors on log(slope) and on the other parameters prevent overfitting on a few dozen rows.
PRIOR_PRECISION = 1.0


def fit_calibrations(
    examples: Sequence[Example],
    probs: Sequence[Sequence[float] | None],
    shortened_items: Iterable[Item] = (),
) -> dict[str, Calibration]:
    """Return a calibration, by name, for each rubric with at least `MIN_CALIBRATION_ROWS` rows.

    Args:
        examples: Labelled rows that the model was not trained on.
        probs: Each example's uncalibrated label probabilities, or None if its verdict failed.
        shortened_items: The items of `examples` whose prompts were shortened.
    """
    rows_by_rubric = defaultdict(list)
    for example, row in zip(examples, probs, strict=True):
        if row is not None:
            rows_by_rubric[example.item.rubric].append((example, row))
    calibrations = {
        rubric.name: _fit_calibration(*zip(*rows, strict=True))
        for rubric, rows in rows_by_rubric.items()
        if len(rows) >= MIN_CALIBRATION_ROWS
    }
    shortened_counts = Counter(item.rubric.name for item in shortened_items)
    for name, calibration in calibrations.items():
        calibration.shortened_rows = shortened_counts[name]
    return calibrations


def compute_calibrated_loss(
    examples: Sequence[Example], probs: Sequence[Sequence[float] | None]
) -> float:
    """Return the mean of `compute_row_losses`."""
    return float(compute_row_losses(examples, probs).mean())


def compute_row_losses(
    examples: Sequence[Example], probs: Sequence[Sequence[float] | None]
) -> np.ndarray:
    """Return each example's cross-entropy of `probs`, after calibration on `examples`.

    Calibration removes overconfidence, so model selection should not penalize it. A failed
    verdict (None) counts as the uniform distribution.
    """
    calibrations = fit_calibrations(examples, probs)
    losses = []
    for example, row in zip(examples, probs, strict=True):
        rubric = example.item.rubric
        row = [1 / len(rubric.labels)] * len(rubric.labels) if row is None else row
        calibration = calibrations.get(rubric.name)
        row = calibration.calibrate_probs(example.item, row) if calibration else row
        losses.append(-_compute_log_probs(row) @ example.target_probs)
    return np.array(losses)


def get_label_probs(verdict: Verdict) -> list[float] | None:
    """Return the probabilities of `verdict` in label order, or None if it failed."""
    return list(verdict.probs.values()) if verdict.probs else None


def calibrate_verdict(
    item: Item, verdict: Verdict, calibrations: Mapping[str, Calibration]
) -> Verdict:
    """Return the raw `verdict` on `item`, calibrated if its rubric is in `calibrations`."""
    calibration, probs = calibrations.get(item.rubric.name), get_label_probs(verdict)
    if calibration is None or probs is None:
        return verdict
    decision = build_verdict(item, calibration.calibrate_probs(item, probs))
    update = decision.model_dump(include={"label", "probs", "score"})
    update["calibrated"] = calibration.is_valid_for(bool(verdict.shortened))
    return verdict.model_copy(update=update)


def _compute_log_probs(probs: ArrayLike) -> np.ndarray:
    return np.log(np.maximum(probs, MIN_PROBABILITY))


def _fit_calibration(examples: Sequence[Example], probs: Sequence[Sequence[float]]) -> Calibration:
    rubric, log_probs = examples[0].item.rubric, _compute_log_probs(probs)
    targets = np.array([example.target_probs for example in examples])
    bias_mask, evidence = np.ones(len(rubric.labels)), np.zeros_like(log_probs)
    if rubric.is_pairwise:
        bias_mask[:2] = 0  # A bias on A or B would break the symmetry under swapped responses.
        if "tie" in rubric.labels:
            evidence[:, -1] = [
                compute_tie_evidence(row.item, p) for row, p in zip(examples, probs, strict=True)
            ]

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, tie_weight, bias = np.exp(parameters[0]), parameters[1], parameters[2:] * bias_mask
        predicted = log_softmax(slope * log_probs + tie_weight * evidence + bias, axis=1)
        residual = np.exp(predicted) - targets
        gradient = np.r_[
            slope * (residual * log_probs).sum(),
            (residual * evidence).sum(),
            residual.sum(axis=0) * bias_mask,
        ]
        penalty = PRIOR_PRECISION * parameters @ parameters / 2
        return penalty - (targets * predicted).sum(), gradient + PRIOR_PRECISION * parameters

    bounds = [(-5, 3)] + [(None, None)] * (1 + len(bias_mask))
    optimum = minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return Calibration(
        slope=np.exp(optimum[0]),
        bias=(optimum[2:] * bias_mask).tolist(),
        rows=len(examples),
        tie_similarity_weight=optimum[1],
    )
