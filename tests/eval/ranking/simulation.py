"""Seeded simulations of `rank`, shared by the tests and scripts/benchmarks."""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import numpy as np
from scipy.special import expit

from judge_eval.ranking.bradley_terry import Comparisons
from judge_eval.ranking.leaderboard import ELO_MEAN, ELO_PER_LOG_ODDS, build_leaderboard


def sample_comparisons(rng, strengths, input_count, length_slope=0, verbosity=0, star=False):
    """Return a random chain of pairs per input or, if `star`, each system against system 0.

    A response's log length has a term for its system (`verbosity`), one for its input, and noise.
    Its quality, shared by all of its pairs, rises by `length_slope` per unit of log length.
    """
    shape = input_count, len(strengths)
    log_lengths = verbosity + rng.normal(6.5, 0.6, (input_count, 1)) + rng.normal(0, 0.3, shape)
    # The difference of two Gumbel variables is logistic, which makes Bradley-Terry exact.
    quality = strengths + length_slope * log_lengths + rng.gumbel(size=shape)
    systems = np.tile(np.arange(len(strengths)), (input_count, 1))
    chains = rng.permuted(systems, axis=1)
    a, b = (systems[:, 1:], 0 * systems[:, 1:]) if star else (chains[:, :-1], chains[:, 1:])
    a, b, groups = a.ravel(), b.ravel(), np.repeat(np.arange(input_count), len(strengths) - 1)
    outcome, lengths = 1.0 * (quality[groups, a] > quality[groups, b]), np.exp(log_lengths)
    return Comparisons(a, b, outcome, lengths[groups, a], lengths[groups, b], groups)


def truncate_losses(comparisons, system, fraction):
    """Truncate each losing response of `system` to `fraction` of its length."""
    lost_as_a = (comparisons.system_a == system) & (comparisons.outcome == 0)
    lost_as_b = (comparisons.system_b == system) & (comparisons.outcome == 1)
    return replace(
        comparisons,
        length_a=comparisons.length_a * np.where(lost_as_a, fraction, 1),
        length_b=comparisons.length_b * np.where(lost_as_b, fraction, 1),
    )


def rank_systems(comparisons, system_count):
    """Return the leaderboard entries, ordered by system index."""
    leaderboard = build_leaderboard(comparisons, [str(index) for index in range(system_count)])
    return sorted(leaderboard.standings, key=lambda entry: int(entry.system))


def compute_true_win_rates(strengths):
    return (expit(strengths[:, None] - strengths).sum(1) - 0.5) / (len(strengths) - 1)


def simulate_rank_coverage(trial_count, system_count=5, input_count=100, min_strength=-0.8):
    """Return the coverage of each interval over all systems, when length has no effect."""
    rng = np.random.default_rng(0)
    strengths = np.r_[min_strength, np.linspace(-0.4, 0.8, system_count - 1)]
    truths = dict.fromkeys(
        ["win_rate", "length_controlled_win_rate"], compute_true_win_rates(strengths)
    )
    truths["rating"] = ELO_MEAN + ELO_PER_LOG_ODDS * (strengths - strengths.mean())
    is_covered = defaultdict(list)
    for _ in range(trial_count):
        entries = rank_systems(sample_comparisons(rng, strengths, input_count), system_count)
        for name, truth in truths.items():
            for entry, value in zip(entries, truth, strict=True):
                if (interval := getattr(entry, name)).value is not None:
                    low, high = interval.low or -np.inf, interval.high or np.inf
                    is_covered[f"{name} coverage"].append(low <= value <= high)
    return {name: fmean(values) for name, values in is_covered.items()}


def simulate_truncation_gains(trial_count, seed=0):
    """Return the gain in length-controlled win rate from truncation, in random set-ups.

    A gain is None if the rate is withheld before or after the truncation.
    """
    rng, gains = np.random.default_rng(seed), []
    for _ in range(trial_count):
        system_count = rng.choice([2, 3, 4, 8])
        comparisons = sample_comparisons(
            rng,
            strengths=rng.normal(0, 0.6, system_count),
            input_count=rng.choice([100, 200, 800]),
            length_slope=rng.choice([-1, 0, 1, 2]),
            verbosity=rng.normal(0, 0.4, system_count),
            star=rng.random() < 0.5,
        )
        system, fraction = rng.integers(system_count), rng.choice([0.001, 0.1, 0.3, 0.5, 0.7, 0.9])
        before, after = (
            rank_systems(variant, system_count)[system].length_controlled_win_rate.value
            for variant in (comparisons, truncate_losses(comparisons, system, fraction))
        )
        gains.append(None if None in (before, after) else after - before)
    return gains
