import json
import subprocess
import sys
from dataclasses import replace

import pytest

from judge_eval import bench
from judge_serve import InputError, Judge
from judge_serve.judges.cascade import Cascade
from tests.eval.factories import (
    make_examples,
    make_report,
    make_verdict,
    make_verdicts,
    write_golden,
    write_rows,
)
from tests.fake_apis import INPUT_TOKENS, OUTPUT_TOKENS, FakeApi
from tests.fakes import RUBRICS, make_example, make_function_judge

ROWS = make_examples(40)


@pytest.fixture
def arguments(tmp_path):
    recorded = write_rows(tmp_path / "old.jsonl", make_verdicts(ROWS, range(4)))
    return ["bench", *write_golden(tmp_path, ROWS), "--judge", f"old={recorded}"]


def test_command_prints_comparisons_and_writes_three_files(cli, arguments, tmp_path):
    result = cli(*arguments, "--out", tmp_path / "out")
    assert result.code == 0
    assert "old is better than the majority-class baseline." in result.out
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"report.json", "report.html", "report.md"}
    metrics = json.loads((tmp_path / "out" / "report.json").read_text())["judges"]["old"]["correct"]
    assert (metrics["rows"], metrics["groups"], metrics["accuracy"]["value"]) == (40, 40, 0.9)
    assert metrics["accuracy"]["low"] < 0.9 < metrics["accuracy"]["high"]


def test_saved_verdicts_are_benched_and_gated_without_torch(arguments, tmp_path):
    commands = [[*arguments, "--out", tmp_path], ["gate", tmp_path, "--min", "accuracy=0.5"]]
    code = f"""
import sys
from judge_cli.main import app
codes = [app(command, standalone_mode=False) for command in {[list(map(str, c)) for c in commands]}]
print(codes, {{"torch", "transformers", "openai", "anthropic"}} & set(sys.modules))
"""
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert process.stdout.endswith("[None, 0] set()\n")


def test_api_judge_is_called_once_and_its_cost_is_saved(tmp_path, monkeypatch):
    calls, rows = [], ROWS[:6]
    with FakeApi(lambda request: calls.append(request) or "pass") as api:
        api.patch_environment(monkeypatch)
        judges = {"api": api.write_endpoint_file(tmp_path, prices={"input": 1, "output": 2})}
        first, rerun = (bench(rows, RUBRICS, judges, tmp_path / "out").data for _ in range(2))
    saved = bench(rows, RUBRICS, {"api": tmp_path / "out" / "verdicts" / "api.jsonl"}).data
    assert len(calls) == len(rows)
    assert first["judges"] == rerun["judges"] == saved["judges"]
    for data in (first, saved):
        cost = data["about"]["api"]["per_1000"]["cost"]
        assert cost == pytest.approx((INPUT_TOKENS + 2 * OUTPUT_TOKENS) / 1000)
    assert first["disagreements"]["rows"][0]["judges"]["api"]["feedback"]


def test_new_column_reuses_verdicts_and_is_not_saved(tmp_path):
    judge = make_function_judge(lambda request: "pass")
    sliced = [replace(e, item=replace(e.item, system="s", extra={"team": "x"})) for e in ROWS]
    for rows in (sliced, ROWS):
        bench(rows, RUBRICS, {"j": judge}, tmp_path)
    assert len(judge.engine.requests) == len(ROWS)
    assert "team" not in (tmp_path / "verdicts" / "j.jsonl").read_text()


def test_invalid_recording_fails_before_inference(tmp_path):
    live = make_function_judge(lambda request: "pass")
    bad = write_rows(tmp_path / "bad.jsonl", [make_verdict(ROWS[0], "maybe")])
    with pytest.raises(ValueError, match="'maybe' is not a label"):
        bench(ROWS, RUBRICS, {"live": live, "bad": bad}, tmp_path / "out")
    assert not live.engine.requests


def test_another_report_or_a_fitted_judge_is_not_overwritten(cli, arguments, tmp_path):
    out = tmp_path / "out"
    bench(ROWS[:20], RUBRICS, {"old": tmp_path / "old.jsonl"}, out)
    before = (out / "report.json").read_text()
    result = cli(*arguments, "--out", out)
    assert (result.code, (out / "report.json").read_text()) == (2, before)
    assert cli(*arguments, "--out", out, "--overwrite").code == 0
    (out / "judge.json").write_text("{}")
    assert "is a fitted judge" in cli(*arguments, "--out", out, "--overwrite").err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--judge", "nameless.jsonl"], "takes NAME=VALUE"),
        (["--judge", "gone=gone.jsonl"], "gone.jsonl does not exist"),
        (["--subject", "new"], "the judges are old"),
        (["--margin", "10"], "margin"),
        (["--token-prices", "old=3"], "NAME=INPUT,OUTPUT"),
        (["--token-prices", "new=3,15"], "not one of the judges"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(cli, arguments, tmp_path, extra, message):
    result = cli(*arguments, *extra, "--out", tmp_path / "out")
    assert (result.code, message in result.err) == (2, True), result.err
    assert not (tmp_path / "out").exists()


def test_judge_names_map_to_distinct_files_in_the_directory(tmp_path):
    judges = {name: make_function_judge(lambda request: "pass") for name in ("../up", "UP", "up")}
    bench(ROWS[:4], RUBRICS, judges, tmp_path / "out")
    assert [path.parent.name for path in tmp_path.rglob("*.jsonl")] == ["verdicts"] * 3


def test_report_shows_raw_order_agreement():
    rows = [make_example("AB"[row % 2], "better", row) for row in range(20)]
    position_biased = make_function_judge(lambda request: [0.8, 0.1, 0.1])
    metrics = bench(rows, RUBRICS, {"j": position_biased}).data["judges"]["j"]["better"]
    assert (metrics["order_agreement"]["value"], metrics["accuracy"]["value"]) == (0, 0)


def test_cascade_has_an_escalation_curve(tmp_path):
    def predict_probs(request):
        row = int(request.item.id)
        probability = 0.4 if row < 10 else 0.99  # Of the gold label.
        return [probability, 1 - probability] if row % 2 else [1 - probability, probability]

    second = Judge.load(write_rows(tmp_path / "second.jsonl", make_verdicts(ROWS)), RUBRICS)
    report = bench(ROWS, RUBRICS, {"c": Cascade(make_function_judge(predict_probs), second, 0.9)})
    curve = report.data["diagnostics"]["correct"]["judges"]["c"]["by_calls"]
    assert [curve[0], curve[-1]] == [{"calls": 0, "value": 0.75}, {"calls": 0.25, "value": 1}]
    assert "Agreement against frontier calls" in report.render_html()
    assert report.data["about"]["c"]["per_1000"]["seconds"] is None


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("pass", "j passes every row and catches no failure (0 of 20)."),
        ("fail", "j fails every row and accepts no passing response (0 of 20)."),
        (None, "j gave no verdict on any of the 40 rows."),
    ],
)
def test_degenerate_judge_is_named_and_not_compared(cli, tmp_path, label, expected):
    verdicts = [make_verdict(row, label, error=None if label else "timeout") for row in ROWS]
    recorded = write_rows(tmp_path / "j.jsonl", verdicts)
    out = tmp_path / "out"
    result = cli("bench", *write_golden(tmp_path, ROWS), "--judge", f"j={recorded}", "--out", out)
    assert expected in result.out
    assert "distinguishable" not in result.out
    assert "more test rows" not in result.out
    kappa = json.loads((out / "report.json").read_text())["judges"]["j"]["correct"]["kappa"]
    assert kappa["value"] == (0 if label else None)


def test_judge_without_verdicts_has_an_unknown_comparison():
    judges = {"tuned": make_verdicts(ROWS), "broken": []}
    assert make_report(ROWS, judges).data["answer"][0]["outcome"] == "unknown"


def test_input_in_the_output_directory_is_never_overwritten(tmp_path):
    golden, *rubrics = write_golden(tmp_path, ROWS)
    (tmp_path / "verdicts").mkdir()
    golden = golden.rename(tmp_path / "verdicts" / "j.jsonl")
    content = golden.read_bytes()
    judges = {"j": make_function_judge(lambda request: "pass")}
    with pytest.raises(InputError, match="one of the inputs"):
        bench(golden, rubrics[1], judges, tmp_path / "missing" / "..", overwrite=True)
    assert golden.read_bytes() == content
