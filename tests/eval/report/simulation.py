"""Simulated golden sets with two judges of known agreement, for the recommendation rule."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri
from scipy.stats import spearmanr

from judge_core.schema.verdict import Verdict
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.partitions import PartitionSet
from tests.fakes import make_example

POPULATION_SIZE = 200_000


@dataclass(frozen=True)
class Scenario:
    """Each judge observes a row's latent quality with Gaussian noise."""

    agreement: float
    """The population kappa or Spearman of the frontier judge."""
    failure_rate: float | None = None
    """None simulates scores from 1 to 5."""
    noise_correlation: float = 0.0
    """The correlation between the judges' noise. 0 makes paired intervals widest."""

    def discretize_latent(self, latent):
        if self.failure_rate is None:
            return np.clip(np.round(3 + 1.1 * latent), 1, 5).astype(int)
        return (latent < ndtri(self.failure_rate)).astype(int)

    def sample_partition(self, rng, row_count, deficit):
        """Sample rows on which `tuned` is `deficit` below `frontier`. None makes it constant."""
        quality, first_noise, other_noise = rng.normal(size=(3, row_count))
        weight = self.noise_correlation
        second_noise = weight * first_noise + np.sqrt(1 - weight**2) * other_noise
        rubric = "quality" if self.failure_rate is None else "correct"

        def decode_labels(latent):
            codes = self.discretize_latent(latent).tolist()
            return codes if rubric == "quality" else [("pass", "fail")[code] for code in codes]

        examples = [
            make_example(label, rubric, row, response="x" * length)
            for row, (label, length) in enumerate(
                zip(decode_labels(quality), rng.integers(1, 50, row_count), strict=True)
            )
        ]
        latents = {
            "tuned": np.ones(row_count)
            if deficit is None
            else mix_signal_and_noise(
                quality, first_noise, solve_signal(self, self.agreement - deficit)
            ),
            "frontier": mix_signal_and_noise(
                quality, second_noise, solve_signal(self, self.agreement)
            ),
        }
        results = {
            name: JudgeResults(
                [
                    Verdict(id=str(row), rubric=rubric, label=label)
                    for row, label in enumerate(decode_labels(latent))
                ],
                {},
            )
            for name, latent in latents.items()
        }
        return PartitionSet(examples, results).by_key[rubric]


def mix_signal_and_noise(quality, noise, signal):
    return signal * quality + np.sqrt(1 - signal**2) * noise


@cache
def solve_signal(scenario, agreement):
    """Return the latent correlation at which a judge has population `agreement`."""
    quality, noise = np.random.default_rng(0).normal(size=(2, POPULATION_SIZE))
    gold = scenario.discretize_latent(quality)

    def compute_agreement(signal):
        predicted = scenario.discretize_latent(mix_signal_and_noise(quality, noise, signal))
        if scenario.failure_rate is None:
            return spearmanr(gold, predicted).statistic
        chance = gold.mean() * predicted.mean() + (1 - gold.mean()) * (1 - predicted.mean())
        return ((gold == predicted).mean() - chance) / (1 - chance)

    return brentq(lambda signal: compute_agreement(signal) - agreement, 0, 1, xtol=1e-4)
