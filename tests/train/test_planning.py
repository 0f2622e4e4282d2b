"""The selection of the base model, the method and the folds under a time budget."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from judge_core.errors import EngineError, InputError
from judge_core.manifest import JudgeManifest
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_serve import read_examples
from judge_train import fit, planning
from judge_train.base_model import BaseModelSpec, resolve_base_model
from judge_train.config import FitConfig, parse_time_budget
from judge_train.gradient.trainer import Trainer
from judge_train.hardware import Hardware, validate_cuda_driver
from judge_train.methods import get_candidate_methods
from judge_train.planning import CPU_BASES, get_default_bases, select_plan
from judge_train.workload import ModelSize, Workload, measure_workload
from tests.fakes import RUBRICS, make_example
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows, write_fit_inputs
from tests.tiny_models import build_tiny_tokenizer

CPU = Hardware("cpu", flops_per_second=120e9, memory_bytes=16e9)
GPU = Hardware("cuda", flops_per_second=200e12, memory_bytes=80e9)
HOUR = 3600


def make_workload(row_count):
    tokens = 100 * row_count
    return Workload(row_count, row_count, row_count, tokens, 0, 4 * tokens)


def plan_fit(row_count, hardware=CPU, methods=("solve",), folds=None, budget_seconds=HOUR):
    sizes, workload = get_default_bases(hardware), make_workload(row_count)
    return select_plan(sizes, methods, folds, workload, hardware, budget_seconds)


@pytest.mark.parametrize(
    ("row_count", "model_name", "folds", "tests_base"),
    [
        (300, "3B", 5, True),
        (1000, "3B", 5, False),
        (1800, "1.7B", 5, False),
        (5000, "360M", 0, True),
        (1_000_000, "135M", 0, False),
    ],
)
def test_cpu_gets_the_largest_base_within_the_budget(row_count, model_name, folds, tests_base):
    plan = plan_fit(row_count)
    assert model_name in plan.base
    assert (plan.folds, plan.tests_base) == (folds, tests_base)


@given(st.integers(20, 50_000), st.floats(60, 10 * HOUR), st.floats(1, 10))
def test_larger_budget_never_selects_a_smaller_base(row_count, budget_seconds, factor):
    plan, larger_plan = (
        plan_fit(row_count, budget_seconds=budget_seconds * f) for f in (1, factor)
    )
    assert larger_plan.download_bytes >= plan.download_bytes
    assert plan.estimated_seconds <= budget_seconds or plan.base == CPU_BASES[-1].base


def test_base_must_fit_in_memory():
    assert "360M" in plan_fit(100, replace(CPU, memory_bytes=5e9)).base


def test_gpu_keeps_a_4b_base_and_adapts_the_method():
    plans = [plan_fit(500, GPU, ("both", "solve"), budget_seconds=limit) for limit in (HOUR, 1)]
    assert all("4B" in plan.base for plan in plans)
    assert [(plan.method, plan.folds) for plan in plans] == [("both", 5), ("solve", 5)]


@pytest.mark.parametrize("folds", [0, 3])
def test_explicit_folds_are_kept(folds):
    assert plan_fit(300, folds=folds).folds == folds


def test_explicit_method_is_the_only_candidate():
    examples, critiqued = [make_example("pass")], [make_example("pass", feedback="Good.")]
    for method in ("both", "gradient", "solve"):
        assert get_candidate_methods(FitConfig(method=method), None, examples, False) == [method]
    assert get_candidate_methods(FitConfig(), None, examples, False) == ["solve"]
    assert get_candidate_methods(FitConfig(), None, examples, True) == ["both", "solve"]
    assert get_candidate_methods(FitConfig(), None, critiqued, True) == ["gradient", "solve"]
    assert get_candidate_methods(FitConfig(quantize=True), None, examples, True) == ["gradient"]
    rubrics = {"correct": RUBRICS["correct"]}
    manifest = JudgeManifest.model_construct(rubrics=rubrics, training={"kept": "solve"})
    closed_form_judge = BaseModelSpec(Weights("base", "revision", layer_count=2), manifest=manifest)
    with pytest.raises(InputError, match="new or edited rubrics: quality"):
        get_candidate_methods(FitConfig(), closed_form_judge, [make_example(3, "quality")], True)
    assert get_candidate_methods(FitConfig(), closed_form_judge, critiqued, True) == ["solve"]
    with pytest.raises(InputError, match="cannot continue an exported judge"):
        get_candidate_methods(FitConfig(method="gradient"), closed_form_judge, examples, True)


def test_shared_prefixes_are_counted_once():
    renderer = Renderer(build_tiny_tokenizer(), PromptTemplate(), RUBRICS.values(), 4096)
    examples = [make_example("pass", input="article " * 200, response=str(n)) for n in range(10)]
    workload = measure_workload(examples, examples[:1], examples, renderer, FitConfig(), True)
    (query,) = renderer.build_queries([examples[0].item])
    assert workload.test_tokens == len(query.tokens)
    assert len(query.tokens) < workload.golden_tokens < 5 * len(query.tokens)


@pytest.mark.parametrize(("text", "seconds"), [("2h", 7200), ("90min", 5400), ("1.5h10m", 6000)])
def test_time_budget_is_parsed(text, seconds):
    assert parse_time_budget(text) == seconds


@pytest.mark.parametrize("text", ["", "2", "0h", "-1h", "soon"])
def test_invalid_time_budget_is_rejected(text):
    with pytest.raises(InputError, match="--time-budget"):
        parse_time_budget(text)


def test_resumed_fit_keeps_its_plan(tmp_path, tiny_base, monkeypatch, caplog):
    def interrupt_step(*_):
        raise KeyboardInterrupt

    arguments = make_golden_rows(12), RUBRICS, tmp_path
    monkeypatch.setattr(planning, "measure_hardware", lambda *_: replace(CPU, flops_per_second=1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", interrupt_step)
        fit(*arguments, base=tiny_base, config=FAST_FIT_CONFIG)
    assert "more than the --time-budget of 60 min" in caplog.text
    monkeypatch.setattr(planning, "measure_hardware", lambda *_: CPU)
    training = fit(*arguments, base=tiny_base, config=FAST_FIT_CONFIG).manifest.training
    assert training["plan"]["estimated_seconds"] > HOUR
    assert sum(training["rows"].values()) == 24


@pytest.mark.parametrize("has_critiques", [False, True])
def test_training_a_small_base_on_critiques_warns(tiny_base, caplog, has_critiques):
    examples = read_examples(make_golden_rows(12, feedback=has_critiques), RUBRICS)
    base_model, config = resolve_base_model(str(tiny_base)), FitConfig(**FAST_FIT_CONFIG)
    planning.create_plan(base_model, examples, [], 0, config, torch.device("cpu"), HOUR)
    assert ("too few for feedback" in caplog.text) == has_critiques


def test_outdated_cuda_driver_stops_the_fit(monkeypatch):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    validate_cuda_driver()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(EngineError, match=r"Update the driver.*12020"):
        validate_cuda_driver()


def test_fit_without_a_base_selects_one_by_the_budget(cli, tmp_path, tiny_base, monkeypatch):
    sizes = [ModelSize("too-slow", 1e9, 1e9), ModelSize(str(tiny_base), 1e5, 1e5)]
    monkeypatch.setattr(planning, "CPU_BASES", sizes)
    monkeypatch.setattr(planning, "measure_hardware", lambda *_: replace(CPU, flops_per_second=1e9))
    arguments = write_fit_inputs(tmp_path, tiny_base, make_golden_rows(12), method=None)[:-2]
    result = cli(*arguments, "--time-budget", "1m", "--folds", "0", "--out", tmp_path / "out")
    assert result.code == 0, result.err
    assert f"Fitting {tiny_base} with method=solve. Estimated: 1 min" in result.err
    assert "verdicts per second" in result.err
