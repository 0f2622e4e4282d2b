"""Merging a judge into a standard model."""

import shutil

import pytest
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from judge_core.errors import EngineError, InputError
from judge_core.modeling import loader
from judge_serve import Judge
from judge_train import export, fit
from tests.golden_sets import make_golden_rows

NEW_ROWS = make_golden_rows(8, ["correct", "stance", "better"], first_group=500)


def predict_probs(directory, **options):
    with Judge.load(directory, **options) as judge:
        return [p for verdict in judge.run(NEW_ROWS) for p in verdict.probs.values()]


def test_export_preserves_verdicts_and_loads_as_a_standard_model(tmp_path, tiny_judge):
    exported = export(tiny_judge, tmp_path / "merged", precision="float32")
    expected = predict_probs(tiny_judge, precision="float32")
    assert predict_probs(exported, precision="float32") == pytest.approx(expected, abs=1e-4)
    assert not list(exported.glob("adapter*"))
    assert AutoModelForCausalLM.from_pretrained(exported).config.model_type == "llama"
    with pytest.raises(InputError, match="already holds a judge"):
        export(tiny_judge, exported)


def test_overwrite_removes_stale_weights(tmp_path, tiny_judge):
    out = shutil.copytree(tiny_judge, tmp_path / "old")
    (out / "notes.txt").write_text("mine")
    export(tiny_judge, out, overwrite=True)
    assert not list(out.glob("adapter*"))
    assert (out / "notes.txt").exists()
    with pytest.raises(InputError, match="is one of the inputs"):
        fit(make_golden_rows(12, first_group=100), None, out, base=out, overwrite=True)


def test_export_without_the_adapter_fails_the_probe_check(tmp_path, tiny_judge, monkeypatch):
    save = loader.save_merged_model
    monkeypatch.setattr(
        loader, "save_merged_model", lambda w, *rest: save(w.without_adapter(), *rest)
    )
    with pytest.raises(EngineError, match="the base model is answering"):
        export(tiny_judge, tmp_path / "merged")
    assert not list(tmp_path.glob("*merged*"))


def test_full_disk_is_reported_and_leaves_no_output(cli, tmp_path, tiny_judge, monkeypatch):
    def raise_disk_full(*_, **__):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", raise_disk_full)
    result = cli("export", tiny_judge, "--out", tmp_path / "merged")
    assert result.code == 2
    assert "No space left" in result.err
    assert not list(tmp_path.iterdir())
