"""Print how often a cross-fitted report's 95% interval covers the final judge's true agreement.

python -m scripts.benchmarks.cross_fit_coverage [--trials N]
"""

import argparse
from statistics import fmean

from tests.train.simulated_features import METRICS, measure_coverage

# Each scenario is a row count and the strength of the label's signal in the features.
SCENARIOS = [(100, 0.4), (100, 1.0), (300, 0.4), (300, 1.0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trial_count, coverages = parser.parse_args().trials, []
    print("| Metric | Rows | Signal | Coverage | Bias |\n|---|---|---|---|---|")
    for rubric_name, metric in METRICS.items():
        for row_count, signal in SCENARIOS:
            seed = len(coverages) + 1
            coverage, bias = measure_coverage(rubric_name, row_count, trial_count, signal, seed)
            coverages.append(coverage)
            print(
                f"| {metric} | {row_count} | {signal} | {coverage:.1%} | {bias:+.3f} |", flush=True
            )
    print(f"Mean coverage: {fmean(coverages):.1%}")


if __name__ == "__main__":
    main()
