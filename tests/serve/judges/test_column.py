import json

import pytest

from judge_core.datasets import read_examples
from judge_core.errors import InputError
from judge_eval import bench, gate
from judge_serve import Judge
from tests.fakes import RUBRICS, make_item


def get_labels(spec, extras, rubric="correct"):
    items = [make_item(rubric, id=index, extra=extra) for index, extra in enumerate(extras)]
    return [verdict.label for verdict in Judge.load(spec, RUBRICS).judge_all(items)]


def test_cells_are_labels_or_verdict_objects():
    cells = ["Pass", "", '{"probs": {"pass": 0.1, "fail": 0.9}}']
    assert get_labels("column:gpt", [{"gpt": cell} for cell in cells]) == ["pass", None, "fail"]


def test_expression_may_name_the_rubric():
    assert get_labels("column:gpt.{rubric}", [{"gpt": {"quality": 4}}], "quality") == [4]


def test_boolean_needs_a_label_map():
    with pytest.raises(InputError, match="column:gpt,1=pass,0=fail"):
        get_labels("column:gpt", [{"gpt": 1}])
    assert get_labels("column:gpt,1=fail,0=pass", [{"gpt": 1}, {"gpt": 0}]) == ["fail", "pass"]


def test_gold_label_column_cannot_be_the_judge():
    row = {"rubric": "correct", "input": "q", "response": "a", "verdict": "pass"}
    (example,) = read_examples([row], RUBRICS)
    with pytest.raises(InputError, match="matches nothing"):
        Judge.load("column:verdict", RUBRICS).judge_all([example.item])


def test_bench_scores_a_column(tmp_path):
    rows = [
        {"rubric": "correct", "input": f"q{n}", "response": "a", "verdict": "pass"}
        | {"human": "fail" if n % 4 == 0 else "pass"}
        for n in range(40)
    ]
    judges = {"gpt": "column:verdict"}
    bench(rows, rubrics=RUBRICS, judges=judges, out=tmp_path, columns={"label": "human"})
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["judges"]["gpt"]["correct"]["accuracy"]["value"] == 0.75


@pytest.mark.parametrize("selector", ["human", "review.correct"])
def test_selected_gold_label_column_cannot_be_the_judge(selector):
    rows = [
        {"rubric": "correct", "input": f"q{n}", "response": "a"}
        | {"human": label, "review": {"correct": label}}
        for n, label in enumerate(["pass", "fail"] * 20)
    ]
    spec = f"column:{selector}".replace("correct", "{rubric}")
    with pytest.raises(InputError, match="column of the gold labels"):
        gate(spec, rows, RUBRICS, columns={"label": selector})
    with pytest.raises(InputError, match="column of the gold labels"):
        bench(rows, RUBRICS, {"j": spec}, columns={"label": selector})
