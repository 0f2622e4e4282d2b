"""Fitted judges on a real vLLM server."""

import subprocess
import sys

import psutil
import pytest

from judge_core.errors import EngineError, InputError
from judge_serve import Judge
from judge_serve.judges.local import share_base_models
from judge_train import export, fit
from tests.core.modeling.families import FAMILIES, save_family_model
from tests.core.modeling.test_families import fit_and_export, get_pass_probs
from tests.fakes import RUBRICS
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows
from tests.real_vllm import SMALL_MODEL

ROWS = make_golden_rows(4, RUBRICS, first_group=500)
real = pytest.mark.real


def assert_matches_transformers(judge, spec, rows=ROWS, tolerance=0.05):
    expected = Judge.load(spec, RUBRICS, engine="transformers").run(rows)
    for actual, reference in zip(judge.run(rows), expected, strict=True):
        assert actual.probs == pytest.approx(reference.probs, abs=tolerance)


@real
def test_merged_weights_give_the_same_verdicts_and_feedback(vllm_command, tiny_judge):
    with Judge.load(tiny_judge, engine="vllm") as judge:
        assert_matches_transformers(judge, tiny_judge)
        for mode in ("after", "before"):
            good, bad = judge.run(ROWS[2:4], feedback=mode)
            assert (good.label, good.feedback) == ("pass", "good answer")
            assert (bad.label, bad.feedback) == ("fail", "bad answer")

        processes = psutil.Process(judge.local_engine.backend.server.process.pid).children(True)
        listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}
        processes[0].kill()
        with pytest.raises(EngineError, match="not answering"):
            judge.run(ROWS)
    assert not psutil.wait_procs(processes, timeout=30)[1]


@real
def test_an_adapter_is_served_beside_its_base(vllm_command, tiny_judge, tiny_base):
    tuned, base = (Judge.load(spec, RUBRICS, engine="vllm") for spec in (tiny_judge, tiny_base))
    share_base_models([tuned, base])
    with tuned, base:
        assert_matches_transformers(tuned, tiny_judge)
        assert_matches_transformers(base, tiny_base)


@real
def test_a_four_bit_fit_is_exported_and_served(vllm_command, tiny_base, tmp_path):
    config = FAST_FIT_CONFIG | {"epochs": 8, "quantize": True, "precision": "auto"}
    fit(make_golden_rows(), RUBRICS, tmp_path / "judge", base=tiny_base, config=config)
    rows = make_golden_rows(5, first_group=500)
    with Judge.load(export(tmp_path / "judge", tmp_path / "merged"), engine="vllm") as judge:
        assert [verdict.label for verdict in judge.run(rows)] == [row["label"] for row in rows]


@real
def test_an_attached_server_must_serve_the_judge(vllm_server, tmp_path):
    with Judge.load(SMALL_MODEL, RUBRICS, vllm_url=vllm_server.url) as judge:
        assert_matches_transformers(
            judge, SMALL_MODEL, make_golden_rows(1, RUBRICS), tolerance=0.08
        )
    config = {"method": "gradient", "epochs": 4, "top_layers": 4, "learning_rate": 0.003}
    fit(make_golden_rows(12), RUBRICS, tmp_path, base=SMALL_MODEL, config=config, folds=0)
    with pytest.raises(EngineError, match="the base model is answering"):
        Judge.load(tmp_path, vllm_url=vllm_server.url).start()


def test_the_server_exits_when_its_parent_is_killed(tmp_path, monkeypatch):
    fake_command = tmp_path / "vllm"
    fake_command.write_text("#!/bin/sh\nsleep 600 &\nwait\n")
    fake_command.chmod(0o755)
    monkeypatch.setenv("JUDGESMITH_VLLM", str(fake_command))
    script = "from judge_serve.engines.local.vllm_process import *; s = VllmServer([]); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        processes = []
        while len(processes) < 3 and parent.poll() is None:
            processes = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(processes) == 3
    assert not psutil.wait_procs(processes, timeout=30)[1]


@pytest.mark.parametrize("flag", ["--host=0.0.0.0", "--por", "--config"])
def test_arguments_that_could_open_the_server_are_refused(tiny_base, flag):
    with pytest.raises(InputError, match="could open"):
        Judge.load(tiny_base, vllm_args=[flag])


def test_a_missing_vllm_gives_the_install_command(tiny_base, monkeypatch):
    monkeypatch.setenv("JUDGESMITH_VLLM", "no-such-command")
    with pytest.raises(InputError, match="pip install vllm"):
        Judge.load(tiny_base, engine="vllm")


@real
def test_a_truncated_mixture_of_experts_is_served(vllm_command, tmp_path):
    base = save_family_model(tmp_path / "base", FAMILIES["qwen3_moe"])
    merged = fit_and_export(base, tmp_path, "solve")
    expected = get_pass_probs(merged, engine="transformers")
    assert get_pass_probs(merged, engine="vllm") == pytest.approx(expected, abs=0.01)
