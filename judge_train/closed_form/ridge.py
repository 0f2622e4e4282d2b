"""Ridge regression with exact leave-one-group-out cross-validation."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

# Multiples of the feature count, which is the total variance of standardised features.
RELATIVE_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
FIRST_STAGE_WEIGHTS = (0.5, 1.0)


@dataclass(frozen=True)
class RidgeSolution:
    """The solution at the penalty with the lowest cross-validated error.

    Attributes:
        coefficients: Shape (features, outputs).
        out_of_fold_predictions: Each row's outputs from a fit without that row's group.
        squared_error: The mean over validation rows of the squared out-of-fold error.
        relative_penalty: The selected penalty, as a multiple of the feature count.
    """

    coefficients: np.ndarray
    out_of_fold_predictions: np.ndarray
    squared_error: float
    relative_penalty: float


def fit_ridge(
    features: np.ndarray,
    targets: np.ndarray,
    groups: Sequence[Hashable],
    is_validation: np.ndarray,
    penalties: Sequence[float] = RELATIVE_PENALTIES,
) -> RidgeSolution:
    """Fit a ridge regression without an intercept. One eigendecomposition serves all penalties.

    Args:
        features: Shape (rows, features), with columns of unit variance.
        targets: Shape (rows, outputs).
        groups: Each row's group. A group is held out as a whole.
        is_validation: The mask of the rows whose error selects the penalty.
        penalties: The candidates, as multiples of the feature count.
    """
    basis, eigenvalues = _decompose_kernel(features)
    projected_targets = basis.T @ targets
    group_batches = _batch_groups_by_size(groups)
    candidates = []
    for relative_penalty in penalties:
        shrinkage = eigenvalues / (eigenvalues + relative_penalty * features.shape[1])
        residuals = targets - basis @ (shrinkage[:, None] * projected_targets)
        # With the hat matrix H, group g's held-out residuals are (I - H_gg)^-1 times its residuals.
        for indices in group_batches:
            block = basis[indices]
            hat_blocks = (block * shrinkage) @ block.mT
            identity = np.eye(indices.shape[1])
            residuals[indices] = np.linalg.solve(identity - hat_blocks, residuals[indices])
        error = float(np.square(residuals[is_validation]).sum(axis=1).mean())
        candidates.append((error, relative_penalty, targets - residuals))
    error, relative_penalty, predictions = min(candidates, key=lambda candidate: candidate[0])
    denominators = eigenvalues + relative_penalty * features.shape[1]
    coefficients = features.T @ (basis @ (projected_targets / denominators[:, None]))
    return RidgeSolution(coefficients, predictions, error, relative_penalty)


def fit_two_stage_ridge(
    features: np.ndarray,
    targets: np.ndarray,
    groups: Sequence[Hashable],
    is_trusted: np.ndarray,
    penalties: Sequence[float] = RELATIVE_PENALTIES,
) -> RidgeSolution:
    """Fit all rows, then regress the residuals of the rows in the mask `is_trusted`.

    In a single fit, a teacher's many labels outweigh the few human ones, and the solution
    inherits the teacher's systematic errors. See `fit_ridge` for the other arguments.
    """
    first = fit_ridge(features, targets, groups, is_trusted, penalties)
    if is_trusted.all():
        return first
    trusted_groups, is_validation = list(compress(groups, is_trusted)), is_trusted[is_trusted]
    solutions = []
    for weight in FIRST_STAGE_WEIGHTS:
        predictions = weight * first.out_of_fold_predictions
        residuals = (targets - predictions)[is_trusted]
        second = fit_ridge(
            features[is_trusted], residuals, trusted_groups, is_validation, penalties
        )
        corrections = features @ second.coefficients
        corrections[is_trusted] = second.out_of_fold_predictions
        solutions.append(
            RidgeSolution(
                weight * first.coefficients + second.coefficients,
                predictions + corrections,
                second.squared_error,
                first.relative_penalty,
            )
        )
    return min(solutions, key=lambda solution: solution.squared_error)


def _decompose_kernel(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvectors and eigenvalues of `features @ features.T`, by the smaller Gram."""
    if len(features) <= features.shape[1]:
        eigenvalues, basis = np.linalg.eigh(features @ features.T)
        return basis, eigenvalues.clip(min=0)
    eigenvalues, right_vectors = np.linalg.eigh(features.T @ features)
    is_nonzero = eigenvalues > 1e-12 * eigenvalues[-1]
    eigenvalues = eigenvalues[is_nonzero]
    return features @ (right_vectors[:, is_nonzero] / np.sqrt(eigenvalues)), eigenvalues


def _batch_groups_by_size(groups: Sequence[Hashable]) -> list[np.ndarray]:
    """Return one array of row indices, of shape (groups, size), for each group size."""
    indices_by_group = defaultdict(list)
    for index, group in enumerate(groups):
        indices_by_group[group].append(index)
    groups_by_size = defaultdict(list)
    for indices in indices_by_group.values():
        groups_by_size[len(indices)].append(indices)
    return [np.array(batch) for batch in groups_by_size.values()]
