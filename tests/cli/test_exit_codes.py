import pytest


@pytest.mark.parametrize("error", [KeyError("a defect"), EOFError()])
def test_an_unexpected_error_is_not_mistaken_for_a_failed_gate(cli, monkeypatch, error):
    def raise_error(*arguments, **keywords):
        raise error

    monkeypatch.setattr("judge_serve.batch.run", raise_error)
    result = cli("run", "judge", "items.jsonl", "--out", "out.jsonl")
    assert result.code == 3 and result.err.strip()


def test_gate_reports_a_path_that_does_not_exist(cli, tmp_path):
    result = cli("gate", tmp_path / "missing")
    assert (result.code, "missing does not exist" in result.err) == (2, True)
