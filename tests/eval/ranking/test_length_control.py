import math
import random

import numpy as np
import pytest

from judge_eval import rank
from tests.eval.ranking.simulation import (
    compute_true_win_rates,
    rank_systems,
    sample_comparisons,
    simulate_truncation_gains,
)
from tests.fakes import RUBRICS, make_example


def make_stub_examples():
    """`cut` has the verdicts of `plain`, but truncates its losing responses to 5 characters."""
    rng, examples = random.Random(0), []
    for index in range(200):
        length = rng.randint(500, 1500)
        length_effect = 4 * (length - 1000) / (length + 1000)
        plain_wins = rng.random() < 1 / (1 + math.exp(1.2 - length_effect))
        better_wins = rng.random() < 1 / (1 + math.exp(0.2 - length_effect))
        for system, wins in (("plain", plain_wins), ("cut", plain_wins), ("better", better_wins)):
            fields = {"input": f"Question {index}", "system_a": "baseline", "system_b": system}
            fields["response_a"] = "b" * 1000
            fields["response_b"] = system[0] * (5 if system == "cut" and not wins else length)
            examples.append(make_example("B" if wins else "A", "better", len(examples), **fields))
    return examples


def test_stub_responses_do_not_raise_the_win_rate(capsys):
    result = rank(labels=make_stub_examples(), rubrics=RUBRICS)
    entries = result.rubrics["better"].labels.standings
    assert [round(entry.rating.value) for entry in entries] == [1098, 1027, 938, 938]
    rates = {entry.system: entry.length_controlled_win_rate.value for entry in entries}
    assert rates["baseline"] > rates["better"] > rates["cut"]
    assert rates["cut"] == pytest.approx(rates["plain"], abs=0.05)
    result.show()
    assert "cut: the length-controlled win rate is unreliable" in capsys.readouterr().out


def test_truncating_losses_gains_at_most_10_points():
    gains = [gain for gain in simulate_truncation_gains(40, seed=1) if gain is not None]
    assert len(gains) >= 30 and max(gains) <= 0.1


@pytest.mark.parametrize("star", [False, True])
@pytest.mark.parametrize("length_slope", [-1, 1.5])
def test_length_effect_is_removed_for_concise_and_verbose_systems(star, length_slope):
    strengths, verbosity = np.array([0, 0.5, 0, 0, -0.5]), np.array([0, 0, -0.6, 0.6, 0.2])
    rng = np.random.default_rng(0)
    entries = rank_systems(
        sample_comparisons(rng, strengths, 2000, length_slope, verbosity, star), 5
    )
    assert abs(entries[3].win_rate.value - entries[2].win_rate.value) > 0.25
    rates = [entry.length_controlled_win_rate.value for entry in entries]
    assert rates == pytest.approx(compute_true_win_rates(strengths), abs=0.05)


def test_unconfirmed_gain_is_withheld_between_two_systems():
    rng = np.random.default_rng(0)
    comparisons = sample_comparisons(rng, np.zeros(2), 800, 2, np.array([0, 0.6]))
    concise, verbose = (entry.length_controlled_win_rate for entry in rank_systems(comparisons, 2))
    assert concise.value is None and "withheld" in concise.reason
    assert verbose.low < 0.5 < verbose.high
