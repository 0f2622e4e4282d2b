"""An epoch of training on pairs and then verdicts on test pairs, compared with pairjudge."""

import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from judge_core.modeling.hardware import resolve_precision
from judge_train import fit
from scripts.benchmarks.speed.measurement import (
    measure_time,
    print_row,
    run_baseline,
    run_in_subprocess,
)
from scripts.benchmarks.speed.workloads import Workload


def time_judgesmith(weights, train, test):
    """Time a whole fit, including calibration, the base model's test and the report."""
    settings = {
        "test": [example.to_row() for example in test.examples],
        "base": weights.base,
        "config": {"epochs": 1, "method": "gradient", "distractions": 0},
    }
    rows = [example.to_row() for example in train.examples]
    with tempfile.TemporaryDirectory() as directory:
        return measure_time(lambda: fit(rows, train.rubrics, directory, **settings))[0]


def time_pairjudge(weights, train, test):
    """Time pairjudge's training on both orders, and its predictions."""
    from pairjudge import PairwiseJudge, from_pairs, training

    def build_frame(examples):
        rows = [
            ("\n".join([e.item.input_text, *e.item.context]), *e.item.responses, label.lower())
            for e in examples
            if (label := e.gold_label)
        ]
        return from_pairs(*map(list, zip(*rows, strict=True)))

    def train_and_predict(directory):
        both_orders = [e for pair in train.examples for e in (pair, pair.swap_responses())]
        build_frame(both_orders).to_parquet(directory / "rows.parquet")
        config = training.JudgeTrainConfig(
            train_path=str(directory / "rows.parquet"),
            eval_holdout=0.15,
            model_name=weights.base,
            model_revision=weights.hub_revision or "",
            dtype=resolve_precision("auto"),
            lora_dropout=0,
            output_dir=str(directory / "out"),
        )
        training.train(config)
        judge = PairwiseJudge.from_pretrained(str(directory / "out" / "merged"), dtype=config.dtype)
        judge.predict_proba(build_frame(test.examples), swap_debias=True)

    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        return measure_time(lambda: train_and_predict(Path(directory)))[0]


def compare_pair_fits(weights, train, test):
    """Print a row for the workloads `train` and `test`."""
    baseline_seconds, _ = run_baseline(time_pairjudge, weights, train, test)
    seconds, _ = run_in_subprocess(time_judgesmith, weights, train, test)
    workload = Workload(train.name, train.examples + test.examples)
    print_row("Train on pairs, then judge", workload.title, "pairjudge", seconds, baseline_seconds)
