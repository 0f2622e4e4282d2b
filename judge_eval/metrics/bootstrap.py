"""95% confidence intervals from a Bayesian cluster bootstrap.

Two corrections extend the plain bootstrap: Jeffreys pseudocounts keep rare or unobserved outcomes
uncertain, and a Student's t factor widens the interval when there are few groups.

Every array of *draws* has the point estimate at index 0 and the bootstrap replicates after it, so
one vectorized expression computes both a statistic and its interval.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array
from scipy.special import ndtri, stdtrit

Array = NDArray[Any]
Bounds = tuple[float, float]
DRAW_COUNT = 2000
MAX_BLOCKS = 1000
"""Groups beyond this count are merged at random into this many independent blocks."""
MIN_INTERVAL_WIDTH = 1e-6
UNBOUNDED = (-math.inf, math.inf)
_NO_VARIATION = "an interval needs rows that vary"


@dataclass(frozen=True, slots=True)
class Interval:
    """A point estimate with its 95% confidence interval. `reason` explains any None field."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    reason: str | None = None

    @property
    def sign(self) -> int:
        """1 if the whole interval is above zero, -1 if it is below zero, else 0."""
        if self.low is None or self.high is None:
            return 0
        return (self.low > 0) - (self.high < 0)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, which omits an empty `reason`."""
        fields = {"value": self.value, "low": self.low, "high": self.high}
        return fields | ({"reason": self.reason} if self.reason else {})


class ClusterBootstrap:
    """Seeded bootstrap weights per group. Statistics that share an instance are paired.

    Args:
        groups: The group of each row.
    """

    def __init__(self, groups: Sequence[Hashable] | Array) -> None:
        codes: dict[Hashable, int] = {}
        self._groups = np.array([codes.setdefault(g, len(codes)) for g in groups], dtype=np.intp)
        self._block_by_group = np.random.default_rng(0).permutation(len(codes)) % MAX_BLOCKS

    def take(self, rows: Array) -> ClusterBootstrap:
        """Select `rows` by mask or by index (repeats allowed), keeping their weights."""
        return self._with_groups(self._groups[rows])

    @staticmethod
    def concatenate(parts: Sequence[ClusterBootstrap]) -> ClusterBootstrap:
        """Join `parts` that were selected from one instance with `take`."""
        return parts[0]._with_groups(np.concatenate([part._groups for part in parts]))

    @property
    def row_count(self) -> int:
        """The number of selected rows."""
        return len(self._groups)

    @cached_property
    def group_count(self) -> int:
        """The number of distinct groups among the selected rows."""
        return int(np.count_nonzero(np.bincount(self._groups)))

    @cached_property
    def weights(self) -> Array:
        """Weights with mean 1, shaped [draws, non-empty blocks]. Draw 0 is all ones."""
        weights = _sample_weights(min(len(self._block_by_group), MAX_BLOCKS))
        blocks = np.unique(self._block_by_group[self._groups])
        return weights if len(blocks) == weights.shape[1] else weights[:, blocks]

    def sample_sums(self, columns: ArrayLike) -> Array:
        """Return draws of the sums of `columns`: [rows] gives [draws], [rows, k] [draws, k]."""
        membership = csr_array(
            (np.ones(self.row_count), (self._row_blocks, np.arange(self.row_count))),
            shape=(self.weights.shape[1], self.row_count),
        )
        return self.weights @ (membership @ np.asarray(columns, dtype=float))

    def sample_counts(self, classes: Array, class_count: int, amounts: ArrayLike = 1.0) -> Array:
        """Return draws of the sum of `amounts` in each class, shaped [draws, class_count]."""
        return self.weights @ self._sum_by_block(classes, class_count, amounts)

    def sample_outcomes(
        self, is_hit: Array, classes: Array, class_count: int, stream: int = 0
    ) -> tuple[Array, Array]:
        """Return draws of the hit and miss counts per class, with Jeffreys pseudocounts.

        Args:
            is_hit: Each row's binary outcome.
            classes: Each row's class index.
            class_count: The number of classes.
            stream: The pseudocounts' random stream. The terms of a difference need distinct ones.
        """
        counts = self._sum_by_block(classes, class_count, 1.0)
        hits = self._sum_by_block(classes, class_count, is_hit)
        total = np.maximum(counts.sum(0), 1)
        rate = hits.sum(0) / total
        # Scale pseudocounts by the design effect. Without observed misses it defaults to the
        # geometric mean of 1 and the group size.
        prior_effect = np.sqrt((counts**2).sum(0) / total)
        cluster_variance = ((hits - rate * counts) ** 2).sum(0)
        design_effect = (cluster_variance + prior_effect) / (total * rate * (1 - rate) + 1)
        is_present = counts.any(0)
        pseudocounts = sample_pseudocounts(
            2 * class_count, 1 / max(2, int(is_present.sum())), stream
        )
        scale = is_present * np.maximum(design_effect, 1)
        return (
            self.weights @ hits + scale * pseudocounts[:, :class_count],
            self.weights @ (counts - hits) + scale * pseudocounts[:, class_count:],
        )

    def sample_mean(self, values: ArrayLike) -> Array:
        """Return draws of the mean of `values`."""
        return safe_divide(self.sample_sums(values), self.sample_sums(np.ones(self.row_count)))

    def sample_rate(self, flags: ArrayLike, stream: int = 0) -> Array:
        """Return draws of the fraction of true `flags`, with pseudocounts from `stream`."""
        classes = np.zeros(self.row_count, np.intp)
        hits, misses = self.sample_outcomes(np.asarray(flags), classes, 1, stream)
        return safe_divide(hits, hits + misses)[:, 0]

    def compute_interval(
        self, draws: Array, bounds: Bounds = UNBOUNDED, undefined: str = "there are no rows"
    ) -> Interval:
        """Return the percentile interval of `draws`, which never has zero width.

        If the replicates do not vary, the interval is the Clopper-Pearson bound on the fraction
        of groups that could lie elsewhere in `bounds`. With infinite `bounds` there is none.

        Args:
            draws: The point estimate, followed by its bootstrap replicates.
            bounds: The statistic's range, to which the result is clipped.
            undefined: The reason to report if the point estimate is NaN.
        """
        value = float(draws[0])
        if not math.isfinite(value):
            return Interval(reason=undefined)
        value = min(max(value, bounds[0]), bounds[1])
        replicates = np.sort(draws[1:][np.isfinite(draws[1:])])
        if self.group_count < 2:
            return Interval(value, reason="an interval needs rows from two or more groups")
        if len(replicates) == 0:
            return Interval(value, reason=_NO_VARIATION)
        low, median, high = (replicates[int(q * len(replicates))] for q in (0.025, 0.5, 0.975))
        low, high = (float(median + self._t_factor * (end - median)) for end in (low, high))
        low, high = max(bounds[0], min(low, value)), min(bounds[1], max(high, value))
        if high - low >= MIN_INTERVAL_WIDTH:
            return Interval(value, low, high)
        if not all(map(math.isfinite, bounds)):
            return Interval(value, reason=_NO_VARIATION)
        unobserved_fraction = float(1 - 0.025 ** (1 / self._effective_group_count))
        low, high = (value + unobserved_fraction * (bound - value) for bound in bounds)
        return Interval(value, low, high)

    def _with_groups(self, groups: Array) -> ClusterBootstrap:
        subset = ClusterBootstrap([])
        subset._groups, subset._block_by_group = groups, self._block_by_group
        return subset

    @cached_property
    def _row_blocks(self) -> Array:
        return np.unique(self._block_by_group[self._groups], return_inverse=True)[1]

    @cached_property
    def _effective_group_count(self) -> float:
        """Kish's effective sample size, which discounts uneven group sizes."""
        sizes = np.bincount(self._groups).astype(float)
        return max(2.0, self.row_count**2 / (sizes @ sizes))

    @cached_property
    def _t_factor(self) -> float:
        count = self._effective_group_count
        return math.sqrt((count + 1) / (count - 1)) * stdtrit(count - 1, 0.975) / ndtri(0.975)

    def _sum_by_block(self, classes: Array, class_count: int, amounts: ArrayLike) -> Array:
        block_count = self.weights.shape[1]
        amounts = np.broadcast_to(np.asarray(amounts, dtype=float), self.row_count)
        cells = self._row_blocks * class_count + classes
        sums = np.bincount(cells, amounts, block_count * class_count)
        return sums.reshape(block_count, class_count)


def compute_mean_interval(
    values: ArrayLike, groups: Sequence[Hashable] | Array, bounds: Bounds = UNBOUNDED
) -> Interval:
    """Return the interval of the mean of `values`, clustered by `groups`, within `bounds`."""
    bootstrap = ClusterBootstrap(groups)
    return bootstrap.compute_interval(bootstrap.sample_mean(values), bounds)


def compute_rate_interval(flags: ArrayLike, groups: Sequence[Hashable] | Array) -> Interval:
    """Return the interval of the fraction of true `flags`, clustered by `groups`."""
    bootstrap = ClusterBootstrap(groups)
    return bootstrap.compute_interval(bootstrap.sample_rate(flags), (0, 1))


def safe_divide(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Divide elementwise, returning NaN where `denominator` is zero up to rounding error."""
    is_nonzero = np.abs(np.asarray(denominator)) > 1e-12
    return np.divide(numerator, np.where(is_nonzero, denominator, np.nan))


@lru_cache(maxsize=16)
def sample_pseudocounts(column_count: int, mean: float, stream: int = 0) -> Array:
    """Return Gamma(`mean`) pseudocounts, shaped [draws, column_count] and zero in draw 0."""
    shape = (DRAW_COUNT + 1, column_count)
    pseudocounts = np.random.default_rng([1, stream]).standard_gamma(mean, shape)
    pseudocounts[0] = 0
    return pseudocounts


@lru_cache(maxsize=4)
def _sample_weights(block_count: int) -> Array:
    weights = np.random.default_rng(0).standard_exponential((block_count, DRAW_COUNT + 1)).T
    weights[0] = 1
    return weights
