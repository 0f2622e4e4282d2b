import os
import runpy
import subprocess
import sys

import pytest

from judge_serve import load_rubrics
from tests.conftest import ROOT
from tests.fakes import make_function_judge
from tests.serving import run_server

RUBRICS = load_rubrics(ROOT / "data" / "rubrics.yaml")


def test_the_pytest_example_follows_the_verdicts():
    judge = make_function_judge(lambda r: "pass" if "lamp" in r.item.input else "fail", RUBRICS)
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "examples/test_replies.py"]
    with run_server(judge) as client:
        env = os.environ | {"JUDGE": client.url, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert "1 failed, 1 passed" in run.stdout


@pytest.mark.parametrize(("label", "accuracy"), [("pass", 1), ("fail", 0)])
def test_the_inspect_example_scores_by_the_verdict(tmp_path, monkeypatch, label, accuracy):
    import inspect_ai
    from inspect_ai.model import ModelOutput, ModelUsage, get_model

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    example = runpy.run_path(str(ROOT / "examples" / "inspect_scorer.py"))
    output = ModelOutput.from_content("mock", "A month.")
    output.usage = ModelUsage()  # Otherwise Inspect downloads a tokenizer to count with.
    model = get_model("mockllm/model", custom_outputs=[output])
    judge = make_function_judge(lambda _: label, RUBRICS)
    with run_server(judge) as client:
        task = example["returns_policy"](client.url)
        [log] = inspect_ai.eval(task, model=model, log_dir=str(tmp_path), display="none")
    assert log.results.scores[0].metrics["accuracy"].value == accuracy
    item = judge.engine.requests[0].item
    assert (item.response, item.reference) == ("A month.", ("30 days.",))
