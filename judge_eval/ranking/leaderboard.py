"""Build a leaderboard from pairwise comparisons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from judge_eval.metrics.bootstrap import Array, ClusterBootstrap, Interval
from judge_eval.ranking.bradley_terry import BradleyTerryModel, Comparisons
from judge_eval.ranking.length_control import guard_length_control

ELO_MEAN = 1000
ELO_PER_LOG_ODDS = 400 / math.log(10)
TIE_TOLERANCE = 1e-6


@dataclass(kw_only=True)
class LeaderboardEntry:
    """One system's rank, rating and record."""

    system: str
    league: int
    """The connected component of the comparison graph. Ratings compare only within one."""
    rank: int
    rank_range: tuple[int, int]
    """The 95% interval of `rank`."""
    rating: Interval
    """On the Elo scale. An end is None if the system never lost, or never won."""
    win_rate: Interval
    """The fitted probability of beating a random other system of the component."""
    length_controlled_win_rate: Interval
    """`win_rate` at equal response lengths. `reason` is set if it is unreliable or withheld."""
    wins: int
    ties: int
    losses: int


@dataclass(kw_only=True)
class Leaderboard:
    """The ranking of systems under one rubric."""

    standings: list[LeaderboardEntry]
    """The entries, by component and then by rank."""
    comparisons: int
    """The number of comparisons, of which `decided` have an outcome."""
    decided: int
    groups: int
    unranked: list[str]
    """The systems with no decided comparison."""


def build_leaderboard(comparisons: Comparisons, names: Sequence[str]) -> Leaderboard:
    """Rank the systems `names`. Failed `comparisons` are counted, but not as ties or losses."""
    decided = comparisons.take(np.isfinite(comparisons.outcome))
    _, components = connected_components(decided.build_win_graph(len(names)), connection="weak")
    sizes = np.bincount(components)
    entries: list[LeaderboardEntry] = []
    for number, component in enumerate(np.argsort(-sizes, kind="stable")[: (sizes > 1).sum()], 1):
        members = np.flatnonzero(components == component)
        subset = decided.take(components[decided.system_a] == component)
        subset.system_a = members.searchsorted(subset.system_a)
        subset.system_b = members.searchsorted(subset.system_b)
        entries += _rank_component(subset, [names[member] for member in members.tolist()], number)
    return Leaderboard(
        standings=entries,
        comparisons=len(comparisons.outcome),
        decided=len(decided.outcome),
        groups=len(set(decided.groups)),
        unranked=[name for name, size in zip(names, sizes[components], strict=True) if size == 1],
    )


def _rank_component(
    comparisons: Comparisons, names: list[str], component_number: int
) -> list[LeaderboardEntry]:
    size = len(names)
    model = BradleyTerryModel(comparisons, size)
    bootstrap, strengths = model.bootstrap, model.sample_strengths()
    win_rates = _compute_win_rates(bootstrap, strengths)
    regression_rates = _compute_win_rates(bootstrap, model.sample_strengths(control_length=True))
    controlled_rates = guard_length_control(comparisons, strengths[0], regression_rates)
    systems = np.r_[comparisons.system_a, comparisons.system_b]
    # 0 is a win, 1 a tie and 2 a loss.
    results = 1 + np.sign(np.r_[0.5 - comparisons.outcome, comparisons.outcome - 0.5]).astype(int)
    records = np.bincount(3 * systems + results, minlength=3 * size).reshape(size, 3)
    entries = []
    for index, name in enumerate(names):
        ranks = 1 + (strengths - strengths[:, [index]] > TIE_TOLERANCE).sum(1)
        rank_interval = bootstrap.compute_interval(ranks, (1, size))
        rating = bootstrap.compute_interval(ELO_MEAN + ELO_PER_LOG_ODDS * strengths[:, index])
        if not model.is_bounded_above[index]:
            rating = replace(rating, high=None, reason="no upper limit: it never lost to the rest")
        if not model.is_bounded_below[index]:
            rating = replace(rating, low=None, reason="no lower limit: it never beat the rest")
        wins, ties, losses = records[index].tolist()
        entries.append(
            LeaderboardEntry(
                system=name,
                league=component_number,
                rank=int(ranks[0]),
                rank_range=(round(rank_interval.low or 1), round(rank_interval.high or size)),
                rating=rating,
                win_rate=win_rates[index],
                length_controlled_win_rate=controlled_rates[index],
                wins=wins,
                ties=ties,
                losses=losses,
            )
        )
    return sorted(entries, key=lambda entry: (entry.rank, entry.system))


def _compute_win_rates(bootstrap: ClusterBootstrap, strengths: Array) -> list[Interval]:
    size = strengths.shape[1]
    # Each sum includes 0.5 for the system against itself.
    totals = (expit(strengths[:, [index]] - strengths).sum(1) for index in range(size))
    return [bootstrap.compute_interval((total - 0.5) / (size - 1), (0, 1)) for total in totals]
