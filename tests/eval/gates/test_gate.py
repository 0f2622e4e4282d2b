import json
import os
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import load_rubrics
from judge_eval import bench, gate
from judge_eval.judge_results import JudgeResults
from judge_serve import InputError
from tests.eval.factories import (
    OPPOSITE_LABEL,
    make_examples,
    make_report,
    make_verdict,
    make_verdicts,
    write_golden,
    write_rows,
)
from tests.fakes import RUBRICS, make_example, make_function_judge

ROWS = make_examples(400)
SCORES = [make_example(1 + row % 5, "quality", row) for row in range(200)]


def make_judge_with_errors(count, rows=ROWS):
    """Return a live judge that is wrong on the first `count` rows."""
    labels = {verdict.id: verdict.label for verdict in make_verdicts(rows, range(count))}
    return make_function_judge(lambda request: labels[request.item.id])


def get_outcomes(result):
    return {check.name: check.outcome for check in result.checks}


@pytest.mark.parametrize(("error_count", "code"), [(20, 0), (80, 4), (140, 1)])
def test_each_outcome_has_exit_code_and_junit_status(cli, tmp_path, error_count, code):
    recorded = write_rows(tmp_path / "v.jsonl", make_verdicts(ROWS, range(error_count)))
    files = ["--junit", tmp_path / "j.xml", "--summary", tmp_path / "s.md"]
    result = cli("gate", recorded, *write_golden(tmp_path, ROWS), *files)
    outcome = {0: "pass", 1: "fail", 4: "inconclusive"}[code]
    assert result.code == code
    assert f"judge gate: {outcome}" in result.out
    assert (tmp_path / "s.md").read_text().startswith(f"## judge gate: {outcome}")
    suite = ElementTree.parse(tmp_path / "j.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("skipped")) == (f"{code == 1:d}", f"{code == 4:d}")
    assert suite.find("testcase").get("name") == "kappa at least 0.6"


@pytest.mark.parametrize(
    ("get_label", "outcome"),
    [
        (lambda row, gold: gold, "pass"),
        (lambda row, gold: 6 - gold if row < 80 else gold, "fail"),
        (lambda row, gold: None if row < 80 else gold, "inconclusive"),
    ],
)
def test_score_default_needs_spearman_and_coverage(tmp_path, get_label, outcome):
    verdicts = [
        make_verdict(example, get_label(row, example.gold_label))
        for row, example in enumerate(SCORES)
    ]
    result = gate(write_rows(tmp_path / "v.jsonl", verdicts), SCORES, RUBRICS)
    assert get_outcomes(result) == {"spearman at least 0.7": outcome}


def test_constant_labels_are_inconclusive():
    rows = make_examples(400, fail_every=1)
    assert gate(make_judge_with_errors(8, rows), rows).outcome == "inconclusive"


def test_each_threshold_is_a_check_and_any_failure_fails():
    result = gate(
        make_judge_with_errors(40), ROWS, minimum={"correct.tpr": 0.97, "coverage": 1, "tnr": "0.8"}
    )
    assert get_outcomes(result) == {
        "tpr at least 0.97": "fail",
        "coverage at least 1": "pass",
        "tnr at least 0.8": "pass",
    }
    assert result.exit_code == 1


def test_mean_is_checked_only_on_request(tmp_path):
    rubrics = load_rubrics({name: {"kind": "pass_fail", "criteria": "Ok."} for name in "ab"})
    rows = [
        replace(example, item=replace(example.item, rubric=rubric))
        for rubric in rubrics.values()
        for example in ROWS
    ]
    make_report(rows, {"j": make_verdicts(rows, range(100))}).save(tmp_path)
    assert gate(tmp_path, minimum={"accuracy": 0.8}).outcome == "fail"
    checks = gate(tmp_path, minimum={"mean.accuracy": 0.8}).checks
    assert {check.rubric: check.outcome for check in checks} == {
        "mean": "pass",
        "a": "fail",
        "b": "pass",
    }


def test_report_on_training_rows_is_inconclusive(tmp_path):
    seen = TrainingDataHashes(rows={ROWS[0].item.row_hash})
    make_report(ROWS, {"tuned": JudgeResults(make_verdicts(ROWS), {}, training_hashes=seen)}).save(
        tmp_path
    )
    [check] = gate(tmp_path / "report.json").checks
    assert check.outcome == "inconclusive"
    assert "was trained on 1 of" in check.detail


def test_model_labels_are_noted(tmp_path):
    rows = [replace(row, label_source="model") for row in ROWS]
    make_report(rows, {"tuned": make_verdicts(rows)}).save(tmp_path)
    for result in (gate(tmp_path), gate(make_judge_with_errors(0), rows)):
        assert "model-labelled" in result.markdown()


@pytest.mark.parametrize("last_format", ["gate", "report", "verdicts"])
@pytest.mark.parametrize(("error_count", "outcome"), [(60, "pass"), (61, "pass"), (80, "fail")])
def test_last_run_on_same_rows_is_paired(tmp_path, last_format, error_count, outcome):
    last = tmp_path / {"gate": "last.json", "report": "last", "verdicts": "last.jsonl"}[last_format]
    if last_format == "gate":
        gate(make_judge_with_errors(60), ROWS, out=last)
    elif last_format == "report":
        bench(ROWS, RUBRICS, {"j": make_judge_with_errors(60)}, last)
    else:
        write_rows(last, make_verdicts(ROWS, range(60)))
    result = gate(make_judge_with_errors(error_count), ROWS, last=last)
    assert get_outcomes(result) == {"kappa no worse than the last run": outcome}


def test_last_run_on_other_rows_is_unpaired(tmp_path):
    gate(make_judge_with_errors(60), ROWS[:-2], out=tmp_path / "last.json")
    outcomes = [
        gate(make_judge_with_errors(count), ROWS, last=tmp_path / "last.json").outcome
        for count in (20, 80, 140)
    ]
    assert outcomes == ["pass", "inconclusive", "fail"]


def attach_manifest(judge, training_examples=()):
    """Give `judge` a manifest whose test metrics have 20 errors on ROWS."""
    judge.manifest = JudgeManifest(
        base="tiny",
        rubrics=RUBRICS,
        template=PromptTemplate(),
        max_tokens=64,
        seen=TrainingDataHashes(inputs={example.item.input_hash for example in training_examples}),
        metrics=make_report(ROWS, {"tuned": make_verdicts(ROWS, range(20))}).data["judges"][
            "tuned"
        ],
    )
    return judge


@pytest.mark.parametrize(("error_count", "outcome"), [(22, "pass"), (80, "fail")])
def test_drift_is_measured_against_manifest(error_count, outcome):
    result = gate(attach_manifest(make_judge_with_errors(error_count)), ROWS, drift=True)
    assert get_outcomes(result) == {"kappa no worse than the fit": outcome}


def test_drift_excludes_training_and_targeted_rows():
    targeted = [
        replace(example, item=replace(example.item, extra={"picked_as": "unsure"}))
        for example in ROWS[:80]
    ]
    judge = attach_manifest(make_judge_with_errors(80), training_examples=ROWS[-10:])
    result = gate(judge, [*targeted, *ROWS[80:]], drift=True)
    assert (result.outcome, len(judge.engine.requests), len(result.notes)) == ("pass", 310, 2)


def test_renamed_header_still_excludes_targeted_rows():
    targeted = [row.to_row() | {"Picked As": "unsure"} for row in ROWS[:200]]
    assert gate(make_judge_with_errors(200), [*targeted, *ROWS[200:]]).outcome == "pass"


def test_rubric_filter_judges_one_rubric_and_stays_paired(tmp_path):
    other = load_rubrics({"other": {"kind": "pass_fail", "criteria": "Ok."}})["other"]
    rows = [
        *ROWS,
        *(replace(example, item=replace(example.item, rubric=other)) for example in ROWS),
    ]
    full_path, partial_path, judge = (
        tmp_path / "full.json",
        tmp_path / "partial.json",
        make_judge_with_errors(61),
    )
    gate(make_judge_with_errors(60), rows, out=full_path)
    assert gate(judge, rows, rubric="correct", last=full_path, out=partial_path).outcome == "pass"
    assert len(judge.engine.requests) == len(ROWS)
    later = gate(make_judge_with_errors(61), rows, last=partial_path)
    assert [check.outcome for check in later.checks] == ["pass", "inconclusive"]


def make_system_run(fail_every):
    """Return gate arguments with a judge that passes 20% of the failures."""
    rows = make_examples(3000, fail_every)
    false_negatives = {row.item.id for row in rows[::5] if row.gold_label == "fail"}
    labels = {
        example.item.id: OPPOSITE_LABEL[example.gold_label]
        if example.item.id in false_negatives
        else example.gold_label
        for example in rows
    }
    judge = make_function_judge(lambda request: labels[request.item.id])
    return {"judge": judge, "golden": rows[:900], "items": [row.item for row in rows]}


def test_system_is_gated_on_corrected_rate():
    # Two thirds pass. The uncorrected rate is 73%.
    assert gate(**make_system_run(3), minimum={"rate": 0.71}).outcome == "fail"
    assert gate(**make_system_run(3), minimum={"rate": 0.6}).outcome == "pass"


def test_system_rate_is_compared_with_last_run(tmp_path):
    last = tmp_path / "last.json"
    gate(**make_system_run(4), minimum={"rate": 0.5}, out=last)
    assert [gate(**make_system_run(count), last=last).outcome for count in (6, 2)] == [
        "pass",
        "fail",
    ]


def test_each_choice_label_has_a_rate():
    labels = ("complies", "complies", "refuses", "partial")
    rows = [make_example(labels[row % 4], "stance", row) for row in range(400)]
    judge = make_function_judge(lambda request: labels[int(request.item.id) % 4])
    limits = {"rate:refuses": 0.4, "stance.rate:complies": 0.4}
    result = gate(judge, rows[:200], items=[row.item for row in rows], maximum=limits)
    assert list(get_outcomes(result).values()) == ["pass", "fail"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minimum": {"kapa": 0.5}}, "no metric 'kapa'"),
        ({"minimum": {"kappa": 70}}, "from -1 to 1"),
        ({"minimum": {"spearman": 0.7}}, "No rubric has the metric spearman"),
        ({"minimum": {"corect.kappa": 0.7}}, "No rubric has the metric corect.kappa"),
        ({"minimum": {"rate": 0.9}}, "Pass the run with --items"),
        ({"rubric": "corect"}, "no rubric 'corect'"),
        ({"drift": True}, "this judge has none"),
        ({"last": "missing.json"}, "Cannot read missing.json"),
        ({"margin": -1}, "--margin must be .* got -1"),
    ],
)
def test_invalid_options_are_rejected_before_judging(options, message):
    judge = make_judge_with_errors(0)
    with pytest.raises(InputError, match=message):
        gate(judge, ROWS, **options)
    assert not judge.engine.requests


@pytest.mark.parametrize("content", ["[]", "{}", "not json", '{"standing": {"rates": 1}}'])
def test_invalid_result_file_exits_2(cli, tmp_path, content):
    (tmp_path / "report.json").write_text(content)
    result = cli("gate", tmp_path)
    assert (result.code, "report.json" in result.err) == (2, True)


def test_gate_overwrites_only_gate_outputs(tmp_path):
    files = {name: tmp_path / f"{name}.json" for name in ("out", "junit", "summary")}
    for error_count in (0, 200):
        gate(make_judge_with_errors(error_count), ROWS, **files)
    assert json.loads(files["out"].read_text())["outcome"] == "fail"
    with pytest.raises(InputError, match="one of the inputs"):
        gate(make_judge_with_errors(0), ROWS, last=files["out"], out=files["out"])
    files["summary"].write_text("My notes")
    with pytest.raises(InputError, match="exists"):
        gate(make_judge_with_errors(0), ROWS, **files)
    assert files["summary"].read_text() == "My notes"
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a directory or a device"):
        gate(make_judge_with_errors(0), ROWS, summary=tmp_path / "pipe", overwrite=True)


def test_rubric_name_is_escaped_in_junit_and_markdown():
    name = '<u>"a" & ]]> | *b* \x1b'
    rubric = load_rubrics({name: {"kind": "pass_fail", "criteria": "Ok."}})[name]
    rows = [replace(row, item=replace(row.item, rubric=rubric)) for row in ROWS[:40]]
    result = gate(make_judge_with_errors(0), rows)
    case = ElementTree.fromstring(result.render_junit()).find("testsuite/testcase")
    assert case.get("classname") == name.replace("\x1b", "\ufffd")
    rendered = MarkdownIt().enable("table").render(result.markdown())
    assert "<td>&lt;u&gt;&quot;a&quot; &amp; ]]&gt; | *b* \ufffd</td>" in rendered
