"""The autotuner's decisions, and each optimization against unbatched passes, on the CPU."""

import copy
import shutil

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from judge_core.modeling import autotuner, batch_executor, tree_mask
from judge_core.modeling.autotuner import Autotuner
from judge_core.modeling.cuda_graphs import PADDED_SIZES, GraphedDecoder
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.prefix_tree import build_prefix_trees
from judge_core.modeling.types import COMPILE, CUDA_GRAPHS, FLEX_ATTENTION
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_train.config import FitConfig
from judge_train.data.tokenization import TokenizedDataset
from judge_train.gradient.distributed import create_accelerator
from judge_train.gradient.model import add_adapter
from judge_train.gradient.trainer import Trainer
from tests.core.modeling.test_model_runner import (
    assert_reference_probs,
    compute_reference,
    make_queries,
)
from tests.fakes import RUBRICS, make_example
from tests.tiny_models import build_tiny_model

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++")


@pytest.fixture(autouse=True)
def fake_timer(monkeypatch):
    """Make each optimization halve the time, except the one named "slow"."""

    def measure_seconds(_, optimizations):
        return 9 if "slow" in optimizations else 0.5 ** len(optimizations)

    monkeypatch.setattr(autotuner, "_measure_seconds", measure_seconds)
    monkeypatch.setattr(batch_executor, "AUTOTUNED_DEVICE_TYPES", {"cpu"})


def run_fake_batch(optimizations):
    if "broken" in optimizations:
        raise RuntimeError("no kernel")
    error = 0.5 if "wrong" in optimizations else torch.nan if "nan" in optimizations else 1e-5
    return [torch.ones(3), torch.ones(3) + error * len(optimizations)]


def build_tuned_runner(monkeypatch, model, name, for_training):
    monkeypatch.setattr(batch_executor, "AUTOTUNE_DELAYS", {name: 0})
    runner = ModelRunner(model, batch_tokens=300)
    runner.executor.enable_autotuning(for_training)
    return runner


def test_only_a_faster_optimization_with_equal_results_is_enabled():
    names = ["broken", "fast", "wrong", "nan", "slow", "faster"]
    tuner = Autotuner(dict.fromkeys(names, 0), tolerance=1e-3)
    tuner.run_due_trials(run_fake_batch)
    assert tuner.enabled == {"fast", "faster"}
    assert "no kernel" in tuner.outcomes["broken"]
    assert "differ" in tuner.outcomes["wrong"]
    assert "differ" in tuner.outcomes["nan"]
    assert "not used, at a speedup" in tuner.outcomes["slow"]


def test_a_trial_waits_for_its_delay_and_a_suitable_batch_and_runs_once():
    tuner = Autotuner({"early": 0, "late": 1e9}, tolerance=1e-3)
    tuner.run_due_trials(run_fake_batch, deferred=["early"])
    assert not tuner.outcomes
    tuner.run_due_trials(run_fake_batch)
    tuner.run_due_trials(lambda _: pytest.fail("The trial ran again."))
    assert tuner.enabled == set(tuner.outcomes) == {"early"}


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(COMPILE, "qwen3", marks=needs_compiler),
        pytest.param(FLEX_ATTENTION, "qwen3", marks=needs_compiler),
        (FLEX_ATTENTION, "mistral"),
    ],
)
def test_optimized_inference_equals_unbatched_passes(monkeypatch, name, architecture):
    if architecture == "mistral":  # Inductor generates invalid C++ for this mask.
        monkeypatch.setattr(tree_mask, "_compile_flex_attention", lambda: flex_attention)
    reference = build_tiny_model(architecture)
    runner = build_tuned_runner(monkeypatch, copy.deepcopy(reference), name, for_training=False)
    assert_reference_probs(runner, reference, make_queries())
    assert runner.executor.autotuner.enabled == {name}, runner.executor.autotuner.outcomes


def test_the_block_mask_has_exactly_the_blocks_with_a_visible_key(monkeypatch):
    size = 16
    monkeypatch.setattr(tree_mask, "FLEX_BLOCK_SIZE", size)
    for tree in build_prefix_trees([query.tokens for query in make_queries()], 200):
        mask = tree_mask.TreeMask(torch.tensor(tree.positions), torch.tensor(tree.subtree_ends))
        indices = torch.arange(len(tree.tokens))
        visible = mask.is_visible(indices[tree.inherited_length :, None], indices, None)
        expected = torch.nn.functional.max_pool2d(visible[None].float(), size, ceil_mode=True)
        actual = mask._build_block_mask(tree.inherited_length, None).to_dense()
        assert actual[0].tolist() == expected.tolist()


def test_a_batch_that_fails_after_the_trial_is_repeated_without_optimizations(monkeypatch):
    attend, offsets = tree_mask.TreeMask.compute_whole_attention, []

    def fail_on_later_batches(mask, query, key, value, window, _, **options):
        offsets.append(key.shape[2] - query.shape[2])
        if offsets[-1]:
            raise RuntimeError("no kernel")
        return attend(mask, query, key, value, window, False, **options)

    monkeypatch.setattr(tree_mask.TreeMask, "compute_whole_attention", fail_on_later_batches)
    reference = build_tiny_model()
    runner = build_tuned_runner(monkeypatch, copy.deepcopy(reference), FLEX_ATTENTION, False)
    assert_reference_probs(runner, reference, make_queries())
    assert offsets[0] == 0
    assert sum(map(bool, offsets)) == 1
    assert "no kernel" in runner.executor.autotuner.outcomes[FLEX_ATTENTION]


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        pytest.param(COMPILE, "qwen3", marks=needs_compiler),
        *((CUDA_GRAPHS, architecture) for architecture in ("qwen3", "mistral", "gemma2")),
    ],
)
def test_optimized_training_gives_the_gradients_of_unbatched_passes(
    monkeypatch, name, architecture
):
    """On a CPU, `CUDA_GRAPHS` runs the padded function that a GPU would capture."""
    models = [build_tiny_model(architecture) for _ in range(2)]
    runner = build_tuned_runner(monkeypatch, models[0], name, for_training=True)
    for model in models:
        add_adapter(model, Weights("base", "revision"), FitConfig()).train()
        for parameter_name, parameter in model.named_parameters():
            if "lora_B" in parameter_name:  # At its initial 0, no gradient reaches lora_A.
                torch.nn.init.normal_(parameter, std=0.02)
    for batch in runner.build_independent_batches([[query] for query in make_queries()]):
        runner.forward_batch(batch).label_logits[:, 0].sum().backward()
        for query in batch.queries:
            compute_reference(models[1], query)[0][0].backward()
    assert runner.executor.autotuner.enabled == {name}, runner.executor.autotuner.outcomes
    for actual, expected in zip(*(model.parameters() for model in models), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, atol=2e-4, rtol=1e-3)


def test_an_optimization_with_wrong_gradients_is_rejected(monkeypatch):
    compute_hidden_states = GraphedDecoder.compute_hidden_states

    def double_gradients(*arguments):
        hidden = compute_hidden_states(*arguments)
        assert hidden.shape[1] in PADDED_SIZES
        return 2 * hidden - hidden.detach()

    monkeypatch.setattr(GraphedDecoder, "compute_hidden_states", double_gradients)
    runner = build_tuned_runner(monkeypatch, build_tiny_model(), CUDA_GRAPHS, for_training=True)
    runner.forward_batch(next(runner.build_independent_batches([make_queries()])))
    assert runner.executor.autotuner.outcomes == {
        CUDA_GRAPHS: "not used, because its results differ"
    }


def test_a_small_inference_call_starts_no_trial(monkeypatch):
    runner = build_tuned_runner(monkeypatch, build_tiny_model(), COMPILE, for_training=False)
    runner.compute_label_probs(make_queries()[-1:])
    assert not runner.executor.autotuner.outcomes


def test_a_training_step_is_repeated_if_its_backward_pass_fails(monkeypatch, tiny_base, tmp_path):
    compute_hidden_states = GraphedDecoder.compute_hidden_states
    monkeypatch.setattr(batch_executor, "AUTOTUNE_DELAYS", {CUDA_GRAPHS: 0})
    weights, examples = Weights.resolve(str(tiny_base)), [make_example("pass", response="a " * 80)]
    renderer = Renderer.for_model(weights, PromptTemplate(), RUBRICS.values())
    dataset = TokenizedDataset(examples, renderer, 0)

    def fail_in_backward(*arguments):
        hidden = compute_hidden_states(*arguments)
        hidden.register_hook(lambda _: run_fake_batch({"broken"}))
        return hidden

    def train_three_steps(autotune):
        config = FitConfig(autotune=autotune, precision="float32")
        trainer = Trainer(weights, config, create_accelerator(config, str(tmp_path)), dataset)
        for step in range(3):
            assert bool(trainer.model_runner.executor.autotuner.enabled) == (autotune and step == 2)
            if step == 2:
                monkeypatch.setattr(GraphedDecoder, "compute_hidden_states", fail_in_backward)
            trainer.train_step(dataset.get_samples([0]), 1e-4)
        assert not trainer.model_runner.executor.autotuner.enabled
        return {name: parameter.grad for name, parameter in trainer.state.parameters.items()}

    torch.testing.assert_close(train_three_steps(True), train_three_steps(False), atol=2e-3, rtol=0)
