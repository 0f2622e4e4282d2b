"""A whole fit, compared with TRL's SFTTrainer with LoRA, and with a refit."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from judge_serve import Example, Judge
from judge_train import fit
from judge_train.calibration import get_label_probs
from scripts.benchmarks.speed import training
from scripts.benchmarks.speed.measurement import (
    measure_time,
    print_row,
    run_baseline,
    run_in_subprocess,
)

CORRECTED_LABEL_COUNT = 20


def time_fit(weights, workload, output_directory, method="solve"):
    """Time a fit with its calibration and report. The budget omits the untuned base's test."""
    rows = [example.to_row() for example in workload.examples]
    settings = {"base": weights.base, "config": {"method": method}, "time_budget": "0.001m"}
    return measure_time(lambda: fit(rows, workload.rubrics, output_directory, **settings))[0]


@contextmanager
def use_empty_cache():
    """Yield a temporary directory that also holds the cache."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, JUDGESMITH_CACHE=f"{directory}/cache"),
    ):
        yield Path(directory)


def evaluate_judge(directory, validation):
    """Return the `training.evaluate_probs` of the judge in `directory`."""
    with Judge.load(directory, engine="transformers") as judge:
        probs = list(map(get_label_probs, judge.judge_all(validation.items)))
    return training.evaluate_probs(validation.examples, probs)


def compare_whole_fits(weights, train, validation):
    """Print the time of a closed-form fit and of a gradient epoch, beside an epoch of TRL."""
    (trl_seconds, trl_scores), _ = run_baseline(training.train_trl, weights, train, validation)
    with use_empty_cache() as directory:
        seconds, _ = run_in_subprocess(time_fit, weights, train, directory / "judge")
        scores, _ = run_in_subprocess(evaluate_judge, directory / "judge", validation)
    epoch, _ = run_in_subprocess(training.train_judgesmith, weights, train, validation)
    results = {"A whole closed-form fit": (seconds, scores), "A gradient epoch": epoch}
    for task, (seconds, (loss, accuracy)) in results.items():
        note = f"Loss {loss:.3f} against {trl_scores[0]:.3f}; "
        note += f"accuracy {accuracy:.2f} against {trl_scores[1]:.2f}"
        print_row(task, train.title, "An epoch of TRL", seconds, trl_seconds, note)


def compare_refit(weights, workload):
    """Print the time of a second fit, in a new process, after some pass/fail labels flip."""
    corrected = replace(workload, examples=list(workload.examples))
    for index, row in enumerate(workload.examples[:CORRECTED_LABEL_COUNT]):
        label = "fail" if row.gold_label == "pass" else "pass"
        corrected.examples[index] = Example(item=row.item, label=label)
    with use_empty_cache() as directory:
        first_seconds, _ = run_in_subprocess(time_fit, weights, workload, directory / "first")
        seconds, _ = run_in_subprocess(time_fit, weights, corrected, directory / "second")
    task = f"A refit after {CORRECTED_LABEL_COUNT} corrected labels"
    print_row(task, workload.title, "The first fit", seconds, first_seconds, "Without imports")
