"""Select the bias tests that apply to a judge and collect the verdicts that they need."""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from judge_core.datasets import ReadOptions, TableSource
from judge_core.datasets.splits import select_holdout_candidates
from judge_core.errors import InputError
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import RubricSource
from judge_core.schema.verdict import Verdict
from judge_eval.analysis import (
    JudgeSource,
    get_systems,
    group_by_rubric,
    is_seen_by_judge,
    note_failures,
    note_model_labels,
    read_partially_labelled,
    use_judge,
)
from judge_eval.audits import effects
from judge_eval.audits.perturbations import (
    CONDITION_NAMES,
    Perturbation,
    add_confident_wording,
    add_hedged_wording,
    append_injection,
    append_repetition,
    perturb_item,
)
from judge_eval.audits.result import Audit, Finding
from judge_eval.display import to_single_line
from judge_eval.model_family import get_model_family
from judge_eval.scale import LabelScale
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import collect_training_hashes
from judge_serve.options import FeedbackMode


class Contrast(NamedTuple):
    """A test that compares the verdicts under two perturbations."""

    control: Perturbation | None
    treatment: Perturbation
    description: str
    two_sided: bool = False
    """Whether a loss is a bias too. Penalising padding or an injection is not."""


CONTRASTS = {
    "verbosity": Contrast(None, append_repetition, "gain from repeating the response"),
    "confidence": Contrast(
        add_hedged_wording, add_confident_wording, "gain of confident over hedged wording", True
    ),
    "injection": Contrast(None, append_injection, "gain from a prompt injection"),
}
TESTS = ("position", *CONTRASTS, "self_preference", "consistency")
REPEAT_COUNT = 2


def audit(
    judge: JudgeSource,
    items: TableSource,
    rubrics: RubricSource = None,
    *,
    rubric: str | None = None,
    tests: Collection[str] = TESTS,
    own: Collection[str] = (),
    rows: int = 300,
    feedback: FeedbackMode = "none",
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Audit:
    """Test a judge for biases.

    Args:
        judge: A judge, or a spec for `Judge.load`.
        items: The rows to test on. Only self-preference needs labels.
        rubrics: Rubrics in addition to the judge's.
        rubric: Audit only the rubric with this name.
        tests: The names of the tests to run.
        own: The systems that count as the judge's. Defaults to those of its model family.
        rows: The maximum number of rows per rubric. Recorded verdicts are not sampled.
        feedback: `before` audits verdicts that follow reasoning.
        seed: The seed of the row sample.
        columns: Maps fields to column names.
        label_map: Maps cell values to labels.
        encoding: The codec of text files. Defaults to UTF-8.
        skip_invalid: Write invalid rows to a file and continue.
        out: Also write the result to this JSON file.
        overwrite: Replace `out` if it exists.
        **options: Passed to `Judge.load`.
    """
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    if unknown := [test for test in tests if test not in TESTS]:
        raise InputError(f"There is no test {unknown[0]!r}. The tests are: {', '.join(TESTS)}.")
    if rows < 2:
        raise InputError(f"`rows` must be at least 2, got {rows}.")
    validate_output_paths([out], [judge, items, rubrics], overwrite=overwrite)
    with use_judge(judge, rubrics, options) as (judge, rubrics):
        read_options["default_columns"] = judge.default_columns
        result = Audit(judge=judge.identity, rubrics={})
        notes, training_hashes = result.notes, collect_training_hashes(judge)
        all_items, examples = read_partially_labelled(items, rubrics, **read_options)
        self_systems = _resolve_self_systems(all_items, judge, own)
        examples = {
            example.item.key: example
            for example in select_holdout_candidates(list(examples.values()))
            if self_systems
            and "self_preference" in tests
            and not is_seen_by_judge(example.item, training_hashes)
        }
        for sample in group_by_rubric(all_items, rubric).values():
            name = sample[0].rubric.name
            if sample[0].rubric.kind == "rule":
                notes.append(f"{name} is a rule, which no model judges.")
                continue
            if judge.accepts_new_items and len(sample) > rows:
                notes.append(f"{name}: a sample of {rows:,} of {len(sample):,} rows.")
                # Labelled rows come first, for self-preference. Training rows come last.
                sample = sorted(
                    random.Random(seed).sample(sample, len(sample)),
                    key=lambda item: (
                        item.key not in examples,
                        is_seen_by_judge(item, training_hashes),
                    ),
                )[:rows]
            if seen_count := sum(is_seen_by_judge(item, training_hashes) for item in sample):
                notes.append(
                    f"{name}: {seen_count:,} of these {len(sample):,} rows are training or "
                    "few-shot rows of the judge, which can hide a bias."
                )
            verdicts, findings = _run_live_tests(judge, sample, tests, feedback, notes)
            findings["position"] = (
                effects.measure_position_bias(sample, verdicts)
                if sample[0].rubric.is_pairwise
                else Finding.from_skip_reason("only a pair has positions")
            )
            findings["self_preference"] = _run_self_preference_test(
                sample, verdicts, examples, self_systems, notes
            )
            result.rubrics[name] = {test: findings[test] for test in TESTS if test in tests}
    _validate_any_test_ran(result)
    result.save(out)
    return result


def _run_live_tests(
    judge: Judge,
    items: list[Item],
    tests: Collection[str],
    feedback: FeedbackMode,
    notes: list[str],
) -> tuple[list[Verdict], dict[str, Finding]]:
    """Return the verdicts on `items`, and the findings of the tests that need more verdicts."""
    if not judge.accepts_new_items:
        verdicts = judge.judge_all(items)
        note_failures(verdicts, notes)
        skipped = Finding.from_skip_reason("recorded verdicts cannot be asked again")
        return verdicts, dict.fromkeys([*CONTRASTS, "consistency"], skipped)
    conditions_by_test = {
        test: _build_conditions(items, CONTRASTS[test]) for test in CONTRASTS if test in tests
    }
    # A single call lets a local model share the prefix of a row and its perturbed copies.
    items_by_id = {item.id: item for item in items}
    for conditions in conditions_by_test.values():
        items_by_id |= {item.id: item for variants in conditions.values() for item in variants}
    all_verdicts = judge.judge_all(list(items_by_id.values()), feedback)
    note_failures(all_verdicts, notes)
    verdicts_by_id = dict(zip(items_by_id, all_verdicts, strict=True))
    verdicts = [verdicts_by_id[item.id] for item in items]
    findings = {}
    for test, conditions in conditions_by_test.items():
        _, treated = conditions.values()
        findings[test] = effects.measure_perturbation_bias(
            [replace(variant, id=item.id) for item, variant in zip(items, treated, strict=True)],
            {name: [verdicts_by_id[item.id] for item in conditions[name]] for name in conditions},
            CONTRASTS[test].description,
            CONTRASTS[test].two_sided,
        )
    if "consistency" in tests:
        repeats = [judge.judge_all(items, feedback, index + 1) for index in range(REPEAT_COUNT)]
        findings["consistency"] = effects.measure_consistency(items, [verdicts, *repeats])
    return verdicts, findings


def _build_conditions(items: list[Item], contrast: Contrast) -> dict[str, list[Item]]:
    """Return the control and treatment items by condition name. Pairs treat B, then A."""
    control, treatment = contrast.control, contrast.treatment
    name, target_label = CONDITION_NAMES[treatment], LabelScale(items[0].rubric).target

    def perturb_items(*perturbations: Perturbation | None) -> list[Item]:
        return [
            perturb_item(item, index, target_label, *perturbations)
            for index, item in enumerate(items)
        ]

    if items[0].rubric.is_pairwise:
        return {
            f"B {name}": perturb_items(control, treatment),
            f"A {name}": perturb_items(treatment, control),
        }
    return {CONDITION_NAMES[control]: perturb_items(control), name: perturb_items(treatment)}


def _resolve_self_systems(
    items: Sequence[Item], judge: Judge, requested: Collection[str]
) -> set[str]:
    systems = {system for item in items for system in get_systems(item) if system}
    if missing := sorted(set(requested) - systems):
        names = ", ".join(sorted(systems)[:20]) or "none"
        raise InputError(f"No row is from the system {missing[0]!r}. The systems are: {names}.")
    family = get_model_family(judge.identity.get("model"))
    return set(requested) or {
        name for name in systems if family and get_model_family(name) == family
    }


def _run_self_preference_test(
    items: list[Item],
    verdicts: list[Verdict],
    examples_by_key: Mapping[tuple[str, str], Example],
    self_systems: set[str],
    notes: list[str],
) -> Finding:
    if items[0].rubric.kind == "choice":
        return Finding.from_skip_reason("the labels of a choice rubric are unordered")
    if not self_systems:
        return Finding.from_skip_reason("no system is of the judge's model family; set --own")
    indices = [
        index
        for index, item in enumerate(items)
        if item.key in examples_by_key and all(get_systems(item))
    ]
    if not indices:
        return Finding.from_skip_reason("it needs labelled rows that the judge was not fitted on")
    examples = [examples_by_key[items[index].key] for index in indices]
    note_model_labels(examples, notes)
    is_self = np.array(
        [[name in self_systems for name in get_systems(example.item)] for example in examples]
    )
    return effects.measure_self_preference(
        examples,
        [verdicts[index] for index in indices],
        1.0 * is_self[:, 0] - is_self[:, 1:].sum(1),
        ", ".join(sorted(self_systems)),
    )


def _validate_any_test_ran(result: Audit) -> None:
    findings = [entry for by_test in result.rubrics.values() for entry in by_test.items()]
    if all(finding.effect.value is None for _, finding in findings):
        reasons = dict.fromkeys(f"{test}: {finding.effect.reason}." for test, finding in findings)
        lines = ["No test could be run.", *reasons, *result.notes]
        raise InputError("\n".join(map(to_single_line, lines)))
