"""`judge doctor`"""

import pytest

from judge_serve.engines.local.transformers_backend import TransformersBackend


def test_doctor_passes_without_vllm(cli, monkeypatch):
    monkeypatch.setenv("JUDGESMITH_VLLM", "no-such-command")
    result = cli("doctor")
    assert result.code == 0, result.out
    for text in ("torch 2.", "GB available", "Transformers engine: OK", "vLLM engine: skipped"):
        assert text in result.out


def test_doctor_reports_wrong_probabilities_and_a_failed_server(cli, monkeypatch):
    monkeypatch.setenv("JUDGESMITH_VLLM", "false")
    monkeypatch.setattr(TransformersBackend, "compute_label_probs", lambda *_: [[0.5, 0.5]] * 8)
    result = cli("doctor")
    assert result.code == 3
    assert "differ from the reference" in result.out
    assert "vLLM did not start" in result.out


def test_a_server_that_outlives_its_engine_fails_at_once(cli, monkeypatch, tmp_path):
    command, finished_path = tmp_path / "vllm", tmp_path / "finished"
    command.write_text(
        '#!/bin/sh\n[ "$1" = serve ] || exit 0\n'
        "echo '(APIServer pid=1) ERROR vllm.v1.engine.exceptions.EngineDeadError'\n"
        f"sleep 30\ntouch '{finished_path}'\n"
    )
    command.chmod(0o755)
    monkeypatch.setenv("JUDGESMITH_VLLM", str(command))
    result = cli("doctor")
    assert "vLLM did not start" in result.out
    assert "EngineDeadError" in result.out
    assert not finished_path.exists()


@pytest.mark.real
def test_doctor_completes_a_vllm_round_trip(cli, vllm_command):
    assert "vLLM engine: OK" in cli("doctor").out
