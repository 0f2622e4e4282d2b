"""`judge fit --unlabeled POOL --teacher JUDGE`."""

import json
import logging
from dataclasses import replace

import pytest

from judge_core.errors import EngineError, InputError
from judge_core.manifest import TrainingDataHashes
from judge_serve.engines.base import EngineOutput
from judge_train import fit
from judge_train.config import load_config
from judge_train.data.distillation import add_teacher_rows, distill_teacher, select_pool_items
from judge_train.data.label_correction import TEACHER_LABEL_KEY, correct_teacher_labels
from judge_train.data.splits import split_dataset
from tests.fake_apis import FakeApi
from tests.fakes import RUBRICS, make_example, make_function_judge, make_item
from tests.golden_sets import make_golden_rows, write_fit_inputs, write_rows


def make_human_row(label, teacher_label, rubric="correct", id=0):
    return make_example(label, rubric, id, extra={TEACHER_LABEL_KEY: teacher_label})


def make_teacher_row(label, rubric="correct", id="pool"):
    row = make_human_row(label, label, rubric, id)
    return replace(row, label_source="model", feedback="The teacher's reasons.")


def correct_row(teacher_label, human_and_teacher_labels, rubric="correct"):
    human_rows = [make_human_row(*labels, rubric) for labels in human_and_teacher_labels]
    *rows, corrected = correct_teacher_labels(
        [*human_rows, make_teacher_row(teacher_label, rubric)]
    )
    assert rows == human_rows and corrected.label_source == "model"
    return corrected


def test_lenient_teacher_gets_soft_labels():
    labels = [("pass", "pass"), ("fail", "pass")] * 4 + [("fail", "fail")]
    assert correct_row("pass", labels).target_probs == [0.6, 0.4]
    assert correct_row("pass", labels).feedback
    assert correct_row("fail", labels).target_probs == [0, 1]


def test_changed_label_loses_its_critique():
    row = correct_row("partial", [("complies", "partial")] * 8, "stance")
    assert (row.gold_label, row.feedback) == ("complies", None)


def test_pair_correction_is_symmetric():
    labels = [("tie", "A")] * 2
    assert correct_row("A", labels, "better").target_probs == [0.5, 0, 0.5]
    assert correct_row("B", labels, "better").target_probs == [0, 0.5, 0.5]


def test_score_offset_and_scale_are_corrected():
    labels = [(1, 3), (3, 4), (5, 5)] * 50
    scores = [correct_row(score, labels, "quality").gold_label for score in (1, 3, 4, 5)]
    assert scores == pytest.approx([1, 1, 3, 5], abs=0.05)


def test_rows_from_other_sources_are_not_corrected():
    rows = [make_human_row("fail", "pass"), replace(make_example("pass"), label_source="model")]
    assert correct_teacher_labels(rows) == rows


def test_held_out_labels_do_not_enter_the_correction():
    human_rows = [make_human_row("fail", "pass", id=index) for index in range(20)]
    rows = [*human_rows, make_teacher_row("pass")]
    for fold in split_dataset(rows, None, 2, TrainingDataHashes(), load_config(None)):
        assert {row.label_source for row in fold.calibration + fold.test} == {"human"}
        [corrected] = [row for row in fold.train if row.label_source == "model"]
        assert corrected.target_probs[0] == pytest.approx(2 / (len(fold.train) + 1), abs=0.025)


def test_pool_excludes_labelled_duplicate_and_test_rows(caplog):
    pool = [
        make_item(id="copy", input="question 1"),
        make_item(id=1, input="new"),
        make_item(id="duplicate", input="new"),
        make_item(id="leak", input="question 2", response="another"),
        make_item("quality", id=3),
    ]
    [item] = select_pool_items(pool, [make_example("pass")], [make_example("pass", id=2)], 10)
    assert item.input == "new" and item.id.startswith("1-")
    assert "2 already labelled" in caplog.text and "1 on test inputs" in caplog.text


def test_pool_is_capped_independently_of_its_order(caplog):
    pool, golden = [make_item(id=index) for index in range(2, 30)], [make_example("pass")]
    items = select_pool_items(pool, golden, [], 5)
    assert len(items) == 5 and items == select_pool_items(pool[::-1], golden, [], 5)
    assert "23 over --max-unlabeled 5" in caplog.text


def test_human_labels_are_required():
    with pytest.raises(InputError, match="human labels"):
        select_pool_items([make_item(id=2)], [make_teacher_row("pass")], [], 5)


def test_human_labels_and_critiques_take_precedence():
    def compute_output(request):
        return EngineOutput(label="pass", feedback=f"Supports {request.explain or 'pass'}.")

    golden = [
        make_example("pass", id=1),
        make_example("fail", id=2),
        make_example("fail", id=3, feedback="Mine."),
    ]
    rows = add_teacher_rows(golden, [make_item(id=4)], make_function_judge(compute_output), True)
    assert [(row.label, row.label_source, row.feedback) for row in rows] == [
        ("pass", "human", "Supports pass."),
        ("fail", "human", "Supports fail."),
        ("fail", "human", "Mine."),
        ("pass", "model", "Supports pass."),
    ]


def test_teacher_that_fails_on_the_whole_pool_raises():
    teacher = make_function_judge(lambda _: EngineOutput(error="busy"))
    with pytest.raises(EngineError, match="busy"):
        add_teacher_rows([make_example("pass")], [make_item(id=2)], teacher, False)


def test_api_cost_is_previewed_capped_and_paid_once(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    teacher = tmp_path / "teacher.yaml"
    teacher.write_text("endpoint: {provider: openai, model: m, prices: {input: 1, output: 1}}")
    config = load_config({"feedback_weight": 0})
    arguments = teacher, [make_example("pass")], [make_item(id=2)], RUBRICS, config
    with FakeApi() as api:
        api.patch_environment(monkeypatch)
        with pytest.raises(EngineError, match="spending cap"):
            distill_teacher(*arguments, {"max_cost": 1e-9})
        assert "Up to 2 API calls" in caplog.text and not api.requests
        rows, options = distill_teacher(*arguments, {"max_cost": 1})
        assert len(rows) == 2 and 0.9 < options["max_cost"] < 1
        assert distill_teacher(*arguments, {"max_cost": 1})[0] == rows
    assert len(api.requests) == 2


def test_small_golden_set_is_refused_before_the_teacher_is_called(tmp_path):
    teacher, pool = make_function_judge(lambda _: "pass"), make_golden_rows(20, first_group=100)
    with pytest.raises(InputError, match="too few groups"):
        fit(make_golden_rows(3), RUBRICS, tmp_path, unlabeled=pool, teacher=teacher)
    assert not teacher.engine.requests
    with pytest.raises(InputError, match="--teacher"):
        fit(make_golden_rows(), RUBRICS, tmp_path, unlabeled=pool)


def test_fit_trains_on_the_pool_and_tests_on_human_labels(cli, tmp_path, tiny_base):
    golden, pool = make_golden_rows(15), make_golden_rows(30, first_group=100)
    verdicts = [{"id": row["id"], "label": row["label"]} for row in golden + pool]
    result = cli(
        *write_fit_inputs(tmp_path, tiny_base, golden, method="solve"),
        *("--unlabeled", write_rows(tmp_path / "pool.jsonl", pool), "--folds", "3"),
        *("--teacher", write_rows(tmp_path / "teacher.jsonl", verdicts), "--out", tmp_path / "out"),
    )
    assert result.code == 0, result.err
    manifest_path = tmp_path / "out" / "judge.json"
    assert sum(json.loads(manifest_path.read_text())["training"]["rows"].values()) == 90
    lines = (manifest_path.parent / "verdicts" / "tuned.jsonl").read_text().splitlines()
    assert {json.loads(line)["id"] for line in lines} == {row["id"] for row in golden}
