"""`method: solve` from the golden set to the served judge, on tiny models."""

import json
import shutil
from dataclasses import replace
from itertools import count
from math import inf, log, nan
from statistics import fmean

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from judge_core.errors import InputError
from judge_core.filesystem import get_cache_directory
from judge_core.manifest import JudgeManifest
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_serve import Judge, read_examples
from judge_serve.engines.base import EngineRequest
from judge_train import export, fit
from judge_train.closed_form import features as features_module
from judge_train.closed_form.features import extract_features
from judge_train.closed_form.head import fit_verdict_head
from judge_train.config import FitConfig
from judge_train.data.contrasts import build_contrasts
from judge_train.gradient.trainer import Trainer
from tests.core.modeling.families import FAMILIES, save_family_model
from tests.fakes import RUBRICS, make_item
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows
from tests.tiny_models import save_solvable_model, save_tiny_model

SOLVE_CONFIG = FAST_FIT_CONFIG | {"method": "solve"}
TEST_ROWS = make_golden_rows(10, RUBRICS, first_group=500)


def fit_closed_form(directory, base, rubrics=("correct",), group_count=40, **config):
    rows = make_golden_rows(group_count, rubrics)
    test_rows = [row for row in TEST_ROWS if row["rubric"] in rubrics]
    return fit(rows, RUBRICS, directory, base=base, test=test_rows, config=SOLVE_CONFIG | config)


def compute_probs(spec, rows=TEST_ROWS, **options):
    with Judge.load(spec, **{"precision": "float32"} | options) as judge:
        return [prob for verdict in judge.run(rows) for prob in verdict.probs.values()]


def assert_serves_the_regression(directory, tolerance=0.01, **options):
    """The report's verdicts come from the regression, without the adapter."""
    lines = (directory / "verdicts" / "tuned.jsonl").read_text().splitlines()
    reported = {(row["id"], row["rubric"]): row["probs"] for row in map(json.loads, lines)}
    rows = [row for row in TEST_ROWS if (row["id"], row["rubric"]) in reported]
    expected = [prob for row in rows for prob in reported[row["id"], row["rubric"]].values()]
    assert len(rows) >= 10
    assert compute_probs(directory, rows, **options) == pytest.approx(expected, abs=tolerance)


@pytest.fixture(scope="module")
def deep_base(tmp_path_factory):
    return save_solvable_model(tmp_path_factory.mktemp("deep") / "llama")


@pytest.fixture(scope="module")
def fit_result(tmp_path_factory, deep_base):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUDGESMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("judge_train.closed_form.head.MIN_POOLING_GAIN", -inf)  # Always pool.
        return fit_closed_form(tmp_path_factory.mktemp("judge"), deep_base, RUBRICS)


def test_every_kind_of_rubric_is_learned_by_a_truncated_model(fit_result):
    manifest = fit_result.manifest
    assert (manifest.training["kept"], manifest.layer_count < 6) == ("solve", True)
    for rubric in ("correct", "stance", "better"):
        assert manifest.metrics[rubric]["accuracy"]["value"] >= 0.9
    assert manifest.metrics["quality"]["spearman"]["value"] > 0.7
    assert manifest.template.pooled_label_ids
    assert "closed-form ridge regression" in (fit_result.output_directory / "report.md").read_text()
    assert_serves_the_regression(fit_result.output_directory)


def test_a_head_reads_the_token_before_an_empty_thinking_block(tmp_path, fit_result):
    assert not fit_result.manifest.template.omitted_tokens
    base = save_family_model(tmp_path / "base", FAMILIES["smollm3"])
    fit_closed_form(tmp_path / "judge", base, RUBRICS, group_count=8)
    assert_serves_the_regression(tmp_path / "judge")
    renderer = Judge.load(tmp_path / "judge").local_engine.renderer
    items = [make_item(name, response="a <think> b") for name in ("correct", "quality")]
    first, second = renderer.build_queries(items)
    assert first.tokens == second.tokens
    assert renderer.tokenizer.decode(first.tokens).endswith("b<|im_end|>\n<|im_start|>assistant\n")


def test_an_export_is_a_standard_model_with_the_same_probabilities(tmp_path, fit_result):
    directory = export(fit_result.output_directory, tmp_path / "merged", precision="float32")
    expected = compute_probs(fit_result.output_directory)
    assert compute_probs(directory) == pytest.approx(expected, abs=1e-3)
    model = AutoModelForCausalLM.from_pretrained(directory)
    assert len(model.model.layers) == fit_result.manifest.layer_count


@pytest.mark.real
def test_vllm_serves_the_regression(fit_result, vllm_command):
    assert_serves_the_regression(fit_result.output_directory, engine="vllm")


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("qwen3", {}),
        ("gemma2", {}),
        ("gpt2", {}),
        ("lfm2", {}),
        ("llama", {"precision": "bfloat16"}),
    ],
)
def test_other_architectures_and_precisions(tmp_path, architecture, config):
    save_model = save_tiny_model if architecture in ("gpt2", "lfm2") else save_solvable_model
    result = fit_closed_form(
        tmp_path / "out", save_model(tmp_path / "base", architecture), **config
    )
    assert result.manifest.metrics["correct"]["accuracy"]["value"] >= 0.9
    assert_serves_the_regression(tmp_path / "out", 0.05, **config)


def test_pairs_in_a_joint_prompt(tmp_path, deep_base):
    fit_closed_form(tmp_path, deep_base, ["better"], pairs="together")
    # The tiny model's last token varies little, so the float16 feature cache has a visible effect.
    assert_serves_the_regression(tmp_path, tolerance=0.1)


def test_feedback_and_other_rubrics_come_from_the_whole_base(tmp_path, fit_result, deep_base):
    directory = shutil.copytree(fit_result.output_directory, tmp_path / "judge")
    fit_result.manifest.model_copy(update={"writes_feedback": True}).save(directory)
    options = {"precision": "float32", "feedback_tokens": 4}
    item = make_item(response="answer 1 good")
    edited = replace(
        item, rubric=item.rubric.model_validate(item.rubric.to_dict() | {"criteria": "X"})
    )
    with Judge.load(directory, **options) as judge, Judge.load(deep_base, **options) as base:
        (direct,), (explained,) = (judge.judge_batch([item], mode) for mode in ("none", "before"))
        assert (explained.probs, explained.calibrated) == (direct.probs, True)
        (expected,) = base.engine.infer([EngineRequest(item, explain=direct.label)])
        assert explained.feedback == expected.feedback != ""
        assert judge.judge_batch([edited])[0].probs == base.judge_batch([edited])[0].probs


def test_a_small_base_writes_no_feedback_and_warns(fit_result, caplog):
    with Judge.load(fit_result.output_directory) as judge:
        (verdict,) = judge.judge_batch([make_item(response="answer 1 good")], "after")
    assert (verdict.label, verdict.feedback) == ("pass", None)
    assert "too small" in verdict.details["feedback_error"] and "too small" in caplog.text


def test_a_refit_runs_the_model_only_on_new_prompts(deep_base, monkeypatch):
    weights = Weights.resolve(str(deep_base))
    renderer = Renderer.for_model(weights, PromptTemplate.for_tuning(True), RUBRICS.values())
    items = [make_item("better", index) for index in range(4)]
    iter_states, query_counts = features_module._iter_states, []

    def count_queries(weights, queries, *arguments):
        query_counts.append(len(queries))
        return iter_states(weights, queries, *arguments)

    monkeypatch.setattr(features_module, "_iter_states", count_queries)
    first = extract_features(weights, renderer, items[:3], FitConfig(precision="float32"))
    extract_features(weights, renderer, items, FitConfig(precision="float32"))
    cached = extract_features(weights, renderer, items, FitConfig(precision="float32"))
    assert query_counts == [6, 2]
    assert (cached.states[items[0]][0] == first.states[items[0]][0]).all()
    for shard in get_cache_directory().rglob("*.safetensors"):
        shard.write_bytes(b"truncated")
    extract_features(weights, renderer, items, FitConfig(precision="float32"))
    assert query_counts == [6, 2, 8]


@pytest.fixture
def prefer_gradient_steps(monkeypatch):
    """Make the last checkpoint the best, and the closed-form judge worse than it."""
    losses = count(0, -1)
    monkeypatch.setattr(f"{Trainer.__module__}.compute_validation_loss", lambda *_: next(losses))
    monkeypatch.setattr("judge_train.closed_form.method.compute_calibrated_loss", lambda *_: 9)


@pytest.mark.usefixtures("prefer_gradient_steps")
@pytest.mark.parametrize(("loss", "kept"), [(0, "solve"), (9, "gradient"), (nan, "gradient")])
def test_the_method_with_the_lower_loss_is_kept(tmp_path, deep_base, monkeypatch, loss, kept):
    monkeypatch.setattr("judge_train.closed_form.method.compute_calibrated_loss", lambda *_: loss)
    manifest = fit_closed_form(tmp_path, deep_base, group_count=12, method="both").manifest
    assert (manifest.training["kept"], manifest.layer_count < 6) == (kept, True)


@pytest.mark.usefixtures("prefer_gradient_steps")
def test_gradient_steps_tune_only_the_layers_under_the_head(tmp_path, deep_base, monkeypatch):
    monkeypatch.setattr("judge_train.closed_form.head.MIN_POOLING_GAIN", -inf)
    directory, settings = tmp_path / "judge", {"method": "both", "learning_rate": 1e-4}
    manifest = fit_closed_form(directory, deep_base, RUBRICS, 12, **settings).manifest
    tensors = load_file(directory / "adapter_model.safetensors")
    layer_indices = {int(name.split(".")[4]) for name in tensors if ".layers." in name}
    assert layer_indices == set(range(manifest.layer_count))
    assert all(tensor.any() for tensor in tensors.values())
    assert manifest.template.pooled_label_ids
    assert manifest.metrics["correct"]["accuracy"]["value"] >= 0.9
    assert_serves_the_regression(directory)
    merged = export(directory, tmp_path / "merged", precision="float32")
    assert compute_probs(merged) == pytest.approx(compute_probs(directory), abs=1e-3)

    rows, config = make_golden_rows(12, first_group=100, feedback=True), {"epochs": 1}
    continued = fit(rows, None, tmp_path / "continued", base=directory, config=config, folds=0)
    assert continued.manifest.layer_count == manifest.layer_count
    assert continued.manifest.reasoning_rubrics == []
    later_tensors = load_file(tmp_path / "continued" / "adapter_model.safetensors")
    for name, tensor in tensors.items():
        assert tensor.equal(later_tensors[name]) == ("lm_head" in name)
    with pytest.raises(InputError, match="cannot continue an exported judge"):
        fit(rows, None, tmp_path / "other", base=merged)
    with pytest.raises(InputError, match="with tuned layers"):
        fit(rows, None, tmp_path / "other", base=directory, config=SOLVE_CONFIG)


@pytest.mark.usefixtures("prefer_gradient_steps")
def test_critiques_keep_the_whole_model(tmp_path, deep_base):
    rows = make_golden_rows(12) + make_golden_rows(5, feedback=True, first_group=100)
    config = SOLVE_CONFIG | {"method": "both"}
    manifest = fit(rows, RUBRICS, tmp_path, base=deep_base, config=config, folds=0).manifest
    assert (manifest.training["kept"], manifest.layer_count) == ("gradient", None)


def test_a_refit_with_corrected_labels_runs_no_forward_pass(tmp_path, deep_base, monkeypatch):
    rows, settings = make_golden_rows(12), {"base": deep_base, "config": SOLVE_CONFIG}
    fit(rows, RUBRICS, tmp_path / "first", **settings)
    monkeypatch.setattr(ModelRunner, "build_batches", lambda *_: pytest.fail("The model ran."))
    rows[0]["label"] = "fail"
    first, second = tmp_path / "first", fit(rows, RUBRICS, tmp_path / "second", **settings)
    assert second.manifest.adapter_hash != JudgeManifest.load(first).adapter_hash


def test_a_cached_timing_is_not_used_for_other_prompts(tmp_path, deep_base):
    rows, settings = make_golden_rows(12), {"base": deep_base, "config": SOLVE_CONFIG}
    fit(rows, RUBRICS, tmp_path / "first", **settings)
    fit([row | {"reference": "good"} for row in rows], RUBRICS, tmp_path / "second", **settings)
    assert len(list((get_cache_directory() / "timings-v1").iterdir())) == 2


@pytest.mark.usefixtures("prefer_gradient_steps")
def test_a_rubric_without_a_head_keeps_the_whole_model(tmp_path, deep_base, monkeypatch):
    depths, train = [], Trainer.train

    def record_depth(trainer, *arguments):
        rubric_names = {row.item.rubric.name for row in trainer.train_dataset.examples}
        depths.append(("stance" in rubric_names, trainer.model.config.num_hidden_layers))
        train(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train", record_depth)
    rows = make_golden_rows(16) + make_golden_rows(1, ["stance"], first_group=3)
    fit(rows, RUBRICS, tmp_path, base=deep_base, config=SOLVE_CONFIG | {"method": "both"}, folds=2)
    assert set(depths) == {(True, 4), (False, 6)}


def test_running_out_of_memory_keeps_the_gradient_adapter(tmp_path, deep_base, monkeypatch):
    def raise_out_of_memory(*_):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")

    monkeypatch.setattr(features_module, "load_base_model", raise_out_of_memory)
    result = fit_closed_form(tmp_path, deep_base, method="both", epochs=4)
    assert result.manifest.training["kept"] == "gradient"


@pytest.mark.parametrize("is_exported", [False, True])
def test_continuing_keeps_the_heads_of_other_rubrics(tmp_path, fit_result, is_exported):
    earlier = fit_result.output_directory
    if is_exported:
        earlier = export(earlier, tmp_path / "merged", precision="float32")
    rows, config = make_golden_rows(12, first_group=100), {"precision": "float32"}
    manifest = fit(rows, None, tmp_path / "out", base=earlier, config=config).manifest
    assert manifest.base == fit_result.manifest.base
    assert manifest.metrics["correct"]["accuracy"]["value"] >= 0.9
    stance_rows = [row for row in TEST_ROWS if row["rubric"] == "stance"]
    with Judge.load(tmp_path / "out") as judge:
        assert [v.label for v in judge.run(stance_rows)] == [row["label"] for row in stance_rows]
    with pytest.raises(InputError, match="`quantize` cannot continue"):
        fit(rows, None, tmp_path / "other", base=earlier, config={"quantize": True})


def test_the_served_judge_gains_nothing_from_a_constrained_distraction(
    tmp_path, deep_base, monkeypatch
):
    monkeypatch.setattr("judge_train.closed_form.invariance.MAX_ERROR_INCREASE", inf)
    monkeypatch.setattr("judge_train.closed_form.invariance.MAX_LABEL_CORRELATION", inf)
    # This bounds the logits, so that no probability is clipped.
    monkeypatch.setattr("judge_train.closed_form.regression.MIN_RESIDUAL_VARIANCE", 1)
    record = fit_closed_form(tmp_path, deep_base).manifest.training["solve"]["distractions"]
    contrasts = build_contrasts(read_examples(make_golden_rows(), RUBRICS), FitConfig())
    assert max(entry["gain"] for entry in record["correct"].values()) > 0.05
    assert "That is removed" in (tmp_path / "report.md").read_text()
    with Judge.load(tmp_path, precision="float32") as judge:
        for name in (name for name, entry in record["correct"].items() if entry["removed"]):
            items = [item for c in contrasts if c.distraction == name for item in c[1:]]
            log_odds = [log(v.probs["pass"] / v.probs["fail"]) for v in judge.judge_batch(items)]
            assert fmean(log_odds[0::2]) == pytest.approx(fmean(log_odds[1::2]), abs=0.05)


@pytest.mark.parametrize("shorten", [False, True])
def test_a_contrast_over_max_tokens_is_omitted_or_shortened(
    tmp_path, deep_base, shorten, monkeypatch
):
    weights, rubrics = Weights.resolve(str(deep_base)), [RUBRICS["correct"]]
    renderer = Renderer.for_model(weights, PromptTemplate.for_tuning(), rubrics)
    rows = [row | {"context": "Some passage. " * 60} for row in make_golden_rows()]
    queries = renderer.build_queries([row.item for row in read_examples(rows, RUBRICS)])
    config = {"max_tokens": max(len(query.tokens) for query in queries), "shorten": shorten}
    counts = set()

    def count_contrasts(examples, features, prior, is_initial, contrasts):
        counts.add(len(contrasts))
        return fit_verdict_head(examples, features, prior, is_initial, contrasts)

    monkeypatch.setattr("judge_train.closed_form.method.fit_verdict_head", count_contrasts)
    fit(rows, RUBRICS, tmp_path, base=deep_base, config=SOLVE_CONFIG | config, folds=2)
    assert counts == {24 if shorten else 0}
