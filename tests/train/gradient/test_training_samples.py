"""Tokenization, step planning, the loss and the optimizer."""

import pytest
import torch

from judge_core.modeling.model_runner import ForwardOutput
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_train.config import FitConfig
from judge_train.data.tokenization import TokenizedDataset
from judge_train.gradient.loss import compute_total_loss, compute_verdict_loss
from judge_train.gradient.model import build_frozen_masks
from judge_train.gradient.muon import MOMENTUM, Muon
from judge_train.gradient.sampler import get_evaluation_steps, plan_steps
from tests.fakes import RUBRICS, make_example
from tests.tiny_models import build_tiny_tokenizer

RENDERER = Renderer(build_tiny_tokenizer(), PromptTemplate(), RUBRICS.values(), 4096)


def tokenize_example(example):
    return TokenizedDataset([example], RENDERER, feedback_weight=0.5).get_samples([0])


def test_training_and_inference_tokens_match():
    example = make_example({"r1": "A", "r2": "A", "r3": "tie"}, "better")
    first, second = tokenize_example(example)
    assert [first.query, second.query] == RENDERER.build_queries(
        [example.item, example.item.swap_responses()]
    )
    assert first.target == pytest.approx([2 / 3, 0, 1 / 3])
    assert second.target == pytest.approx([0, 2 / 3, 1 / 3])


def test_pair_critique_is_trained_in_both_orders_and_mirrored():
    rubric = RUBRICS["better"].model_copy(update={"augmentations": ("mirrored_critiques",)})
    samples = tokenize_example(make_example("A", rubric, feedback="Response A is clearer."))
    replies = [
        RENDERER.tokenizer.decode(sample.query.tokens).split("assistant\n")[1] for sample in samples
    ]
    assert replies[2:] == [
        "Verdict: A\nFeedback: Response A is clearer.<|im_end|>",
        "Feedback: Response A is clearer.\nVerdict:",
        "Verdict: B\nFeedback: Response B is clearer.<|im_end|>",
        "Feedback: Response B is clearer.\nVerdict:",
    ]


@pytest.mark.parametrize(
    ("critique", "feedback_first"),
    [("It says 5 stars. Note: 2", ["Feedback: It says 5 stars.\nVerdict: "]), ("Note: 2", [])],
)
def test_stated_score_is_trained_only_after_the_verdict(critique, feedback_first):
    samples = tokenize_example(make_example(2, "quality", feedback=critique))
    replies = [
        RENDERER.tokenizer.decode(sample.query.tokens).split("assistant\n")[1] for sample in samples
    ]
    assert replies[1:] == [f"Verdict: 2\nFeedback: {critique}<|im_end|>", *feedback_first]


def test_critique_weight_is_independent_of_length():
    losses = []
    for critique in ("Good.", "Good. " * 200):
        samples = tokenize_example(make_example("pass", feedback=critique))
        losses.append(
            compute_total_loss(ForwardOutput(torch.zeros(3, 2), torch.ones(3)), samples).item()
        )
    assert losses == pytest.approx([1.25 * torch.tensor(2.0).log().item() + 0.5] * 2)


def test_ordinal_loss_grows_with_distance():
    logits = torch.tensor([[0.0, 0, 0, 5, 0], [5.0, 0, 0, 0, 0]])
    targets = torch.tensor([[0.0, 0, 0, 0, 1]] * 2)
    near, far = compute_verdict_loss(logits, targets, torch.ones(2))
    assert near < far - 1
    unordered_loss = compute_verdict_loss(logits, targets, torch.zeros(2))
    torch.testing.assert_close(
        unordered_loss, torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    )


def test_loss_is_minimal_at_the_target_distribution():
    votes = torch.tensor([[0.1, 0.2, 0.7]])
    logits = votes.log().requires_grad_()
    compute_verdict_loss(logits, votes, torch.ones(1)).backward()
    assert logits.grad.abs().max() < 1e-6


def test_each_epoch_covers_every_row_once_and_steps_mix_groups():
    examples = [
        make_example("pass", id=f"{g}-{r}", input=f"article {g} " * 300, response=f"summary {r}")
        for g in range(16)
        for r in range(10)
    ]
    steps = plan_steps(examples, FitConfig(epochs=2), on_cpu=True)
    assert sorted(row for step in steps for row in step) == sorted([*range(160)] * 2)
    assert all(len({examples[row].item.group for row in step}) >= 2 for step in steps)


def test_pairs_of_an_input_share_a_step_up_to_its_size():
    examples = [
        make_example("A", "better", f"{g}-{r}", input=f"q{g}", response_a=f"long answer {r} " * 50)
        for g in range(10)
        for r in range(6 if g else 100)
    ]
    steps = plan_steps(examples, FitConfig(epochs=1), on_cpu=True)
    inputs = [{examples[row].item.input for row in step} for step in steps]
    assert all(sum(f"q{g}" in step_inputs for step_inputs in inputs) == 1 for g in range(1, 10))
    assert max(map(len, steps)) <= 16


def test_default_plan_covers_every_row_of_a_large_set():
    examples = [make_example("pass", id=str(n), input=f"q{n}") for n in range(4000)]
    for on_cpu in (True, False):
        steps = plan_steps(examples, FitConfig(), on_cpu)
        assert len(steps) == 500
        assert sorted(index for step in steps for index in step) == list(range(4000))


def test_intermediate_evaluation_starts_after_the_first_epoch():
    epoch = [[row] for row in range(10)]
    assert get_evaluation_steps(epoch) == {10}
    assert get_evaluation_steps(epoch * 4) == {20, 30, 40}


def test_muon_matches_torch():
    torch.manual_seed(0)
    shapes = [(8, 64), (64, 8), (8, 64)]
    actual_parameters, expected_parameters = (
        [torch.zeros(shape, requires_grad=True) for shape in shapes] for _ in range(2)
    )
    optimizer = Muon(actual_parameters, lr=0.1)
    reference_optimizer = torch.optim.Muon(
        expected_parameters, 0.1, 0, MOMENTUM, adjust_lr_fn="match_rms_adamw"
    )
    for _ in range(3):
        for actual, expected in zip(actual_parameters, expected_parameters, strict=True):
            expected.grad = torch.randn_like(expected)
            actual.grad = expected.grad.clone()
        optimizer.step()
        reference_optimizer.step()
    for actual, expected in zip(actual_parameters, expected_parameters, strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()  # torch rounds to bfloat16.


def test_muon_leaves_masked_ranks_unchanged():
    torch.manual_seed(0)
    parameters = {
        "q_proj.lora_A": torch.zeros(4, 16),
        "q_proj.lora_B": torch.zeros(16, 4),
        "k_proj.lora_A": torch.zeros(4, 16),
    }
    optimizer = Muon(parameters.values(), 0.1, build_frozen_masks(parameters, solved_ranks=1))
    for parameter in parameters.values():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    down, up, unmasked = parameters.values()
    assert down.any(1).tolist() == up.any(0).tolist() == [False, True, True, True]
    assert unmasked.all()
