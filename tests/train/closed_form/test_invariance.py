"""A head's constraints against distractions, on synthetic hidden states."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from judge_train.closed_form.features import Features
from judge_train.closed_form.head import fit_verdict_head
from judge_train.data.contrasts import Contrast
from tests.fakes import make_example

HIDDEN_SIZE = 16
CASES = [("correct", False), ("quality", False), ("better", True), ("better", False)]


def simulate_fit_inputs(rubric, is_pointwise, tone_weight):
    """The labels depend on coordinate 0 and, by `tone_weight`, on coordinate 1, which is tone."""
    rng = np.random.default_rng(0)
    examples, states, contrasts = [], {}, []
    for index in range(600):
        state = rng.normal(size=(2 if rubric == "better" else 1, 1, 2, HIDDEN_SIZE))
        state[:, 0, 1, 1] = state[:, 0, 0, 1]  # Both sources show the tone.
        shift = np.zeros_like(state)
        shift[0, 0, :, 1] = 4
        if rubric == "better" and not is_pointwise:  # The second prompt has the swapped order.
            state[1], shift[1] = -state[0], -shift[0]
        state[..., -1] += 100  # A large, nearly constant coordinate acts as the intercept.
        signal = state[:, 0, 0, :2] @ [1, tone_weight] + 0.3 * rng.normal(size=len(state))
        label = {
            "correct": "pass" if signal[0] > 0 else "fail",
            "quality": int(np.clip(np.round(3 + signal[0]), 1, 5)),
            "better": "A" if signal[0] > signal[-1] else "B",
        }[rubric]
        examples.append(make_example(label, rubric, index))
        item = examples[-1].item
        states[item] = list(state)
        if index < 30:
            contrasts.append(Contrast("tone", item, replace(item, id=f"{index}-confident")))
            states[contrasts[-1].treatment] = list(state + shift)
    renderer = SimpleNamespace(is_pointwise=lambda _: is_pointwise)
    return examples, Features(renderer, [4], states), contrasts


def compute_largest_change(head, features, contrasts):
    _, controls, treatments = zip(*contrasts, strict=True)
    probs = [head.predict_probs(items, features) for items in (controls, treatments)]
    return np.abs(np.subtract(*probs)).max()


@pytest.mark.parametrize(("rubric", "is_pointwise"), CASES)
def test_a_gain_that_the_labels_barely_support_is_removed(rubric, is_pointwise):
    examples, features, contrasts = simulate_fit_inputs(rubric, is_pointwise, tone_weight=0.05)
    assert compute_largest_change(fit_verdict_head(examples, features), features, contrasts) > 0.02
    head = fit_verdict_head(examples, features, contrasts=contrasts)
    assert compute_largest_change(head, features, contrasts) < 1e-6
    assert head.record["distractions"][rubric]["tone"]["removed"]


@pytest.mark.parametrize(("rubric", "is_pointwise"), CASES)
@pytest.mark.parametrize("tone_weight", [0.3, -0.1])
def test_a_required_gain_and_any_penalty_are_kept(rubric, is_pointwise, tone_weight):
    examples, features, contrasts = simulate_fit_inputs(rubric, is_pointwise, tone_weight)
    head = fit_verdict_head(examples, features, contrasts=contrasts)
    assert (head.weights[rubric] == fit_verdict_head(examples, features).weights[rubric]).all()
    entry = head.record["distractions"][rubric]["tone"]
    assert (entry["gain"] > 0, entry["removed"]) == (tone_weight > 0, False)


@pytest.mark.parametrize(("rubric", "is_pointwise"), CASES)
def test_a_rubric_about_tone_keeps_its_gain_at_any_error(rubric, is_pointwise, monkeypatch):
    monkeypatch.setattr("judge_train.closed_form.invariance.MAX_ERROR_INCREASE", np.inf)
    for tone_weight, expected in [(0.3, True), (2, False)]:
        examples, features, contrasts = simulate_fit_inputs(rubric, is_pointwise, tone_weight)
        head = fit_verdict_head(examples, features, contrasts=contrasts)
        assert head.record["distractions"][rubric]["tone"]["removed"] == expected


def test_an_earlier_head_cannot_pass_on_its_gain():
    prior = fit_verdict_head(*simulate_fit_inputs("correct", False, tone_weight=0.2)[:2]).weights
    examples, features, contrasts = simulate_fit_inputs("correct", False, tone_weight=0.05)
    head = fit_verdict_head(examples, features, prior, contrasts=contrasts)
    assert head.record["distractions"]["correct"]["tone"]["removed"]
    assert compute_largest_change(head, features, contrasts) < 1e-6
