"""End-to-end fits of a tiny model."""

import json
import shutil
import sys

import pytest
from safetensors.torch import load_file

from judge_core.errors import EngineError, InputError
from judge_core.manifest import JudgeManifest
from judge_eval import bench
from judge_serve import Judge
from judge_serve.batch.run_record import RunRecord
from judge_serve.engines.local.vllm_backend import VllmBackend
from judge_train import fit
from tests.fakes import RUBRICS
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows, write_fit_inputs, write_rows
from tests.tiny_models import save_tiny_model


def load_report(directory):
    return json.loads((directory / "report.json").read_text())


def test_every_kind_of_rubric_is_learned(tiny_judge):
    judges = load_report(tiny_judge)["judges"]
    for rubric in ("correct", "stance"):
        assert judges["tuned"][rubric]["accuracy"]["value"] >= 0.9
    assert judges["tuned"]["quality"]["spearman"]["value"] > 0.8
    assert judges["tuned"]["better"]["accuracy"]["value"] >= 0.8
    assert (
        judges["tuned"]["correct"]["brier"]["value"] < judges["base"]["correct"]["brier"]["value"]
    )


def test_pairs_together_trains_on_both_responses(tmp_path, tiny_base, tiny_judge):
    config = FAST_FIT_CONFIG | {"epochs": 12, "pairs": "together"}
    manifest = fit(
        make_golden_rows(60, ["better"]), RUBRICS, tmp_path, base=tiny_base, config=config
    ).manifest
    assert manifest.metrics["better"]["accuracy"]["value"] >= 0.8
    assert not manifest.template.pairs_alone
    assert JudgeManifest.load(tiny_judge).template.reasons_over_pairs


def test_output_directory_has_no_pickle_or_training_text(tiny_judge):
    assert sorted(path.name for path in tiny_judge.iterdir()) == [
        "README.md",
        "adapter_config.json",
        "adapter_model.safetensors",
        "judge.json",
        "report.html",
        "report.json",
        "report.md",
        "verdicts",
    ]
    assert len({path.stat().st_mode for path in tiny_judge.glob("*.*")}) == 1
    assert "question 1" not in (tiny_judge / "judge.json").read_text()
    assert set(JudgeManifest.load(tiny_judge).calibration) == set(RUBRICS)


@pytest.mark.parametrize("mode", ["after", "before"])
def test_feedback_matches_the_item_and_terminates(tiny_judge, mode):
    rows = make_golden_rows(3, first_group=500)
    verdicts = Judge.load(tiny_judge).run(rows, feedback=mode)
    assert [v.feedback for v in verdicts] == ["good answer", "bad answer"] * 3
    assert [v.label for v in verdicts] == ["pass", "fail"] * 3


def test_the_command_compares_with_a_recorded_judge(cli, tmp_path, tiny_base):
    test = make_golden_rows(10, first_group=100)
    recorded = write_rows(tmp_path / "api.jsonl", [{"id": r["id"], "label": "pass"} for r in test])
    result = cli(
        *write_fit_inputs(tmp_path, tiny_base, make_golden_rows(12)),
        *("--test", write_rows(tmp_path / "test.jsonl", test)),
        *("--against", f"api={recorded}", "--out", tmp_path / "out"),
    )
    assert result.code == 0, result.err
    judges = load_report(tmp_path / "out")["judges"]
    assert list(judges) == ["tuned", "base", "api"]
    assert judges["api"]["correct"]["accuracy"]["value"] == 0.5
    assert "api" in result.out


def test_bench_rescores_saved_verdicts_on_test_rows_only(tiny_judge):
    saved = {"tuned": tiny_judge / "verdicts" / "tuned.jsonl"}
    rescored = bench(make_golden_rows(40, RUBRICS), RUBRICS, saved).data["judges"]["tuned"][
        "correct"
    ]
    original = load_report(tiny_judge)["judges"]["tuned"]["correct"]
    assert (rescored["rows"], rescored["kappa"]["value"]) == (
        original["rows"],
        original["kappa"]["value"],
    )


def test_folds_test_every_row_once(tmp_path, tiny_base):
    result = fit(
        make_golden_rows(16), RUBRICS, tmp_path, base=tiny_base, config=FAST_FIT_CONFIG, folds=2
    )
    assert result.report.data["judges"]["tuned"]["correct"]["rows"] == 32
    assert len(result.manifest.seen.rows) == 32
    assert "trained on" not in json.dumps(result.report.data)


def test_initial_weights_are_kept_if_validation_loss_does_not_improve(
    tmp_path, tiny_base, monkeypatch
):
    losses = iter([0.5, *[0.9] * 10])
    monkeypatch.setattr(
        "judge_train.gradient.evaluation.compute_calibrated_loss", lambda *_: next(losses)
    )
    result = fit(make_golden_rows(40), RUBRICS, tmp_path, base=tiny_base, config=FAST_FIT_CONFIG)
    assert all(probe.tuned == pytest.approx(probe.base) for probe in result.manifest.probes)
    judges = result.report.data["judges"]
    assert judges["tuned"]["correct"]["brier"] == pytest.approx(judges["base"]["correct"]["brier"])
    assert "did not improve" in (tmp_path / "report.md").read_text()


def test_continued_training_inherits_from_the_base_judge(tmp_path, tiny_judge):
    seen_rows = make_golden_rows(40)
    with pytest.raises(InputError, match="has trained on this input"):
        fit(make_golden_rows(12, first_group=100), None, tmp_path, base=tiny_judge, test=seen_rows)
    rows = make_golden_rows(12, first_group=100)
    manifest = fit(
        rows, None, tmp_path, base=tiny_judge, config=FAST_FIT_CONFIG | {"learning_rate": 1e-4}
    ).manifest
    initial_manifest = JudgeManifest.load(tiny_judge)
    assert manifest.seen.rows > initial_manifest.seen.rows
    assert set(manifest.rubrics) == set(initial_manifest.rubrics)
    assert manifest.training["config"]["rank"] == 8
    assert "calibrate: better, " in (tmp_path / "report.md").read_text()
    assert manifest.metrics["correct"]["accuracy"]["value"] == 1


def test_published_judge_keeps_its_prompt_template(tmp_path, tiny_base):
    prompt = {"text": "Grade: {{ item.response }}", "verdict_cue": "[RESULT]"}
    prompt["label_words"] = {"pass": "A", "fail": "B"}
    (tmp_path / "m.yaml").write_text(
        json.dumps({"model": {"name": str(tiny_base), "prompt": prompt}})
    )
    config = FAST_FIT_CONFIG | {"epochs": 8}
    fit(make_golden_rows(), RUBRICS, tmp_path / "out", base=tmp_path / "m.yaml", config=config)
    judge = Judge.load(tmp_path / "out")
    assert judge.manifest.template.verdict_cue == "[RESULT]"
    assert judge.grade(input="q", response="answer 1 bad", rubric="correct").label == "fail"


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2", "qwen3"])
def test_other_architectures_train_and_pass_their_probes(tmp_path, architecture):
    base = save_tiny_model(tmp_path / "base", architecture)
    config = FAST_FIT_CONFIG | {"epochs": 5, "activation_checkpointing": True}
    training = fit(
        make_golden_rows(), RUBRICS, tmp_path / "out", base=base, config=config
    ).manifest.training
    losses = [point["held_out_loss"] for point in training["curve"]]
    assert losses[-1] < losses[0] - 0.2


def test_loss_curve_is_logged_to_tensorboard(tmp_path, tiny_base):
    config = FAST_FIT_CONFIG | {"report_to": "tensorboard"}
    fit(make_golden_rows(12), RUBRICS, tmp_path, base=tiny_base, config=config)
    logged = b"".join(path.read_bytes() for path in (tmp_path / "logs").rglob("events*"))
    assert b"held_out_loss" in logged


def test_modified_adapter_or_newer_format_is_rejected(tmp_path, tiny_judge):
    directory = shutil.copytree(tiny_judge, tmp_path / "copy")
    with (directory / "adapter_config.json").open("a") as file:
        file.write(" ")
    with pytest.raises(InputError, match="is not the one"):
        Judge.load(directory)
    (directory / "judge.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade judgesmith"):
        Judge.load(directory)


def test_vllm_starts_once_after_the_judge_is_published(tmp_path, tiny_base, monkeypatch):
    started = []

    def fail_to_start(*_, **__):
        started.append((tmp_path / "judge.json").exists())
        raise EngineError("vLLM exited")

    monkeypatch.setenv("JUDGESMITH_VLLM", sys.executable)
    monkeypatch.setattr(VllmBackend, "acquire", fail_to_start)
    arguments = make_golden_rows(16), RUBRICS, tmp_path
    with pytest.raises(EngineError, match=r"runs with --engine transformers.*vLLM exited"):
        fit(*arguments, base=tiny_base, config=FAST_FIT_CONFIG, folds=2, engine="vllm")
    assert started == [True]


def test_lora_targets_only_the_top_decoder_layers(tmp_path, tiny_base):
    config = FAST_FIT_CONFIG | {"top_layers": 1}
    fit(make_golden_rows(12), RUBRICS, tmp_path, base=tiny_base, config=config)
    last_index = json.loads((tiny_base / "config.json").read_text())["num_hidden_layers"] - 1
    names = load_file(tmp_path / "adapter_model.safetensors")
    assert len(names) == 2 * 7
    assert all(f".layers.{last_index}." in name for name in names)


def test_judge_keeps_the_column_mapping_and_requires_the_mapped_field(tmp_path, tiny_base):
    rows = [row | {"source": "a passage"} for row in make_golden_rows(12)]
    config, columns = FAST_FIT_CONFIG | {"method": "solve"}, {"context": "source"}
    manifest = fit(rows, RUBRICS, tmp_path, base=tiny_base, config=config, columns=columns).manifest
    assert manifest.columns == columns
    assert manifest.required_fields == {"correct": ["input", "context"]}
    with Judge.load(tmp_path) as judge, pytest.raises(InputError, match="context"):
        judge.run(make_golden_rows(2, first_group=100))


def test_feedback_before_gives_the_direct_verdict_without_critiques(
    tmp_path, tiny_base, tiny_judge
):
    assert JudgeManifest.load(tiny_judge).reasoning_rubrics == sorted(RUBRICS)
    rows = make_golden_rows(1, feedback=True) + make_golden_rows(30, first_group=1)
    fit(rows, RUBRICS, tmp_path, base=tiny_base, config=FAST_FIT_CONFIG | {"epochs": 3})
    with Judge.load(tmp_path, feedback_tokens=4) as judge:
        direct, explained = (judge.run(rows[:4], feedback=mode) for mode in ("none", "before"))
    assert [verdict.probs for verdict in explained] == [verdict.probs for verdict in direct]
    assert all(verdict.calibrated and verdict.feedback is not None for verdict in explained)


def test_small_set_is_cross_fitted_and_every_row_trains_the_judge(tmp_path, tiny_base):
    rows = make_golden_rows(15) + make_golden_rows(1, ["stance"], first_group=100)
    result = fit(rows, RUBRICS, tmp_path, base=tiny_base, config={"method": "solve"})
    assert result.manifest.training["plan"]["folds"] == 5
    assert result.manifest.calibration["correct"].rows == 30
    assert len(result.manifest.seen.rows) == 32
    assert [point["labels"] for point in result.manifest.training["learning_curve"]] == [12, 22]
    assert RunRecord.load(tmp_path / "verdicts" / "tuned.jsonl").seconds > 0
    judges = result.report.data["judges"]
    assert judges["tuned"]["correct"]["rows"] == judges["base"]["correct"]["rows"] == 30
