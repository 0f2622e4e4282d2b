"""Print the speed table. Each row is timed with its baseline, on the same model and precision.

    python -m scripts.benchmarks.speed [PART...] [--data DIR] [--base MODEL] [--scale N]

--data contains pandalm, open-qa and summeval, as `judge data pull` writes them. The optional
parts need `pip install --no-deps pairjudge prometheus-eval`.
"""

import argparse
import tempfile
from pathlib import Path

from judge_core.modeling.hardware import limit_openmp_spinning
from judge_core.modeling.weights import Weights
from scripts.benchmarks.speed import fitting, judging, pairs, serving, startup, training
from scripts.benchmarks.speed.measurement import TABLE_HEADER, run_in_subprocess
from scripts.benchmarks.speed.workloads import build_synthetic_workload, sample_workloads

JUDGING_BASE = "HuggingFaceTB/SmolLM3-3B"
TRAINING_BASE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_PARTS = ("verdicts", "unshared", "long", "fit", "refit", "startup")
OPTIONAL_PARTS = ("epoch", "feedback", "pairs", "prometheus")
# The rows that each set's judge is fitted on, and the other rows that are timed.
VERDICT_ROW_COUNTS = {"pandalm": (600, 30), "open-qa": (300, 40), "summeval": (576, 48)}


def main(arguments):
    limit_openmp_spinning()  # For our side's subprocesses, as the command does.
    parts, scale = arguments.parts or DEFAULT_PARTS, arguments.scale
    judging_weights = Weights.resolve(arguments.base or JUDGING_BASE)
    training_weights = Weights.resolve(arguments.base or TRAINING_BASE)

    def sample_dataset(name, *row_counts, **limits):
        scaled_counts = (count * scale for count in row_counts)
        return sample_workloads(arguments.data / name, *scaled_counts, **limits)

    splits = {name: sample_dataset(name, *counts) for name, counts in VERDICT_ROW_COUNTS.items()}
    public_workloads = [timed for _, timed in splits.values()]
    synthetic_workloads = {
        "unshared": build_synthetic_workload(
            "with no shared input", max(1, round(5 * scale)), 100, 1, 150
        ),
        "long": build_synthetic_workload(
            "of about 4,000 tokens", max(1, round(scale)), 1800, 1, 1800
        ),
    }
    print(TABLE_HEADER, flush=True)
    if "verdicts" in parts:
        with tempfile.TemporaryDirectory() as directory:
            cases = []
            for name, (train, timed) in splits.items():
                out = Path(directory) / name
                run_in_subprocess(fitting.time_fit, judging_weights, train, out)
                cases.append((out, timed))
            serving.compare_with_whole_model(judging_weights, cases)
    if cases := [
        (None, workload) for part, workload in synthetic_workloads.items() if part in parts
    ]:
        serving.compare_with_whole_model(judging_weights, cases)
    # Short responses give TRL enough steps to learn within minutes.
    if "fit" in parts:
        train, validation = sample_dataset("open-qa", 64, 100, max_characters=100)
        fitting.compare_whole_fits(training_weights, train, validation)
    if "refit" in parts:
        fitting.compare_refit(training_weights, *sample_dataset("open-qa", 300, max_characters=100))
    if "startup" in parts:
        startup.compare_first_verdict()
    if "epoch" in parts:
        for workload in (*public_workloads, synthetic_workloads["unshared"]):
            training.compare_epoch(training_weights, workload)
    if "feedback" in parts:
        run_in_subprocess(judging.compare_feedback, training_weights, splits["open-qa"][1])
    if "pairs" in parts:
        pairs.compare_pair_fits(training_weights, *sample_dataset("pandalm", 48, 20))
    if "prometheus" in parts:
        serving.compare_prometheus(judging_weights, public_workloads)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=DEFAULT_PARTS + OPTIONAL_PARTS)
    parser.add_argument("--data", type=Path, default=Path("runs/data"))
    parser.add_argument("--base")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the row counts")
    main(parser.parse_args())
