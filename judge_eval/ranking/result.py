"""The result of `rank` and its terminal output."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from judge_core.formatting import format_count
from judge_eval.analysis import AnalysisResult
from judge_eval.display import format_interval, print_table, print_text
from judge_eval.ranking.leaderboard import Leaderboard, LeaderboardEntry

MAX_PRINTED_REVERSALS = 10


@dataclass(kw_only=True)
class RankAgreement:
    """The agreement of two leaderboards, over the pairs of systems that both can order."""

    pairs: int
    same_order: int
    kendall: float | None
    """Kendall's tau-b."""
    reversed: list[tuple[str, str]]
    """The labels rank the first system above the second, and the judge ranks it below."""


@dataclass(kw_only=True)
class Ranking:
    """One rubric's leaderboards by the judge and by the labels, and their agreement."""

    judge: Leaderboard | None = None
    labels: Leaderboard | None = None
    agreement: RankAgreement | None = None


@dataclass(kw_only=True)
class Rankings(AnalysisResult):
    """The rankings by rubric name."""

    rubrics: dict[str, Ranking]

    def show(self) -> None:
        for name, ranking in self.rubrics.items():
            for source, leaderboard in (("judge", ranking.judge), ("labels", ranking.labels)):
                if leaderboard:
                    _print_leaderboard(f"{name}, by the {source}", leaderboard)
            if ranking.agreement:
                _print_agreement(ranking.agreement)
        super().show()


def compute_rank_agreement(by_labels: Leaderboard, by_judge: Leaderboard) -> RankAgreement:
    """Compare the order of systems in the leaderboards `by_labels` and `by_judge`."""
    judge_entries = {entry.system: entry for entry in by_judge.standings}
    entries = [entry for entry in by_labels.standings if entry.system in judge_entries]
    signs = {}
    for first, second in combinations(entries, 2):
        judge_first, judge_second = judge_entries[first.system], judge_entries[second.system]
        if first.league == second.league and judge_first.league == judge_second.league:
            signs[first.system, second.system] = np.sign(
                [second.rank - first.rank, judge_second.rank - judge_first.rank]
            )
    label_signs, judge_signs = np.array(list(signs.values())).reshape(-1, 2).T
    normalizer = math.sqrt(np.count_nonzero(label_signs) * np.count_nonzero(judge_signs))
    return RankAgreement(
        pairs=len(signs),
        same_order=int((label_signs == judge_signs).sum()),
        kendall=float(label_signs @ judge_signs / normalizer) if normalizer else None,
        reversed=[pair for pair, pair_signs in signs.items() if pair_signs.prod() < 0],
    )


def _print_leaderboard(title: str, leaderboard: Leaderboard) -> None:
    entries = leaderboard.standings
    components = sorted({entry.league for entry in entries})
    print_text(
        f"{title} ({leaderboard.decided:,} of {leaderboard.comparisons:,} comparisons decided, "
        f"{format_count(leaderboard.groups, 'group')})",
        "bold",
    )
    if len(components) > 1:
        print_text(
            f"No comparison links these {len(components)} connected components, so ratings "
            "compare only within one."
        )
    header = ("Rank", "System", "Rating [95%]", "Win rate", "At equal length", "Won-tied-lost")
    for component in components:
        rows = [_format_row(entry) for entry in entries if entry.league == component]
        print_table(header, rows, f"Component {component}" if len(components) > 1 else "")
    for entry in entries:
        reasons = entry.rating.reason, entry.length_controlled_win_rate.reason
        for reason in dict.fromkeys(filter(None, reasons)):
            print_text(f"{entry.system}: {reason}.")
    if leaderboard.unranked:
        print_text(f"Unranked, with no decided comparison: {', '.join(leaderboard.unranked)}.")


def _format_row(entry: LeaderboardEntry) -> tuple[str, ...]:
    (best, worst), rating = entry.rank_range, entry.rating
    low, high = ("open" if end is None else f"{end:.0f}" for end in (rating.low, rating.high))
    return (
        f"{entry.rank}" + (f" ({best}-{worst})" if best < worst else ""),
        entry.system,
        f"{rating.value:.0f} [{low}, {high}]",
        format_interval(entry.win_rate, ".1%"),
        format_interval(entry.length_controlled_win_rate, ".1%"),
        f"{entry.wins}-{entry.ties}-{entry.losses}",
    )


def _print_agreement(agreement: RankAgreement) -> None:
    tau = "" if agreement.kendall is None else f" (Kendall's tau {agreement.kendall:.2f})"
    print_text(
        f"The judge and the labels put {agreement.same_order:,} of "
        f"{format_count(agreement.pairs, 'pair')} of systems in the same order{tau}."
    )
    for higher, lower in agreement.reversed[:MAX_PRINTED_REVERSALS]:
        print_text(f"The labels put {higher} above {lower}; the judge does the reverse.")
    print_text()
