"""Simulated clustered rows with known population metrics, for interval coverage checks."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from judge_eval.metrics.bootstrap import ClusterBootstrap
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.registry import compute_intervals


@dataclass(frozen=True)
class ClusteredPopulation:
    """Groups that differ in label distribution and difficulty, scored by two judges."""

    group_count: int
    mean_group_size: int
    failure_rate: float | None = None
    """None simulates scores instead of pass/fail labels."""
    intraclass_correlation: float = 0.3

    def sample_rows(self, rng, group_count):
        sizes = rng.integers(1, 2 * self.mean_group_size, group_count)
        groups = np.repeat(np.arange(group_count), sizes)

        def sample_noise():
            by_group, by_row = rng.normal(size=group_count)[groups], rng.normal(size=len(groups))
            weight = self.intraclass_correlation
            return np.sqrt(weight) * by_group + np.sqrt(1 - weight) * by_row

        quality, difficulty = sample_noise(), sample_noise()
        first_noise, second_noise = (
            0.7 * difficulty + np.sqrt(0.51) * sample_noise() for _ in range(2)
        )
        if self.failure_rate is None:
            gold = np.clip(np.round(3 * (3.5 + quality)) / 3, 1, 5)
            first = 1 + 4 * ndtr((quality + 0.8 * first_noise) / 2)
            second = np.clip(np.round(3.5 + quality + second_noise), 1, 5)
            return groups, gold, Predictions.from_codes(first), Predictions.from_codes(second)
        gold = quality < ndtri(self.failure_rate)
        first_errors = first_noise < ndtri(np.where(gold, 0.2, 0.05))
        second_errors = second_noise < ndtri(np.where(gold, 0.3, 0.08))
        confidence = 0.5 + ndtr(1 + 0.5 * first_noise + sample_noise()) / 2
        first = replace(
            Predictions.from_codes(1.0 * (gold ^ first_errors)),
            confidence=confidence,
            squared_error=(confidence - ~first_errors) ** 2,
        )
        return groups, 1.0 * gold, first, Predictions.from_codes(1.0 * (gold ^ second_errors))

    def sample_intervals(self, rng, group_count):
        groups, gold, first, second = self.sample_rows(rng, group_count)
        kind = ("pass_fail", ("pass", "fail")) if self.failure_rate else ("score", (1, 2, 3, 4, 5))
        evaluation_set = EvaluationSet(*kind, gold, ClusterBootstrap(groups))
        differences = compute_intervals(evaluation_set.sample_differences(first, second))
        intervals = compute_intervals(evaluation_set.sample_metrics(first))
        del intervals["coverage"]
        return intervals | {
            f"difference in {name}": differences[name]
            for name in (("kappa", "accuracy") if self.failure_rate else ("spearman", "mae"))
        }

    def measure_coverage(self, run_count, seed=0, population_size=1_000_000):
        """Return, by metric, the fraction of intervals that contain the population value."""
        rng = np.random.default_rng(seed)
        expected = self.sample_intervals(rng, population_size // self.mean_group_size)
        covered, defined = Counter(), Counter()
        for _ in range(run_count):
            for name, interval in self.sample_intervals(rng, self.group_count).items():
                if interval.low is not None:
                    defined[name] += 1
                    covered[name] += interval.low <= expected[name].value <= interval.high
        return {name: covered[name] / count for name, count in defined.items()}
