"""`judge data critique` and `judge data label`."""

import json

import pytest

from judge_core.datasets import read_examples, write_table
from judge_core.errors import EngineError, InputError
from judge_serve.engines.base import EngineOutput
from judge_train.data.critiques import VERIFICATION_RUBRIC, CritiqueOutcome, critique
from judge_train.data.teacher import label_pool
from tests.conftest import ROOT
from tests.fake_apis import FakeApi
from tests.fakes import RUBRICS, FunctionEngine, make_example, make_function_judge, make_item

SAMPLE_DIRECTORY = ROOT / "data"
BATCH_SIZE = FunctionEngine.batch_size


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def make_writer(texts=None, rejection_probs=None):
    """Return a judge with feedback `texts` and verification results `rejection_probs`, by id."""

    def compute_output(request):
        if request.item.rubric == VERIFICATION_RUBRIC:
            probability = (rejection_probs or {}).get(request.item.id, 0)
            return [1 - probability, probability]
        return EngineOutput(feedback=(texts or {}).get(request.item.id, "It is apt."))

    return make_function_judge(compute_output)


def get_requested_labels(judge):
    return {r.item.id: r.explain for r in judge.engine.requests if r.explain is not None}


def test_verified_critiques_are_added_and_a_rerun_requests_the_rest(out):
    golden = [
        make_example("pass", id=0, feedback="Mine."),
        make_example({"x": 4, "y": 5}, "quality", 1),
        make_example(2, "quality", 2),
        make_example("A", "better", 3),
        make_example({"x": "pass", "y": "fail"}, id=4),
    ]
    judge = make_writer({"3": "Response 2 ist besser."}, {"1": 0.6, "2": 0.9, "3": 0.9})
    assert critique(golden, judge, out).outcomes[CritiqueOutcome.REJECTED] == 2
    assert get_requested_labels(judge) == {"1": 5, "2": 2, "3": "A"}
    [item] = [r.item for r in judge.engine.requests if r.item.id == "3" and not r.explain]
    assert "Response A is better" in item.input and item.response == "Response B ist besser."
    rows = read_examples(out, RUBRICS)
    assert [row.feedback for row in rows] == ["Mine.", "It is apt.", None, None, None]
    assert [row.feedback_source for row in rows[:2]] == ["human", "model"]
    assert [(row.votes, row.label_source) for row in rows] == [(e.votes, "human") for e in golden]

    out.write_text(out.read_text().replace("It is apt.", "Edited."))
    critique(golden, rerun_judge := make_writer(), out)
    assert sorted(get_requested_labels(rerun_judge)) == ["2", "3"]
    assert read_examples(out, RUBRICS)[1].feedback == "Edited."


def test_completed_batches_are_saved_on_error(out):
    golden = [make_example("pass", id=i) for i in range(3 * BATCH_SIZE)]

    def compute_output(_):
        if len(get_requested_labels(failing_judge)) > 2 * BATCH_SIZE:
            raise EngineError("gone")
        return EngineOutput(feedback="It is apt.")

    with pytest.raises(EngineError):
        critique(golden, failing_judge := make_function_judge(compute_output), out)
    critique(golden, rerun_judge := make_writer(), out)
    assert len(get_requested_labels(rerun_judge)) == BATCH_SIZE


def test_judge_without_any_feedback_raises(out):
    with pytest.raises(EngineError, match="no feedback"):
        critique(
            [make_example("pass")], make_function_judge(lambda _: EngineOutput(error="down")), out
        )


def test_inputs_and_unrelated_files_are_not_overwritten(out):
    write_table(out, [make_example("fail").to_row()])
    original = out.read_bytes()
    with pytest.raises(InputError, match="inputs"):
        critique(out, make_writer(), out, overwrite=True)
    with pytest.raises(InputError, match="--overwrite"):
        critique([make_example("pass")], make_writer(), out)
    with pytest.raises(InputError, match="--overwrite"):
        label_pool([make_item()], make_function_judge(lambda _: "pass"), out)
    assert out.read_bytes() == original
    critique([make_example("pass")], make_writer(), out, overwrite=True)
    assert read_examples(out, RUBRICS)[0].label == "pass"


def test_recorded_feedback_is_used_only_where_the_verdict_matches(cli, tmp_path, out):
    golden, recorded = tmp_path / "golden.jsonl", tmp_path / "recorded.jsonl"
    cases = [
        (make_example("B", "better", 1), "B", "Response 2 is shorter."),
        (make_example("B", "better", 2), "A", "Response 1 is shorter."),
        (make_example({"x": 4, "y": 4, "z": 5}, "quality", 3), 4, "It is clear. [RESULT] 4"),
        (make_example(2, "quality", 4), None, "It is thin."),
    ]
    write_table(golden, [example.to_row(inline_rubric=True) for example, _, _ in cases])
    write_table(recorded, [{"id": e.item.id, "label": v, "feedback": text} for e, v, text in cases])
    assert cli("data", "critique", golden, "--judge", recorded, "--out", out).code == 0
    critiques = [example.feedback for example in read_examples(out, {})]
    assert critiques == ["Response B is shorter.", None, "It is clear.", None]
    write_table(recorded, [{"id": "elsewhere", "label": "A", "feedback": "Response 1 is apt."}])
    result = cli("data", "critique", golden, "--judge", recorded, "--out", tmp_path / "o.jsonl")
    assert result.code == 2 and "No recorded verdict" in result.err


def test_teacher_rows_are_marked_and_failures_are_retried(out):
    pool = [make_item(id=i, extra={"topic": "t"}) for i in range(3)]
    output = EngineOutput(label="fail", feedback="It is off. [RESULT] fail")
    flaky_judge = make_function_judge(
        lambda r: EngineOutput(error="busy") if r.item.id == "1" else output
    )
    assert label_pool(pool, flaky_judge, out, feedback="after").rows == 2
    label_pool(pool, rerun_judge := make_function_judge(lambda _: output), out, feedback="after")
    assert [request.item.id for request in rerun_judge.engine.requests] == ["1"]
    rows = read_examples(out, RUBRICS)
    assert [row.item for row in rows] == pool
    metadata = {
        (r.label_source, r.feedback_source, r.feedback, r.item.extra["topic"]) for r in rows
    }
    assert metadata == {("model", "model", "It is off.", "t")}
    with pytest.raises(InputError, match="--overwrite"):
        label_pool(pool, make_function_judge(lambda _: output, name="other"), out, feedback="after")


def test_teacher_without_any_label_raises(out):
    with pytest.raises(EngineError, match="busy"):
        label_pool([make_item()], make_function_judge(lambda _: EngineOutput(error="busy")), out)
    assert not out.exists()


def test_label_command(cli, tmp_path, out):
    recorded = tmp_path / "recorded.jsonl"
    write_table(recorded, [{"id": "item-04", "label": "fail"}])
    arguments = ("--rubrics", SAMPLE_DIRECTORY / "rubrics.yaml", "--judge", recorded, "--out", out)
    assert cli("data", "label", SAMPLE_DIRECTORY / "items.jsonl", *arguments).code == 0
    row = json.loads(out.read_text())
    assert (row["id"], row["label"], row["label_source"]) == ("item-04", "fail", "model")


def test_api_calls_are_not_repeated_on_a_rerun(cli, monkeypatch, tmp_path, out):
    golden = tmp_path / "golden.jsonl"
    write_table(golden, [make_example("fail", id=i).to_row(inline_rubric=True) for i in range(3)])
    with FakeApi(lambda _: "It names the wrong city.") as api:
        api.patch_environment(monkeypatch)
        for _ in range(2):
            assert cli("data", "critique", golden, "--judge", "openai:m", "--out", out).code == 0
    assert len(api.requests) == 3 + 1  # The three equal critiques share one verification call.
    assert {row.feedback for row in read_examples(out, {})} == {"It names the wrong city."}


@pytest.mark.parametrize(("command", "call_count"), [("critique", 6), ("label", 3)])
def test_api_cost_is_estimated_for_pending_rows(
    cli, monkeypatch, tmp_path, out, command, call_count
):
    golden = tmp_path / "golden.jsonl"
    rows = [make_example("fail", id=index, response=f"Reply {index}.") for index in range(3)]
    write_table(golden, [row.to_row(inline_rubric=True) for row in rows])
    with FakeApi() as api:
        api.patch_environment(monkeypatch)
        first, rerun = (
            cli("data", command, golden, "--judge=openai:m", "--out", out) for _ in range(2)
        )
    assert f"Up to {call_count} API calls" in first.err and len(api.requests) <= call_count
    assert (rerun.code, "API call" in rerun.err) == (0, False)


def test_generated_critique_keeps_every_sentence(out):
    text = "It wrongly says the hotel is rated 5 stars. I agree that it is polite."
    critique([make_example(1, "quality")], make_writer({"1": text}), out)
    assert read_examples(out, RUBRICS)[0].feedback == text


def test_encoding_is_passed_to_the_reader(tmp_path):
    path = tmp_path / "golden.csv"
    path.write_bytes("rubric,input,response,label\ncorrect,Где?,Здесь.,pass\n".encode("cp1251"))
    teacher = make_function_judge(lambda _: "pass")
    for summary in (
        critique(path, make_writer(), tmp_path / "a.jsonl", encoding="cp1251"),
        label_pool(path, teacher, tmp_path / "b.jsonl", encoding="cp1251"),
    ):
        assert read_examples(summary.path, RUBRICS)[0].item.response == "Здесь."
