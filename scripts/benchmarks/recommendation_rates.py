"""Measure how often the report recommends an equal, a worse and a constant judge.

python -m scripts.benchmarks.recommendation_rates [RUN_COUNT]
"""

import sys
from collections.abc import Sequence

import numpy as np

from judge_eval.display import format_markdown_table
from judge_eval.report.decision import decide_rubric
from judge_eval.report.options import DEFAULT_MARGIN
from tests.eval.report.simulation import Scenario

MARGINS = (0.15, 0.2)
SCENARIOS = {
    "50% fail, kappa 0.7": Scenario(0.7, 0.5),
    "30% fail, kappa 0.6": Scenario(0.6, 0.3),
    "10% fail, kappa 0.7": Scenario(0.7, 0.1),
    "Scores, Spearman 0.5": Scenario(0.5),
}


def measure_rates(
    scenario: Scenario,
    run_count: int,
    row_count: int,
    deficit: float | None,
    margins: Sequence[float] = (DEFAULT_MARGIN,),
) -> list[str]:
    """Return, for each of `margins`, the percentage of runs that recommend the tuned judge."""
    rng, counts = np.random.default_rng(0), np.zeros(len(margins))
    for _ in range(run_count):
        partition = scenario.sample_partition(rng, row_count, deficit)
        counts += [decide_rubric(partition, "tuned", m).outcome == "use" for m in margins]
    return [f"{count / run_count:.1%}" for count in counts]


if __name__ == "__main__":
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    header = ["Scenario", *(f"Equal, margin {margin}" for margin in MARGINS)]
    header += ["Worse, 500 labels", "Worse, 50 labels", "Constant"]
    rows = [
        [
            name,
            *measure_rates(scenario, run_count, 500, 0, MARGINS),
            *measure_rates(scenario, run_count, 500, DEFAULT_MARGIN),
            *measure_rates(scenario, run_count, 50, DEFAULT_MARGIN),
            *measure_rates(scenario, run_count, 50, None),
        ]
        for name, scenario in SCENARIOS.items()
    ]
    print(format_markdown_table(header, rows))
