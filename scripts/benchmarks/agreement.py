"""Fit a judge on each public set, and print its agreement with the human test labels.

    python scripts/benchmarks/agreement.py [SET... [--config PRESET] [--time-budget 2h]
        [--labels N]] [--audit N] [--vllm N]

Without a SET, this runs TABLE_RUNS, for docs/benchmarks.md. A set that is missing from
--data is downloaded. A finished fit in --out is reported again, and an unfinished one is resumed.
--labels fits on that many random training rows. --audit also tests each judge for biases, and
--vllm compares its labels on vLLM with those of Transformers, each on that many test rows.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from judge_cli.console import log_to_stderr
from judge_eval import audit
from judge_eval.audits.auditor import CONTRASTS
from judge_serve import Judge, load_rubrics, read_examples
from judge_train import fit
from judge_train.config import DEFAULT_TIME_BUDGET

METRICS = {"xstest": "kappa", "open-qa": "accuracy", "pandalm": "accuracy", "summeval": "spearman"}
OUTCOMES = {1: "beats", 0: "not distinguishable", -1: "**loses**"}


class Run(NamedTuple):
    """A fit of the set `name` on `label_count` training rows, or on all of them."""

    name: str
    label_count: int | None = None
    base: str | None = None
    config: str | None = "cpu-best"
    time_budget: str = "1m"  # With a named base, this only omits the test of the untuned base.

    def format_title(self):
        return f"{self.name}, {self.label_count or 'all'} labels"

    def get_output_directory(self, root):
        models = [Path(self.config or "default").stem, self.base and Path(self.base).name]
        settings = filter(None, [*models, self.time_budget, self.label_count])
        return root / "-".join(map(str, settings)) / self.name


# On two cores, all labels of open-qa or xstest would take several hours at these sizes.
TABLE_RUNS = [
    Run("pandalm"),
    Run("pandalm", 300),
    Run("summeval"),
    Run("open-qa", 300),
    Run("xstest", 300, "HuggingFaceTB/SmolLM2-1.7B-Instruct"),
]


def sample_training_rows(data_directory, label_count):
    """Return the training file, or `label_count` of its rows. Samples are nested."""
    path = data_directory / "train.jsonl"
    if not label_count:
        return path
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    random.Random(0).shuffle(rows)
    return rows[:label_count]


def fit_dataset(run, data_directory, out):
    """Fit a judge into `out`, and append the elapsed minutes to a file beside it."""
    if not data_directory.exists():
        command = ["judge_cli", "data", "pull", data_directory.name, "--out", data_directory]
        subprocess.run([sys.executable, "-m", *command], check=True)
    start_time = time.monotonic()
    out.parent.mkdir(parents=True, exist_ok=True)
    try:
        fit(
            sample_training_rows(data_directory, run.label_count),
            data_directory / "rubrics.yaml",
            out,
            test=data_directory / "test.jsonl",
            against={path.stem: path for path in sorted(data_directory.glob("recorded/*.jsonl"))},
            base=run.base,
            config=run.config,
            time_budget=run.time_budget,
        )
    finally:
        with out.with_suffix(".minutes").open("a") as file:
            print((time.monotonic() - start_time) / 60, file=file)


def format_interval(estimate, sign=""):
    value, low, high = (f"{estimate[key]:{sign}.3f}" for key in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def print_comparison(name, estimate, difference):
    """Print a judge's metric, and the tuned judge's `difference` with its paired interval."""
    outcome = OUTCOMES[(difference["low"] > 0) - (difference["high"] < 0)]
    print(
        f"| | {name} | {estimate['value']:.3f} | {format_interval(difference, '+')} | {outcome} |"
    )


def print_agreement(run, out):
    report, metric = json.loads((out / "report.json").read_bytes()), METRICS[run.name]
    manifest = json.loads((out / "judge.json").read_bytes())
    partition = next(key for key, rubric in report["rubrics"].items() if rubric["leads"])
    minutes = sum(map(float, out.with_suffix(".minutes").read_text().split()))
    judge = f"**{Path(manifest['base']).name}, {manifest['training']['kept']}**"
    interval = format_interval(report["judges"]["tuned"][partition][metric])
    print(f"| {run.format_title()}, {metric}, {minutes:.0f} min | {judge} | **{interval}** | | |")

    baselines = {
        baseline: metrics[partition][metric]["value"] or 0
        for baseline, metrics in report["baselines"].items()
        if metrics.get(partition, {}).get(metric)
    }
    sections = [(judge_name, "judges", "comparisons") for judge_name in report["comparisons"]]
    sections.append((max(baselines, key=baselines.get), "baselines", "baseline_comparisons"))
    for judge_name, metrics_key, comparisons_key in sections:
        difference = report[comparisons_key][judge_name][partition]["differences"][metric]
        print_comparison(judge_name, report[metrics_key][judge_name][partition][metric], difference)
    raters = report["raters"][partition]
    difference = raters["judges"]["tuned"]["differences"][metric]
    print_comparison("a rater", raters["leave_one_out"][metric], difference)


def compute_calibration_error(confidences, is_correct):
    """Return the expected calibration error over ten bins of equal size."""
    bins = np.array_split(np.argsort(confidences, kind="stable"), 10)
    return sum(abs((confidences[rows] - is_correct[rows]).sum()) for rows in bins) / len(is_correct)


def read_test_verdicts(data_directory, out):
    """Return each test example with the verdict that the fit in `out` recorded for it."""
    rubrics = load_rubrics(data_directory / "rubrics.yaml")
    examples = {row.item.key: row for row in read_examples(data_directory / "test.jsonl", rubrics)}
    verdicts = map(json.loads, (out / "verdicts" / "tuned.jsonl").read_bytes().splitlines())
    return [(examples[verdict["id"], verdict["rubric"]], verdict) for verdict in verdicts]


def print_calibration(name, results):
    """Print the calibration error, and that of a calibrated judge with the same confidences."""
    confidences, vote_fractions = [], []
    for example, verdict in results:
        label_index = example.item.rubric.labels.index(verdict["label"])
        confidences.append(verdict["probs"][str(verdict["label"])])
        vote_fractions.append(example.target_probs[label_index])
    confidences, rng = np.array(confidences), np.random.default_rng(0)
    # Each draw samples one vote per row, so both values have the same sampling noise.
    error, floor = (
        np.mean([compute_calibration_error(confidences, row) for row in draws])
        for draws in (rng.random((500, len(p))) < p for p in (vote_fractions, confidences))
    )
    print(f"{name}: calibration error {error:.3f}; if perfectly calibrated {floor:.3f}")


def print_vllm_agreement(name, out, results):
    """Judge the rows of `results` on vLLM, and compare with their verdicts from Transformers."""
    with Judge.load(out, engine="vllm") as judge:
        verdicts = judge.judge_all([example.item for example, _ in results])
    if errors := {verdict.error for verdict in verdicts} - {None}:
        raise SystemExit(f"FAILED: {errors}")
    pairs = [(actual, expected) for actual, (_, expected) in zip(verdicts, results, strict=True)]
    equal_count = sum(actual.label == expected["label"] for actual, expected in pairs)
    difference = max(abs(p - e["probs"][label]) for a, e in pairs for label, p in a.probs.items())
    print(
        f"{name}: vLLM gives the same label on {equal_count} of {len(results)} rows; "
        f"probabilities differ by at most {difference:.0e}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", choices=METRICS)
    parser.add_argument("--config")
    parser.add_argument("--time-budget", default=DEFAULT_TIME_BUDGET)
    parser.add_argument("--labels", type=int)
    parser.add_argument("--audit", type=int)
    parser.add_argument("--vllm", type=int)
    parser.add_argument("--data", type=Path, default=Path("runs/data"))
    parser.add_argument("--out", type=Path, default=Path("runs/agreement"))
    arguments = parser.parse_args()
    is_default = (arguments.config, arguments.labels) == (None, None)
    if not arguments.sets and not (is_default and arguments.time_budget == DEFAULT_TIME_BUDGET):
        parser.error("--config, --time-budget and --labels need a SET.")
    settings = {"config": arguments.config, "time_budget": arguments.time_budget}
    runs = [Run(name, arguments.labels, **settings) for name in arguments.sets] or TABLE_RUNS
    directories = {run: run.get_output_directory(arguments.out) for run in runs}
    for run, out in directories.items():
        if not (out / "judge.json").exists():
            fit_dataset(run, arguments.data / run.name, out)
    print("| Set, metric, time | Judge | Value | Tuned minus this judge | Outcome |")
    print("|---" * 5 + "|")
    for run, out in directories.items():
        print_agreement(run, out)
    for run, out in directories.items():
        results = read_test_verdicts(arguments.data / run.name, out)
        print_calibration(run.format_title(), results)
        if arguments.vllm:
            print_vllm_agreement(run.format_title(), out, results[: arguments.vllm])
        if arguments.audit:
            test_path = arguments.data / run.name / "test.jsonl"
            audit(out, test_path, tests=CONTRASTS, rows=arguments.audit).show()


if __name__ == "__main__":
    with log_to_stderr():
        main()
