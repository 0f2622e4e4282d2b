"""A gate passes only on evidence for each rubric."""

import random
from dataclasses import replace

import pytest

from judge_core.schema.rubric import load_rubrics
from judge_eval import bench, estimate, gate
from judge_eval.judge_results import JudgeResults
from judge_serve import InputError, run
from judge_train.data.teacher import label_pool
from tests.eval.factories import (
    OPPOSITE_LABEL,
    make_examples,
    make_report,
    make_verdict,
    make_verdicts,
    write_golden,
    write_rows,
)
from tests.fakes import RUBRICS, make_example, make_function_judge, make_item

EXAMPLES = make_examples(200)
LABELS_BY_KIND = {"pass_fail": ("pass", "fail"), "score": (1, 2, 4, 5), "pairwise": ("A", "B")}


def make_rubric_examples(kinds_by_name, row_count):
    rubrics = load_rubrics(
        {name: {"kind": kind, "criteria": f"{name}."} for name, kind in kinds_by_name.items()}
    )
    return [
        make_example(labels[index % len(labels)], rubric, f"{name}-{index}")
        for name, rubric in rubrics.items()
        for labels in [LABELS_BY_KIND[rubric.kind]]
        for index in range(row_count)
    ]


def make_corrupted_verdicts(examples, rubric_name=None, corruption="inverted"):
    """Return correct verdicts, except that those of `rubric_name` are inverted or missing."""
    verdicts = []
    for example in examples:
        label, rubric = example.label, example.item.rubric
        if rubric.name == rubric_name:
            if corruption == "missing":
                continue
            labels = LABELS_BY_KIND[rubric.kind]
            label = labels[-1 - labels.index(label)]
        verdicts.append(make_verdict(example, label))
    return verdicts


def get_unpassed_rubrics(result):
    return {check.rubric for check in result.checks if check.outcome != "pass"}


def test_pool_does_not_hide_inverted_rubric(tmp_path):
    examples = make_rubric_examples(dict.fromkeys([*"abcdefgh", "safety"], "pass_fail"), 28)
    verdicts = make_corrupted_verdicts(examples, "safety")
    path = write_rows(tmp_path / "v.jsonl", verdicts)
    for options in ({}, {"rubric": "safety"}):
        result = gate(path, examples, **options)
        assert (result.outcome, get_unpassed_rubrics(result)) == ("fail", {"safety"})
    assert gate(path, examples, rubric="a").outcome == "pass"
    assert "on safety" in gate(path, examples, minimum={"pooled.kappa": 0.5}).checks[0].detail
    make_report(examples, {"judge": verdicts}).save(tmp_path / "report")
    assert gate(tmp_path / "report").outcome != "pass"


@pytest.mark.parametrize("corruption", ["inverted", "missing"])
@pytest.mark.parametrize("seed", range(8))
def test_no_gate_passes_with_one_corrupted_rubric(tmp_path, seed, corruption):
    rng = random.Random(seed)
    rubric_count, row_count = rng.choice([(2, 100), (4, 60), (10, 28)])
    kinds = {"first": "pass_fail"}
    kinds |= {f"r{index}": rng.choice(list(LABELS_BY_KIND)) for index in range(rubric_count)}
    examples = make_rubric_examples(kinds, row_count)
    corrupted_name = rng.choice(list(kinds))
    correct = write_rows(tmp_path / "correct.jsonl", make_corrupted_verdicts(examples))
    verdicts = make_corrupted_verdicts(examples, corrupted_name, corruption)
    corrupted, corrupted_copy = (write_rows(tmp_path / f"{name}.jsonl", verdicts) for name in "ab")
    options = [
        {},
        {"minimum": {"kappa": 0.5}},
        {"minimum": {"first.accuracy": 0.5}},
        {"minimum": {"coverage": 0.5}},
        {"maximum": {"tpr": 1}},
        {"last": write_rows(tmp_path / "last.jsonl", make_corrupted_verdicts(examples))},
        {"last": corrupted_copy},
        {"minimum": {"kappa": 0.1}, "last": corrupted_copy, "margin": 1},
    ][seed]
    assert gate(correct, examples, **options | {"last": None}).outcome == "pass"
    assert get_unpassed_rubrics(gate(corrupted, examples, **options)) == {corrupted_name}


def write_run(directory, run_size, false_alarm_rows):
    """Write a run that the judge passes entirely, and return the arguments of its gate."""
    examples = make_examples(400)
    items = [make_item(id=f"new{index}") for index in range(run_size)]
    verdicts = make_verdicts(examples, {*range(0, 80, 2), *false_alarm_rows})
    verdicts += [{"id": item.id, "label": "pass"} for item in items]
    return write_rows(directory / "v.jsonl", verdicts), examples, items


@pytest.mark.parametrize("run_size", [1, 3, 10])
def test_small_run_is_inconclusive(tmp_path, run_size):
    judge, examples, items = write_run(tmp_path, run_size, ())
    (check,) = gate(judge, examples, items=items, minimum={"rate": 0.95}).checks
    assert check.outcome == "inconclusive" and check.measured.low < 0.9


def test_run_that_contradicts_tnr_is_inconclusive(tmp_path):
    judge, examples, items = write_run(tmp_path, 500, range(1, 80, 2))
    (check,) = gate(judge, examples, items=items, minimum={"rate": 0.999}).checks
    assert check.outcome == "inconclusive" and "contradict its error rates" in check.detail


def test_run_rubric_without_threshold_is_inconclusive():
    examples = make_rubric_examples({"ok": "pass_fail", "quality": "score"}, 100)
    labels = {example.item.id: example.label for example in examples}
    judge = make_function_judge(lambda request: labels[request.item.id])
    options = {"items": [example.item for example in examples], "minimum": {"rate": 0.3}}
    assert get_unpassed_rubrics(gate(judge, examples, **options)) == {"quality"}
    assert gate(judge, examples, rubric="ok", **options).outcome == "pass"


def test_failed_verdicts_do_not_pass_against_failed_baseline(tmp_path):
    failures = [make_verdict(example, None, error="HTTP 500") for example in EXAMPLES]
    current, last = (write_rows(tmp_path / f"{name}.jsonl", failures) for name in "ab")
    for baseline in (current, last):
        assert gate(current, EXAMPLES, last=baseline).outcome == "inconclusive"
    correct = write_rows(tmp_path / "correct.jsonl", make_verdicts(EXAMPLES))
    assert "verdicts for only 0%" in gate(correct, EXAMPLES, last=last).checks[0].detail


def test_calibration_does_not_pass_on_few_answered_rows(tmp_path):
    verdicts = [
        make_verdict(example, label, probs={label: 0.99, OPPOSITE_LABEL[label]: 0.01})
        for example in EXAMPLES[:20]
        for label in [example.label]
    ]
    path = write_rows(tmp_path / "v.jsonl", verdicts)
    _, check = gate(path, EXAMPLES, maximum={"ece": 0.2}).checks
    assert check.outcome == "inconclusive" and "answered only 10%" in check.detail


def test_rows_without_majority_are_inconclusive_with_count(tmp_path):
    examples = [
        make_example({"a": label, "b": label if index < 40 else OPPOSITE_LABEL[label]}, id=index)
        for index, label in enumerate(["pass", "fail"] * 200)
    ]
    verdicts = [make_verdict(example, example.labels["a"]) for example in examples]
    (check,) = gate(write_rows(tmp_path / "v.jsonl", verdicts), examples).checks
    assert check.outcome == "inconclusive" and "360 of 400 rows have no majority" in check.detail
    items = [example.item for example in examples]
    (check,) = gate(tmp_path / "v.jsonl", examples, items=items, minimum={"rate": 0.35}).checks
    assert check.outcome == "inconclusive" and "360 of 400 rows have no majority" in check.detail


def test_few_groups_are_inconclusive(tmp_path):
    path = write_rows(tmp_path / "v.jsonl", make_verdicts(EXAMPLES))
    _, check = gate(path, EXAMPLES[:9], minimum={"coverage": 1}).checks
    assert check.outcome == "inconclusive" and "at least 10 groups, got 9" in check.detail


def test_constant_judge_does_not_pass_on_accuracy():
    examples, judge = make_examples(400, fail_every=50), make_function_judge(lambda _: "pass")
    (check,) = gate(judge, examples, minimum={"accuracy": 0.9}).checks
    assert check.outcome == "inconclusive" and "no better than chance" in check.detail


def test_removed_or_excluded_rubric_is_inconclusive(tmp_path):
    examples = make_rubric_examples({"ok": "pass_fail", "safe": "pass_fail"}, 200)
    path = write_rows(tmp_path / "v.jsonl", make_corrupted_verdicts(examples))
    last = tmp_path / "last.json"
    assert gate(path, examples, out=last).outcome == "pass"
    assert get_unpassed_rubrics(gate(path, examples[:200], last=last)) == {"safe"}
    assert gate(path, examples[:200], last=last, rubric="ok").outcome == "pass"
    model_labelled = [replace(example, label_source="model") for example in examples[200:]]
    assert get_unpassed_rubrics(gate(path, examples[:200] + model_labelled)) == {"safe"}


def test_file_compared_with_itself_is_inconclusive(tmp_path):
    golden, *_ = write_golden(tmp_path, EXAMPLES)
    (check,) = gate(golden, tmp_path / "." / golden.name, RUBRICS).checks
    assert check.outcome == "inconclusive" and "same file" in check.detail


def test_unchanged_run_has_no_zero_width_interval(tmp_path):
    current, last = (
        write_rows(tmp_path / f"{name}.jsonl", make_verdicts(EXAMPLES)) for name in "ab"
    )
    (check,) = gate(current, EXAMPLES, last=last).checks
    assert (check.outcome, check.measured.value, check.measured.low) == ("pass", 0, None)


def test_report_rejects_rubrics_that_it_cannot_apply(tmp_path):
    make_report(EXAMPLES, {"judge": make_verdicts(EXAMPLES)}).save(tmp_path)
    with pytest.raises(InputError, match="--rubrics"):
        gate(tmp_path, rubrics=RUBRICS)


@pytest.mark.parametrize("seed", range(6))
def test_stale_verdicts_of_one_rubric_are_rejected(tmp_path, seed):
    rng = random.Random(seed)
    examples = make_rubric_examples(dict.fromkeys("abc", "pass_fail"), 40)
    labels = {example.item.id: example.label for example in examples}
    judge, path = make_function_judge(lambda request: labels[request.item.id]), tmp_path / "v.jsonl"
    run(judge, [example.item for example in examples], path)
    assert gate(path, examples).outcome == "pass"
    rubric = rng.choice(examples).item.rubric
    change = [
        {
            "rubric": load_rubrics({rubric.name: {"kind": "pass_fail", "criteria": "New."}})[
                rubric.name
            ]
        },
        {"input": "Another question."},
        {"response": "Another response."},
        {"context": ("New context.",)},
        {"reference": ("New reference.",)},
        {"input": ""},
    ][seed]
    edited = [
        replace(example, item=replace(example.item, **change))
        if example.item.rubric == rubric
        else example
        for example in examples
    ]
    with pytest.raises(InputError, match="stale"):
        gate(path, edited)
    with pytest.raises(InputError, match="stale"):
        gate(judge, edited, last=path)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_run_output_is_rejected_as_golden_set(tmp_path, suffix):
    golden, *_ = write_golden(tmp_path, EXAMPLES)
    judge = make_function_judge(lambda request: ["pass", "fail"][int(request.item.id) % 2])
    run(judge, golden, tmp_path / f"out{suffix}")
    with pytest.raises(InputError, match="source_label"):
        gate(judge, tmp_path / f"out{suffix}")


def test_teacher_does_not_pass_on_its_own_labels(tmp_path):
    teacher, student = (
        make_function_judge(lambda request: ["pass", "fail"][int(request.item.id) % 2], name=name)
        for name in ("teacher-model", "student-model")
    )
    labels = tmp_path / "labels.jsonl"
    label_pool([example.item for example in EXAMPLES], teacher, labels, feedback="none")
    assert "own model wrote the labels" in gate(teacher, labels).checks[0].detail
    assert gate(student, labels).outcome == "pass"


def test_copy_of_golden_set_is_not_a_judge(tmp_path):
    golden, *_ = write_golden(tmp_path, EXAMPLES)
    copy = write_rows(tmp_path / "copy.jsonl", EXAMPLES)
    assert gate(copy, golden, RUBRICS).outcome == "inconclusive"
    with pytest.raises(InputError, match="same content"):
        bench(golden, RUBRICS, {"judge": copy})
    with pytest.raises(InputError, match="same content"):
        estimate(copy, golden, golden, RUBRICS)


def test_rubric_with_rows_or_verdicts_but_no_labels_is_inconclusive(tmp_path):
    examples = make_rubric_examples({"tone": "pass_fail", "safety": "pass_fail"}, 60)
    rubrics = {example.item.rubric.name: example.item.rubric for example in examples}
    rows = [
        {"input": f"q{index}", "response": label, "tone": label, "is_safe": label}
        for index, label in enumerate(["pass", "fail"] * 30)
    ]
    judge = make_function_judge(lambda request: request.item.response, rubrics)
    assert get_unpassed_rubrics(gate(judge, rows)) == {"safety"}
    assert gate(judge, rows, rubric="tone").outcome == "pass"
    path = write_rows(tmp_path / "v.jsonl", make_corrupted_verdicts(examples))
    assert get_unpassed_rubrics(gate(path, examples[:60], rubrics)) == {"safety"}


@pytest.mark.parametrize("minimum", [{"coverage": 0.95}, {"mean.accuracy": 0.7}])
def test_auxiliary_threshold_keeps_default_checks(tmp_path, minimum):
    examples = make_rubric_examples({"safety": "pass_fail", "tone": "pass_fail"}, 200)
    path = write_rows(tmp_path / "v.jsonl", make_verdicts(examples, range(96)))
    result = gate(path, examples, minimum=minimum)
    assert (result.outcome, get_unpassed_rubrics(result)) == ("fail", {"safety"})


def test_pool_of_tiny_rubrics_is_blocked_by_inverted_member(tmp_path):
    examples = make_rubric_examples({f"r{index}": "pass_fail" for index in range(20)}, 9)
    scattered = write_rows(tmp_path / "a.jsonl", make_verdicts(examples, range(0, 180, 20)))
    inverted = write_rows(tmp_path / "b.jsonl", make_corrupted_verdicts(examples, "r7"))
    assert gate(scattered, examples, minimum={"pooled.kappa": 0.6}).outcome == "pass"
    (check,) = gate(inverted, examples, minimum={"pooled.kappa": 0.6}).checks
    assert check.outcome == "inconclusive" and "on r7" in check.detail


def save_noisy_verdicts(path, error_period, fold_count):
    verdicts = [
        make_verdict(row, row.label if index % error_period else OPPOSITE_LABEL[row.label])
        for index, row in enumerate(EXAMPLES)
    ]
    JudgeResults(verdicts, {"kind": "local", "folds": fold_count}).save(path)
    return path


def test_out_of_fold_verdicts_get_the_intervals_of_a_report(tmp_path):
    path = save_noisy_verdicts(tmp_path / "tuned.jsonl", 7, fold_count=5)
    expected = bench(EXAMPLES, None, {"tuned": path}).data["judges"]["tuned"]["correct"]["kappa"]
    interval = gate(path, EXAMPLES).snapshot.agreement["correct"].intervals["kappa"]
    assert (interval.low, interval.high) == pytest.approx((expected["low"], expected["high"]))
    minimum = {"kappa": expected["low"] + 0.01}
    assert gate(path, EXAMPLES, minimum=minimum).outcome == "inconclusive"
    plain_path = save_noisy_verdicts(tmp_path / "plain.jsonl", 7, fold_count=0)
    assert gate(plain_path, EXAMPLES, minimum=minimum).outcome == "pass"


@pytest.mark.parametrize("last_name", ["last.jsonl", "last.json"])
def test_change_from_out_of_fold_verdicts_is_widened(tmp_path, last_name):
    current_path = save_noisy_verdicts(tmp_path / "current.jsonl", 7, fold_count=0)
    widths = []
    for fold_count in (0, 5):
        last_path = save_noisy_verdicts(tmp_path / "last.jsonl", 5, fold_count)
        gate(last_path, EXAMPLES, out=tmp_path / "last.json")
        (check,) = gate(current_path, EXAMPLES, last=tmp_path / last_name).checks
        widths.append(check.measured.high - check.measured.low)
    assert widths[1] == pytest.approx(1.5 * widths[0], rel=0.05)
