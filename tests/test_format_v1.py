"""Judges, verdict files and caches in format version 1 open and give the same verdicts."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from judge_core.errors import InputError
from judge_eval import bench
from judge_serve import Judge, run
from judge_train import export, fit
from judge_train.base_model import resolve_base_model
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format_v1"


@pytest.fixture(autouse=True)
def fixture_copy(tmp_path, monkeypatch):
    """Run each test in a copy of the fixtures, with their hub cache and no network."""
    directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format_v1")
    monkeypatch.chdir(directory)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_same_verdicts(actual_rows, method):
    expected_rows = read_rows(f"{method}-verdicts.jsonl")
    assert len(expected_rows) == 21
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for key in ("id", "rubric", "label", "calibrated"):
            assert actual[key] == expected[key]
        assert actual["probs"] == pytest.approx(expected["probs"], abs=1e-4)


def judge_items(spec, **options):
    with Judge.load(spec, **options) as judge:
        return [verdict.to_row() for verdict in judge.run("items.jsonl")]


@pytest.mark.parametrize("method", ["gradient", "solve"])
def test_a_stored_judge_gives_its_recorded_verdicts(method):
    assert_same_verdicts(judge_items(method, precision="float32"), method)


def test_continued_training_freezes_the_closed_form_ranks(monkeypatch):
    losses = iter(range(10, 0, -1))
    monkeypatch.setattr(
        "judge_train.gradient.evaluation.compute_calibrated_loss", lambda *_: next(losses)
    )
    rows, rank_count = make_golden_rows(12, first_group=100), 4
    with pytest.raises(InputError, match="cannot continue a LoRA judge"):
        fit(rows, None, "continued", base="solve", config={"method": "solve"})
    config = FAST_FIT_CONFIG | {"method": "both"}
    manifest = fit(rows, None, "continued", base="solve", config=config).manifest
    assert manifest.training["solved_ranks"] == rank_count
    before, after = (
        load_file(f"{directory}/adapter_model.safetensors") for directory in ("solve", "continued")
    )
    for name in before:
        old, new = (w[name].T if "lora_B" in name else w[name] for w in (before, after))
        if any(projection in name for projection in ("q_proj", "o_proj", "down_proj")):
            assert torch.equal(old[:rank_count], new[:rank_count])
    assert any(not torch.equal(before[name], after[name]) for name in before)


def test_an_export_has_no_closed_form_ranks():
    merged = export("solve", "merged", precision="float32")
    assert resolve_base_model(str(merged)).solved_ranks == 0


def test_a_verdict_file_opens_as_a_recorded_judge():
    assert_same_verdicts(judge_items("solve-verdicts.jsonl", rubrics="rubrics.yaml"), "solve")


def test_stored_test_verdicts_reproduce_the_stored_report():
    stored = json.loads(Path("gradient/report.json").read_text())["judges"]["tuned"]
    report = bench("golden.jsonl", "rubrics.yaml", {"tuned": "gradient/verdicts/tuned.jsonl"})
    for rubric in ("correct", "stance", "better"):
        actual = report.data["judges"]["tuned"][rubric]["accuracy"]["value"]
        assert actual == stored[rubric]["accuracy"]["value"]


def test_an_unfinished_run_resumes():
    stored_lines = Path("unfinished.jsonl").read_text()
    run("gradient", "items.jsonl", "unfinished.jsonl", precision="float32", cache=False)
    assert Path("unfinished.jsonl").read_text().startswith(stored_lines)
    assert_same_verdicts(read_rows("unfinished.jsonl"), "gradient")


def test_the_cache_answers_without_the_base_weights(monkeypatch):
    monkeypatch.setenv("JUDGESMITH_CACHE", str(Path("cache").resolve()))
    next(Path("hub").rglob("model.safetensors")).unlink()
    assert_same_verdicts(judge_items("gradient", precision="float32", cache=True), "gradient")


def test_only_an_explicit_option_overrides_a_fitted_rubric(cli):
    rubrics = json.loads(Path("rubrics.yaml").read_text())
    arguments = ["run", "solve", "items.jsonl", "--out=out.jsonl", "--dry-run"]
    Path("judgesmith.yaml").write_text(json.dumps({"rubrics": rubrics}))
    result = cli(*arguments)
    assert (result.code, "differs" in result.err) == (0, False)
    rubrics["correct"]["criteria"] = "It is polite."
    Path("judgesmith.yaml").write_text(json.dumps({"rubrics": rubrics}))
    result = cli(*arguments)
    assert (result.code, "Rubric 'correct' in judgesmith.yaml differs" in result.err) == (2, True)
    Path("edited.yaml").write_text(json.dumps(rubrics))
    result = cli(*arguments, "--rubrics=edited.yaml")
    assert (result.code, result.err.count("Rubric 'correct' differs")) == (0, 1)
