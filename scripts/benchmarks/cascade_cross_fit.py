"""Measure a cascade's accuracy and escalation rate, with thresholds cross-fitted by group.

python scripts/benchmarks/cascade_cross_fit.py GOLDEN --first JUDGE --second JUDGE --rubrics R
"""

import argparse
import logging
import math

import numpy as np

from judge_eval.analysis import exclude_seen_examples, group_by_rubric
from judge_eval.cascades import CascadeGoal, CascadeOutcomes, choose_threshold
from judge_eval.display import format_interval, print_table, print_text
from judge_eval.metrics.bootstrap import compute_mean_interval, compute_rate_interval
from judge_serve import Judge, read_examples
from judge_serve.judges.cascade import Cascade


def cross_fit_thresholds(
    outcomes: CascadeOutcomes, goal: CascadeGoal, fold_count: int
) -> list[object]:
    fold_indices = np.unique(outcomes.groups, return_inverse=True)[1] % fold_count
    is_escalated = np.ones(len(fold_indices), dtype=bool)
    thresholds = []
    for fold in range(fold_count):
        held_out = fold_indices == fold
        threshold = choose_threshold(outcomes.take(~held_out), goal)
        is_escalated[held_out] = outcomes.is_escalated(
            math.inf if threshold is None else threshold
        )[held_out]
        thresholds.append("none" if threshold is None else f"{threshold:g}")
    is_correct = np.where(is_escalated, outcomes.second_correct, outcomes.first_correct)
    difference = is_correct.astype(float) - outcomes.second_correct
    return [
        f"--{goal.kind} {goal.value:g}",
        format_interval(compute_rate_interval(is_correct, outcomes.groups)),
        format_interval(compute_mean_interval(difference, outcomes.groups), "+.3f"),
        format_interval(compute_rate_interval(~is_escalated, outcomes.groups), ".1%"),
        " ".join(thresholds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("golden")
    parser.add_argument("--first", required=True, help="a JUDGE, or its saved verdicts")
    parser.add_argument("--second", required=True)
    parser.add_argument("--rubrics")
    parser.add_argument("--budget", type=float, default=0.4)
    parser.add_argument("--within", type=float, default=0.01)
    parser.add_argument("--folds", type=int, default=5)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    first = Judge.load(arguments.first, arguments.rubrics)
    second = Judge.load(arguments.second, first.rubrics)
    notes: list[str] = []
    with Cascade(first, second, {}) as cascade:
        examples = exclude_seen_examples(
            read_examples(arguments.golden, cascade.rubrics), cascade, notes
        )
        for rubric, rows in group_by_rubric(
            e for e in examples if e.gold_label is not None
        ).items():
            items = [example.item for example in rows]
            outcomes = CascadeOutcomes.from_verdicts(
                rows, first.judge_all(items), second.judge_all(items)
            )
            goals = CascadeGoal("budget", arguments.budget), CascadeGoal("within", arguments.within)
            print_table(
                ("goal", "accuracy", "minus second", "calls saved", "thresholds by fold"),
                [cross_fit_thresholds(outcomes, goal, arguments.folds) for goal in goals],
                f"{rubric.name}: {len(rows):,} rows, {len(set(outcomes.groups)):,} groups; first "
                f"{outcomes.first_correct.mean():.3f}, second {outcomes.second_correct.mean():.3f}",
            )
    for note in notes:
        print_text(f"Note: {note}")


if __name__ == "__main__":
    main()
