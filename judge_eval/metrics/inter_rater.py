"""Inter-rater agreement. Adjudicated labels are ignored, since they may derive from the votes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np

from judge_core.schema.item import Example
from judge_eval.metrics.bootstrap import Array, safe_divide, sample_pseudocounts
from judge_eval.metrics.classification import compute_nominal_alpha
from judge_eval.metrics.correlation import compute_interval_alpha
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.registry import BootstrapStatistic, Statistics, average_statistics

MAX_RATER_PAIRS = 6
MAX_RATER_FOLDS = 12
MIN_FOLD_VOTES = 30
"""A rater with fewer votes shares a fold with another rater."""
RaterPair = tuple[str, str]


class Votes(NamedTuple):
    """One entry per vote, ordered by row, for the rows with two or more votes."""

    rows: Array
    raters: Array
    codes: Array
    row_vote_counts: Array


class RaterFold(NamedTuple):
    """Held-out votes, with the consensus of the other raters as their gold labels."""

    evaluation_set: EvaluationSet
    votes: Predictions
    rows: Array


class InterRaterAgreement:
    """Agreement among the raters of `examples`, whose rows `evaluation_set` encodes."""

    def __init__(self, examples: Sequence[Example], evaluation_set: EvaluationSet) -> None:
        self._evaluation_set = evaluation_set
        self._votes_by_row = {
            row: example.labels for row, example in enumerate(examples) if len(example.labels) > 1
        }
        self.names = sorted({name for votes in self._votes_by_row.values() for name in votes})
        self.row_count = len(self._votes_by_row)
        index_by_name = {name: index for index, name in enumerate(self.names)}
        entries = [
            (row, index_by_name[name], evaluation_set.encode_label(votes[name]), len(votes))
            for row, votes in self._votes_by_row.items()
            for name in sorted(votes)
        ]
        rows, raters, codes, row_vote_counts = np.array(entries).reshape(-1, 4).T
        self._votes = Votes(rows.astype(np.intp), raters.astype(np.intp), codes, row_vote_counts)

    @cached_property
    def most_frequent_pairs(self) -> list[RaterPair]:
        """The pairs of raters that share the most rows."""
        rater_sets = Counter(tuple(sorted(votes)) for votes in self._votes_by_row.values())
        pair_counts: Counter[RaterPair] = Counter()
        for names, count in rater_sets.items():
            pair_counts.update(dict.fromkeys(combinations(names, 2), count))
        return [pair for pair, _ in pair_counts.most_common(MAX_RATER_PAIRS)]

    def sample_pair_agreement(self, pair: RaterPair) -> Statistics:
        """Return draws of the agreement of the second rater in `pair` with the first."""
        rows = [row for row, votes in self._votes_by_row.items() if votes.keys() >= set(pair)]
        encode_label = self._evaluation_set.encode_label
        first, second = (
            np.array([encode_label(self._votes_by_row[row][name]) for row in rows]) for name in pair
        )
        subset = replace(self._evaluation_set.take(np.array(rows, dtype=np.intp)), gold=first)
        return subset.sample_agreement(Predictions.from_codes(second))

    def sample_leave_one_out(self) -> Statistics:
        """Return draws of each rater's agreement with the other raters, averaged."""
        statistics = [fold.evaluation_set.sample_agreement(fold.votes) for fold in self._folds]
        return average_statistics(statistics, weight_by_rows=True)

    def sample_judge_differences(self, predictions: Predictions, mask: Array) -> Statistics:
        """Return draws of the agreement of `predictions` minus a held-out rater's, on `mask`."""
        statistics = []
        for evaluation_set, votes, rows in self._folds:
            fold_mask = mask[rows]
            statistics.append(
                evaluation_set.take(fold_mask).sample_differences(
                    predictions.take(rows[fold_mask]), votes.take(fold_mask)
                )
            )
        return average_statistics(statistics, weight_by_rows=True)

    def sample_alpha(self) -> BootstrapStatistic:
        """Return draws of Krippendorff's alpha over all raters, allowing missing votes."""
        rows, _, codes, row_vote_counts = self._votes
        bootstrap = self._evaluation_set.bootstrap.take(rows)
        vote_counts = bootstrap.sample_sums(np.ones(len(rows)))
        if self._evaluation_set.is_score:
            sums, square_sums = (np.bincount(rows, codes**power)[rows] for power in (1, 2))
            distances = square_sums - 2 * codes * sums + row_vote_counts * codes**2
            alpha = compute_interval_alpha(
                bootstrap.sample_mean(distances / (row_vote_counts - 1)),
                vote_counts,
                bootstrap.sample_mean(codes),
                bootstrap.sample_mean(codes**2),
            )
        else:
            classes = codes.astype(np.intp)
            distances = row_vote_counts - self._count_votes()[rows, classes]
            alpha = compute_nominal_alpha(
                bootstrap.sample_mean(distances / (row_vote_counts - 1)),
                bootstrap.sample_counts(classes, len(self._evaluation_set.labels)),
            )
        # One pseudo-row of random votes keeps unanimous agreement uncertain.
        pseudo_votes = sample_pseudocounts(1, 1)[:, 0] * row_vote_counts.mean()
        shrinkage = safe_divide(vote_counts, vote_counts + pseudo_votes)
        return BootstrapStatistic(alpha * shrinkage, bootstrap)

    @cached_property
    def _folds(self) -> list[RaterFold]:
        rows, raters, codes, _ = self._votes
        consensus = self._compute_leave_one_out_consensus()
        fold_indices = np.zeros(len(rows), np.intp)
        if self._evaluation_set.is_score:
            # Pooling raters with different offsets would lower their correlation but not the
            # judge's, so each frequent rater gets a separate fold.
            frequent_raters = [
                rater
                for rater, vote_count in Counter(raters.tolist()).most_common(MAX_RATER_FOLDS)
                if vote_count >= MIN_FOLD_VOTES
                and np.ptp(codes[raters == rater])
                and np.ptp(consensus[raters == rater])
            ]
            for index, rater in enumerate(reversed(frequent_raters)):
                fold_indices[raters == rater] = index
        return [
            RaterFold(
                replace(self._evaluation_set.take(rows[mask]), gold=consensus[mask]),
                Predictions.from_codes(codes[mask]),
                rows[mask],
            )
            for mask in (fold_indices == index for index in np.unique(fold_indices))
        ]

    def _compute_leave_one_out_consensus(self) -> Array:
        rows, _, codes, row_vote_counts = self._votes
        if self._evaluation_set.is_score:
            # Rounding keeps equal means tied in rank.
            return ((np.bincount(rows, codes)[rows] - codes) / (row_vote_counts - 1)).round(9)
        # The next rater breaks a tie. Dropping tied rows would exclude the hardest ones.
        starts = np.searchsorted(rows, rows)
        next_votes = starts + (np.arange(len(rows)) - starts + 1) % row_vote_counts.astype(np.intp)
        one_hot = np.eye(len(self._evaluation_set.labels), dtype=np.float32)[codes.astype(np.intp)]
        other_votes = self._count_votes()[rows] - one_hot
        return (other_votes + one_hot[next_votes] / 2).argmax(1).astype(float)

    def _count_votes(self) -> Array:
        shape = len(self._evaluation_set.gold), len(self._evaluation_set.labels)
        counts = np.zeros(shape, np.float32)
        np.add.at(counts, (self._votes.rows, self._votes.codes.astype(np.intp)), 1)
        return counts
