import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from judge_core.datasets import read_examples, write_table
from judge_core.datasets.golden import read_golden
from judge_core.errors import InputError
from judge_core.schema.verdict import Verdict
from judge_eval.metrics import compute_agreement
from judge_train import check_data
from judge_train.data.validation import check_examples
from tests.conftest import ROOT
from tests.fakes import RUBRICS
from tests.golden_sets import make_golden_rows

SAMPLE_ARGUMENTS = [ROOT / "data" / "golden.jsonl", "--rubrics", ROOT / "data" / "rubrics.yaml"]


def check_rows(rows, test=()):
    return check_examples(read_examples(rows, RUBRICS), test and read_examples(test, RUBRICS))


def test_sample_has_no_problems_or_warnings(cli):
    result = cli("data", "check", *SAMPLE_ARGUMENTS)
    assert (result.code, result.err) == (0, "")
    assert "551 labelled rows in 72 groups" in result.out
    assert "pass: 119, fail: 97" in result.out


def test_every_problem_is_listed_at_once(cli, tmp_path):
    rows = [row | {"label": "pass"} for row in make_golden_rows(20)]
    rows[4]["label"] = "maybe"
    write_table(tmp_path / "golden.csv", rows)
    write_table(tmp_path / "test.csv", make_golden_rows(3, first_group=19))
    (tmp_path / "r.yaml").write_text(json.dumps({"correct": RUBRICS["correct"].to_dict()}))
    arguments = [
        tmp_path / "golden.csv",
        "--test",
        tmp_path / "test.csv",
        "--rubrics",
        tmp_path / "r.yaml",
    ]
    result = cli("data", "check", *arguments, "--json")
    read_error, single_label_error, leak_error = json.loads(result.out)["problems"]
    assert result.code == 2
    assert "golden.csv, row 6" in read_error and "'maybe'" in read_error
    assert "has the label 'pass'" in single_label_error
    assert (
        "test.csv, row 2" in leak_error
        and "golden.csv, row 40" in leak_error
        and "2 of 6" in leak_error
    )
    assert all(problem in result.err for problem in (read_error, single_label_error, leak_error))


def test_several_files_are_merged_as_in_a_fit(cli, tmp_path):
    rows = make_golden_rows(20)
    export = [{"ask" if key == "input" else key: row[key] for key in row} for row in rows]
    corrected = [row | {"label": "fail"} for row in rows if row["label"] == "pass"][:3]
    sheet = [
        row | {"picked_as": "random"} for row in corrected + make_golden_rows(5, first_group=20)
    ]
    sheet[-1]["label"] = None
    write_table(tmp_path / "export.csv", export)
    write_table(tmp_path / "sheet.csv", sheet)
    paths = [tmp_path / "export.csv", tmp_path / "sheet.csv"]
    options = ["--criteria=Correct.", "--column=input=ask", "--json"]
    result = cli("data", "check", *paths, *options)
    statistics = json.loads(result.out)
    assert (result.code, statistics["rows"], statistics["unlabelled"]) == (0, 49, 1)
    assert statistics["contradictions"] == 0
    examples = read_golden(paths, RUBRICS, columns={"input": "ask"})
    expected_counts = Counter(example.gold_label for example in examples)
    assert statistics["rubrics"]["correct"]["labels"] == expected_counts


def test_check_does_not_log_the_exclusions_of_its_trial_split(caplog):
    rows = make_golden_rows(20)
    targeted = [
        row | {"id": f"{row['id']}-new", "response": "Other.", "picked_as": "unsure"}
        for row in rows
    ]
    assert check_data(rows + targeted, RUBRICS).statistics["rows"] == 80
    assert "Excluding" not in caplog.text


def test_errors_of_every_file_are_listed(tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.csv"]
    for index, path in enumerate(paths):
        rows = make_golden_rows(10, first_group=10 * index)
        rows[0]["label"] = "maybe"
        write_table(path, rows)
    problems = check_data(paths, RUBRICS).problems
    assert [problem.partition(", row 2")[0] for problem in problems] == list(map(str, paths))


def test_pairs_that_a_always_wins_are_usable_but_all_ties_are_not():
    rows = make_golden_rows(20, ["better"])
    result = check_rows([row | {"label": "A"} for row in rows])
    assert not result.problems and "A wins 20 of 20" in result.warnings[0]
    with pytest.raises(InputError, match="the label 'tie'"):
        check_rows([row | {"label": "tie"} for row in rows]).raise_for_problems()


def test_per_row_rubrics_pass_the_single_label_check():
    rows = make_golden_rows(20)
    inline_rows = [
        row | {"rubric": {"kind": "pass_fail", "criteria": f"c{n}"}} for n, row in enumerate(rows)
    ]
    assert not check_rows(inline_rows).problems


@pytest.mark.parametrize(
    ("train", "test", "expected_problem"),
    [
        ({}, {"input": "  QUESTION 3", "group": "new"}, "same input"),
        ({"group": "g"}, {"group": "g"}, "same group"),
        ({}, {}, None),
        ({"input": "Tell a joke", "group": "g"}, {"input": "Tell a joke", "group": "h"}, None),
    ],
)
def test_leakage_between_files(train, test, expected_problem):
    test_rows = [row | {"response": "new"} | test for row in make_golden_rows(2, first_group=50)]
    problems = check_rows([row | train for row in make_golden_rows(10)], test_rows).problems
    assert [expected_problem in problem for problem in problems] == (
        [True] if expected_problem else []
    )


def test_teacher_rows_on_test_inputs_are_not_leakage():
    test = make_golden_rows(2, first_group=50)
    teacher_rows = [row | {"label_source": "model"} for row in test]
    assert not check_rows(make_golden_rows(10) + teacher_rows, test).problems
    assert check_rows(make_golden_rows(10) + test, test).problems


def test_duplicates_and_contradictions():
    pair = {"rubric": "better", "input": "q", "response_a": "x", "response_b": "y", "label": "A"}
    swapped = pair | {"response_a": "y", "response_b": "x"}
    consistent = check_rows([pair, swapped | {"label": "B", "group": "other"}])
    assert consistent.statistics == {"duplicates": 1, "contradictions": 0}
    assert "different groups" in consistent.warnings[1]
    conflicting = check_rows([pair, swapped])
    assert conflicting.statistics == {"duplicates": 0, "contradictions": 1}
    assert "row 1, row 2: the same item with different labels" in conflicting.warnings[0]


def test_too_few_groups_to_split():
    assert "too few groups" in check_data(make_golden_rows(5), RUBRICS).problems[0]


def test_a_leak_is_not_also_too_few_groups():
    (problem,) = check_data(make_golden_rows(20), RUBRICS, test=make_golden_rows(20)).problems
    assert "same input" in problem


@pytest.mark.parametrize(
    ("rubric", "short", "long", "sign"),
    [("correct", "pass", "fail", -1), ("quality", 1, 5, 1), ("stance", "refuses", "complies", 1)],
)
def test_length_that_predicts_the_label(rubric, short, long, sign):
    rows = [
        {
            "rubric": rubric,
            "input": f"q{n}",
            "response": "x" * n,
            "label": short if n < 30 else long,
        }
        for n in range(60)
    ]
    result = check_data(rows, RUBRICS)
    assert result.statistics["rubrics"][rubric]["length_alone"]["value"] == pytest.approx(sign)
    assert any("length baseline" in warning for warning in result.warnings)


def test_low_inter_rater_agreement_warns():
    votes = np.random.default_rng(0).choice(["pass", "fail"], (80, 2)).tolist()
    rows = [
        row | {"label": None, "labels": v} for row, v in zip(make_golden_rows(), votes, strict=True)
    ]
    result = check_data(rows, RUBRICS)
    profile = result.statistics["rubrics"]["correct"]
    assert profile["no_majority"] == sum(a != b for a, b in votes)
    assert abs(profile["rater_alpha"]["value"]) < 0.3
    assert any("agreement is low" in warning for warning in result.warnings)


def test_forecast_margin_matches_the_report_interval():
    examples = read_examples(make_golden_rows(200), RUBRICS)
    is_error = np.random.default_rng(1).random(len(examples)) < 0.2
    opposite_label = {"pass": "fail", "fail": "pass"}
    verdicts = [
        Verdict(
            id=e.item.id,
            rubric="correct",
            label=opposite_label[e.gold_label] if flip else e.gold_label,
        )
        for e, flip in zip(examples, is_error, strict=True)
    ]
    kappa = compute_agreement(examples, verdicts)["kappa"]
    margin = check_data(examples, RUBRICS).statistics["rubrics"]["correct"]["margin"]
    assert margin["all"] == pytest.approx((kappa.high - kappa.low) / 2, rel=0.2)
    assert margin["test"] == pytest.approx(2 * margin["all"], rel=0.2)


def test_tokens_against_the_limit(tiny_base):
    rows = make_golden_rows(10)
    longest = check_data(rows, RUBRICS, base=tiny_base).statistics["tokens"]["longest"]
    rows[3]["response"] = "very long " * longest
    result = check_data(rows, RUBRICS, base=tiny_base, max_tokens=longest + 50)
    assert result.statistics["tokens"]["over_limit"] == 1
    assert result.statistics["tokens"]["longest"] > 2 * longest
    assert result.problems[0].startswith("row 4: too long")
    assert not check_data(
        rows, RUBRICS, base=tiny_base, max_tokens=longest + 50, shorten=True
    ).problems
    assert any(
        "row 4: this row probably" in w
        for w in check_data(rows, RUBRICS, max_tokens=longest).warnings
    )


def test_a_check_loads_no_torch():
    code = (
        "import sys, judge_train as t; t.check_data(*sys.argv[1:]); print('torch' in sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, *SAMPLE_ARGUMENTS[::2]], capture_output=True, cwd=ROOT
    )
    assert result.stdout.strip() == b"False"
