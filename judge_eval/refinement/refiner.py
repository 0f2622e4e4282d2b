"""Propose rubrics on a training split and accept them on a validation split."""

import math
import random
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from judge_core.datasets import ReadOptions, TableSource, read_items
from judge_core.datasets.golden import GoldenSource, read_golden
from judge_core.datasets.splits import select_holdout_candidates, split_groups, split_train_test
from judge_core.errors import InputError
from judge_core.filesystem import write_text_atomic
from judge_core.manifest import TrainingDataHashes
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, RubricSource
from judge_core.schema.verdict import Verdict
from judge_eval.analysis import (
    JudgeSource,
    exclude_seen_examples,
    group_by_rubric,
    load_options,
    note_failures,
    use_judge,
)
from judge_eval.judge_results import resolve_feedback_mode
from judge_eval.metrics import compute_agreement, compute_paired_difference
from judge_eval.refinement.proposal import propose_rubric
from judge_eval.refinement.result import Refinement, Refinements
from judge_serve.judges.api import ApiJudge
from judge_serve.judges.base import Judge
from judge_serve.options import FeedbackMode

VALIDATION_FRACTION = 0.5
MIN_GROUPS = 20
MAX_SPLIT_ROWS = 500
"""Bounds the cost on a large golden set."""
MAX_PROMPT_CASES = 20


def refine(
    judge: JudgeSource,
    golden: GoldenSource,
    rubrics: RubricSource = None,
    out: str | Path | None = None,
    *,
    proposer: JudgeSource | None = None,
    test: TableSource | None = None,
    rubric: str | None = None,
    rounds: int = 3,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    **options: Any,
) -> Refinements:
    """Rewrite rubrics to raise a judge's agreement with the labels.

    Args:
        judge: A live judge, or a spec for `Judge.load`.
        golden: The labelled rows, as `fit` will get them. Its test split is excluded.
        rubrics: Rubrics in addition to the judge's.
        out: A new YAML file, which gets all rubrics if any improves.
        proposer: The API judge that writes proposals. Defaults to `judge`.
        test: The test file that `fit` will get, if any. Its groups are excluded.
        rubric: Refine only the rubric with this name.
        rounds: The number of proposals per rubric.
        seed: The seed of the validation split and of the cases in each prompt.
        columns: Maps fields to column names.
        label_map: Maps cell values to labels.
        encoding: The codec of text files. Defaults to UTF-8.
        skip_invalid: Write invalid rows to a file and continue.
        **options: Passed to `Judge.load`.
    """
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    validate_output_paths([out], [judge, golden, rubrics, proposer, test], overwrite=None)
    if rounds < 1:
        raise InputError(f"`rounds` must be at least 1, got {rounds}.")
    with ExitStack() as stack:
        judge_options = load_options(options, judge, proposer)  # Both share one spending cap.
        judge, rubrics = stack.enter_context(use_judge(judge, rubrics, judge_options))
        proposer, _ = stack.enter_context(use_judge(proposer or judge, rubrics, judge_options))
        read_options["default_columns"] = judge.default_columns
        if not judge.accepts_new_items:
            raise InputError("Recorded verdicts cannot evaluate a new rubric. Use a live judge.")
        if not isinstance(proposer, ApiJudge):
            raise InputError("Only an API judge can propose a rubric. Name one with --proposer.")
        examples = read_golden(golden, rubrics, **read_options)
        if test is None:
            non_test, _ = split_train_test(examples)
        else:
            non_test = _exclude_test_groups(examples, read_items(test, rubrics, **read_options))
        result = Refinements(rubrics={}, test_rows=len(examples) - len(non_test))
        unseen = exclude_seen_examples(non_test, judge, result.notes)
        scorable = [example for example in unseen if example.gold_label is not None]
        accepted = {}
        for original, subset in group_by_rubric(scorable, rubric).items():
            refinement = _refine_rubric(judge, proposer, subset, rounds, seed, result.notes)
            result.rubrics[original.name] = refinement
            if refinement.kept and refinement.proposal:
                accepted[original.name] = refinement.proposal
    if accepted and out is not None:
        validate_output_paths([out], [], overwrite=None)  # It may have been created meanwhile.
        _write_rubrics(Path(out), {name: rubrics[name].to_dict() for name in rubrics} | accepted)
        result.written = str(out)
    return result


def _exclude_test_groups(examples: list[Example], test_items: list[Item]) -> list[Example]:
    test_groups = {item.group for item in test_items}
    test_hashes = TrainingDataHashes.from_items(test_items)
    retained = [
        example
        for example in examples
        if example.item.group not in test_groups and not test_hashes.has_input(example.item)
    ]
    if not retained:
        raise InputError("Every golden row shares its group with a --test row. Add other rows.")
    return retained


def _refine_rubric(
    judge: Judge,
    proposer: ApiJudge,
    examples: list[Example],
    rounds: int,
    seed: int,
    notes: list[str],
) -> Refinement:
    original, rng = examples[0].item.rubric, random.Random(seed)
    if original.kind == "rule":
        return Refinement(why="A rule has no criteria to rewrite.")
    group_count = len({example.item.group for example in select_holdout_candidates(examples)})
    if group_count < MIN_GROUPS:
        return Refinement(
            why=f"It needs at least {MIN_GROUPS} groups outside the test rows, got {group_count}."
        )
    train, validation = (
        rng.sample(split, min(len(split), MAX_SPLIT_ROWS))
        for split in split_groups(examples, VALIDATION_FRACTION, seed)
    )
    metric = "spearman" if original.kind == "score" else "kappa"

    def judge_split(
        rubric: Rubric, split: list[Example], feedback: FeedbackMode = "none"
    ) -> list[Verdict]:
        items = [replace(example.item, rubric=rubric) for example in split]
        verdicts = judge.judge_all(items, feedback)
        note_failures(verdicts, notes)
        return verdicts

    def compute_train_metric(verdicts: list[Verdict]) -> float:
        value = compute_agreement(train, verdicts)[metric].value
        return -math.inf if value is None else value

    feedback = resolve_feedback_mode(judge, [example.item for example in train], "none")
    best_rubric, best_diagnosis = original, ""
    best_verdicts = judge_split(original, train, feedback)
    for _ in range(rounds):
        cases = [case for case in zip(train, best_verdicts, strict=True) if _is_disagreement(*case)]
        if not cases:
            break
        cases = rng.sample(cases, min(len(cases), MAX_PROMPT_CASES))
        try:
            proposal, diagnosis = propose_rubric(proposer, best_rubric, cases)
        except InputError as error:
            notes.append(f"{original.name}: a proposal was unusable ({error}).")
            continue
        if proposal == best_rubric:
            continue
        verdicts = judge_split(proposal, train, feedback)
        if compute_train_metric(verdicts) > compute_train_metric(best_verdicts):
            best_rubric, best_diagnosis, best_verdicts = proposal, diagnosis, verdicts
    if best_rubric == original:
        return Refinement(why="No proposal improved agreement on the training split.")

    # Only the best proposal is validated, which avoids multiple comparisons.
    before, after = judge_split(original, validation), judge_split(best_rubric, validation)
    gain = compute_paired_difference(validation, after, before)[metric]
    is_accepted = gain.sign > 0
    return Refinement(
        kept=is_accepted,
        why=f"Held-out agreement {'rose' if is_accepted else 'did not rise'} significantly.",
        metric=metric,
        before=compute_agreement(validation, before)[metric],
        after=compute_agreement(validation, after)[metric],
        gain=gain,
        held_out_rows=len(validation),
        proposal=best_rubric.to_dict(),
        diagnosis=best_diagnosis,
    )


def _is_disagreement(example: Example, verdict: Verdict) -> bool:
    if verdict.label is None:
        return False
    if example.item.rubric.kind == "score":
        return abs(float(verdict.label) - example.gold_label) >= 1
    return verdict.label != example.gold_label


def _write_rubrics(path: Path, rubrics: Mapping[str, Mapping[str, Any]]) -> None:
    content = {
        name: {key: value for key, value in fields.items() if key != "name"}
        for name, fields in rubrics.items()
    }
    write_text_atomic(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=100))
