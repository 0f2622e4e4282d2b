"""Measure the coverage of the 95% intervals of `judge estimate` and `judge rank`.

    python -m scripts.benchmarks.interval_coverage estimate|run-size|rank|truncation [TRIALS]

`truncation` measures what a system gains in length-controlled win rate by truncating its losses.
"""

import sys

from tests.eval.estimates.simulation import simulate_estimates
from tests.eval.ranking.simulation import simulate_rank_coverage, simulate_truncation_gains

ESTIMATE_CASES = {
    "5% fail, 100 groups of 3": {},
    "5% fail, 60 groups of 5": {"group_size": 5},
    "5% fail, 300 single rows": {"group_size": 1},
    "3% fail, TPR 0.9, TNR 0.98": {"failure_rate": 0.03, "tpr": 0.9, "tnr": 0.98},
    "5% fail, separate sample with half failures": {"sample_failure_rate": 0.5},
    "mean score, 50 groups of 3": {"labelled_rows": 150, "rubric": "quality"},
}
RUN_SIZE_CASES = {
    f"10% fail, run of {rows:,} rows": {
        "run_rows": rows,
        "group_size": 1,
        "failure_rate": 0.1,
        "sample_failure_rate": 0.5,
    }
    for rows in (1, 3, 10, 30, 100, 1000, 10_000)
}
RANK_CASES = {
    "5 systems, 100 inputs": {},
    "5 systems, 30 inputs": {"input_count": 30},
    "5 systems, 100 inputs, one rarely wins": {"min_strength": -3.0},
    "10 systems, 100 inputs": {"system_count": 10},
}


def summarize_truncation_gains(trial_count: int) -> dict[str, float]:
    """Return the largest gain, and the fraction of set-ups in which the rate is withheld."""
    gains = [gain for gain in simulate_truncation_gains(trial_count) if gain is not None]
    return {"max gain": max(gains), "withheld": 1 - len(gains) / trial_count}


cases, simulate = {
    "estimate": (ESTIMATE_CASES, simulate_estimates),
    "run-size": (RUN_SIZE_CASES, simulate_estimates),
    "rank": (RANK_CASES, simulate_rank_coverage),
    "truncation": ({"random set-ups": {}}, summarize_truncation_gains),
}[sys.argv[1]]
trial_count = int(sys.argv[2]) if len(sys.argv) > 2 else 400
for name, parameters in cases.items():
    statistics = simulate(trial_count, **parameters)
    print(f"{name}: {', '.join(f'{key} {statistics[key]:.3f}' for key in statistics)}", flush=True)
