"""Compare a distilled judge with its teacher, and with a judge fitted on the same human labels.

    python scripts/benchmarks/distillation.py [SET...] [--labels 50] [--max-unlabeled N]

The human labels are random training rows, and the other training rows are the unlabelled pool.
Both fits use the base that the distilled fit selects. Metrics are on the set's test rows.
"""

import argparse
import json
import random
from pathlib import Path

from agreement import print_comparison

from judge_cli.console import log_to_stderr
from judge_eval import bench
from judge_train import fit, pull
from judge_train.config import DEFAULT_TIME_BUDGET
from judge_train.data.distillation import DEFAULT_MAX_UNLABELED

TEACHERS_AND_METRICS = {"xstest": ("gpt-4", "kappa"), "summeval": ("gpt-4o", "spearman")}


def run_benchmark(name: str, arguments: argparse.Namespace) -> None:
    """Fit both judges on the public set `name`, and print one table row for each comparison."""
    directory, out = arguments.data / name, arguments.out / name
    if not directory.exists():
        pull(name, directory)
    teacher_name, metric = TEACHERS_AND_METRICS[name]
    teacher = directory / "recorded" / f"{teacher_name}.jsonl"
    rows = [json.loads(line) for line in (directory / "train.jsonl").read_bytes().splitlines()]
    random.Random(0).shuffle(rows)
    golden, pool = rows[: arguments.labels], rows[arguments.labels :]
    rubrics, test = directory / "rubrics.yaml", directory / "test.jsonl"
    options = {"test": test, "config": arguments.config, "time_budget": arguments.time_budget}
    distilled = fit(
        golden,
        rubrics,
        out / "distilled",
        unlabeled=[{key: row[key] for key in row.keys() - {"label", "labels"}} for row in pool],
        teacher=teacher,
        max_unlabeled=arguments.max_unlabeled,
        overwrite=True,
        **options,
    )
    base = distilled.manifest.training["plan"]["base"]
    fit(golden, rubrics, out / "human-only", base=base, overwrite=True, **options)
    judges = {key: out / key / "verdicts" / "tuned.jsonl" for key in ("distilled", "human-only")}
    report = bench(test, rubrics, judges | {"teacher": teacher}, subject="distilled").data
    partition = next(key for key, rubric in report["rubrics"].items() if rubric["leads"])
    value = report["judges"]["distilled"][partition][metric]["value"]
    print(f"| {name}, {metric} | distilled, {Path(base).name} | {value:.3f} | | |")
    for judge in ("human-only", "teacher"):
        difference = report["comparisons"][judge][partition]["differences"][metric]
        print_comparison(judge, report["judges"][judge][partition][metric], difference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", choices=TEACHERS_AND_METRICS)
    parser.add_argument("--labels", type=int, default=50)
    parser.add_argument("--max-unlabeled", type=int, default=DEFAULT_MAX_UNLABELED)
    parser.add_argument("--config")
    parser.add_argument("--time-budget", default=DEFAULT_TIME_BUDGET)
    parser.add_argument("--data", type=Path, default=Path("runs/data"))
    parser.add_argument("--out", type=Path, default=Path("runs/distillation"))
    arguments = parser.parse_args()
    with log_to_stderr():
        for name in arguments.sets or TEACHERS_AND_METRICS:
            run_benchmark(name, arguments)


if __name__ == "__main__":
    main()
