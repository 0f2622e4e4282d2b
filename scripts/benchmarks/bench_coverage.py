"""Measure the empirical coverage of the 95% intervals of `judge bench`.

python -m scripts.benchmarks.bench_coverage [RUN_COUNT]
"""

import sys

from tests.eval.metrics.simulation import ClusteredPopulation

POPULATIONS = {
    "5% fail, 100 groups of 3": ClusteredPopulation(100, 3, failure_rate=0.05),
    "10% fail, 50 groups of 6": ClusteredPopulation(50, 6, failure_rate=0.1),
    "5% fail, 300 single rows": ClusteredPopulation(300, 1, failure_rate=0.05),
    "30% fail, 30 groups of 10": ClusteredPopulation(30, 10, failure_rate=0.3),
    "scores, 50 groups of 6": ClusteredPopulation(50, 6),
}

if __name__ == "__main__":
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    for name, population in POPULATIONS.items():
        coverage = population.measure_coverage(run_count)
        summary = ", ".join(f"{metric} {rate:.1%}" for metric, rate in coverage.items())
        print(f"{name}: {summary}", flush=True)
