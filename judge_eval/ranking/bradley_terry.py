"""The Bradley-Terry model, with an optional length covariate."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array, hstack
from scipy.sparse.csgraph import connected_components, shortest_path
from scipy.special import expit, log_expit

from judge_eval.metrics.bootstrap import DRAW_COUNT, Array, ClusterBootstrap

LENGTH_PRIOR_PRECISION = 1 / 5**2
"""Keeps the length coefficient finite if the longer response always wins."""
MAX_NEWTON_STEPS = 100


@dataclass
class Comparisons:
    """Pairwise comparisons, as arrays with one entry per comparison."""

    system_a: Array
    """System indices."""
    system_b: Array
    outcome: Array
    """1 if A won, 0 if B won, 0.5 for a tie, and NaN if the verdict failed."""
    length_a: Array
    """Response lengths in characters."""
    length_b: Array
    groups: Array

    @property
    def length_difference(self) -> Array:
        """A's length minus B's, divided by their sum: from -1 to 1."""
        return (self.length_a - self.length_b) / np.maximum(self.length_a + self.length_b, 1)

    def take(self, rows: Array) -> Self:
        """Return the comparisons at `rows`, a mask or indices."""
        return type(self)(*(column[rows] for column in vars(self).values()))

    def build_win_graph(self, system_count: int) -> csr_array:
        """Return a graph with an edge from each system to each that it beat or tied."""
        a_scored, b_scored = self.outcome > 0, self.outcome < 1
        sources = np.r_[self.system_a[a_scored], self.system_b[b_scored]]
        targets = np.r_[self.system_b[a_scored], self.system_a[b_scored]]
        return csr_array((np.ones(len(sources)), (sources, targets)), (system_count, system_count))

    def build_design_matrix(self, system_count: int, control_length: bool) -> csr_array:
        """Return a column per system (1 for A, -1 for B), then optionally `length_difference`."""
        row_count = len(self.outcome)
        indices = np.tile(np.arange(row_count), 2), np.r_[self.system_a, self.system_b]
        design = csr_array((np.repeat([1.0, -1.0], row_count), indices), (row_count, system_count))
        if not control_length:
            return design
        return csr_array(hstack([design, csr_array(self.length_difference[:, None])]))


class BradleyTerryModel:
    """The maximum likelihood fit to connected `comparisons`, with a tie as half a win.

    Under separation (some systems never lose to the others) the fit does not exist. Those
    comparisons are then smoothed with one pseudo-tie, and the strength is marked as unbounded.
    """

    def __init__(self, comparisons: Comparisons, system_count: int) -> None:
        self._comparisons, self._system_count = comparisons, system_count
        self.bootstrap = ClusterBootstrap(comparisons.groups)
        graph = comparisons.build_win_graph(system_count)
        _, components = connected_components(graph, connection="strong")
        is_reachable = np.isfinite(shortest_path(graph, unweighted=True))
        # Strengths are centred on the largest strongly connected component, if there is one.
        self._is_reference = components == np.bincount(components).argmax()
        self.is_bounded_above = is_reachable[self._is_reference].any(0)
        self.is_bounded_below = is_reachable[:, self._is_reference].any(1)
        if self._is_reference.sum() == 1:
            self._is_reference = np.ones(system_count, bool)
            self.is_bounded_above = is_reachable.sum(0) > 1
            self.is_bounded_below = is_reachable.sum(1) > 1
        a, b = comparisons.system_a, comparisons.system_b
        self._is_separated = is_separated = components[a] != components[b]
        counts = np.bincount(np.r_[a[is_separated], b[is_separated]], minlength=system_count)
        smoothing = is_separated / (1 + np.maximum(counts[a], counts[b]))
        self._outcome = comparisons.outcome + smoothing * (0.5 - comparisons.outcome)

    def sample_strengths(self, control_length: bool = False) -> Array:
        """Return [draws, systems] log-odds strengths; at equal lengths if `control_length`."""
        comparisons, size, bootstrap = self._comparisons, self._system_count, self.bootstrap
        design = comparisons.build_design_matrix(size, control_length)
        # Only differences are identified, so the penalty constrains the strengths to sum to 0.
        penalty = np.ones((size + control_length,) * 2)
        if control_length:
            penalty[size] = penalty[:, size] = 0
            penalty[size, size] = LENGTH_PRIOR_PRECISION
        parameters, hessian = fit_logistic_regression(design, self._outcome, penalty)
        probs = expit(design @ parameters)
        residuals, variances = self._outcome - probs, probs * (1 - probs)

        # One Newton step under each draw's weights approximates a refit.
        gradients = bootstrap.sample_counts(comparisons.system_a, size, residuals)
        gradients -= bootstrap.sample_counts(comparisons.system_b, size, residuals)
        if control_length:
            length_gradients = bootstrap.sample_sums(residuals * comparisons.length_difference)
            gradients = np.c_[gradients, length_gradients]
        # Residuals have no variance if every row is tied or separated, so model-based noise is
        # added: the full variance for separated rows, and that of one row for the others.
        noise_weights = variances * np.where(self._is_separated, 1, 1 / len(variances))
        noise_covariance = _compute_gram_matrix(design, noise_weights) + penalty
        noise = np.random.default_rng(0).standard_normal((DRAW_COUNT + 1, len(parameters)))
        noise[0] = 0
        gradients = gradients - gradients[0] + noise @ np.linalg.cholesky(noise_covariance).T
        strengths = (parameters + np.linalg.solve(hessian, gradients.T).T)[:, :size]
        return strengths - strengths[:, self._is_reference].mean(1, keepdims=True)


def fit_logistic_regression(
    design: csr_array, outcome: Array, penalty: Array
) -> tuple[Array, Array]:
    """Minimise the log loss plus the quadratic `penalty`. Return the parameters and the Hessian."""

    def compute_loss(parameters: Array) -> float:
        logits = design @ parameters
        return parameters @ penalty @ parameters / 2 - outcome @ logits - log_expit(-logits).sum()

    parameters = np.zeros(len(penalty))
    for _ in range(MAX_NEWTON_STEPS):
        probs = expit(design @ parameters)
        hessian = _compute_gram_matrix(design, probs * (1 - probs)) + penalty
        step = np.linalg.solve(hessian, design.T @ (outcome - probs) - penalty @ parameters)
        # Backtracking line search: a full step can overshoot on imbalanced data.
        while np.abs(step).max() > 0.5 and compute_loss(parameters + step) > compute_loss(
            parameters
        ):
            step /= 2
        parameters += step
        if np.abs(step).max() < 1e-8:
            break
    return parameters, hessian


def _compute_gram_matrix(design: csr_array, weights: Array) -> Array:
    return (design.T @ (design * weights[:, None])).toarray()
