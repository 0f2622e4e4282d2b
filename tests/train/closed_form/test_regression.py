"""Ridge regression and head selection on synthetic hidden states."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from judge_train.closed_form import ridge
from judge_train.closed_form.features import Features
from judge_train.closed_form.head import fit_verdict_head
from tests.fakes import make_example

HIDDEN_SIZE = 16
POINTWISE_RENDERER = SimpleNamespace(is_pointwise=lambda rubric: rubric.is_pairwise)


@pytest.mark.parametrize("feature_count", [10, 50])
def test_out_of_fold_predictions_equal_refits_without_the_group(feature_count):
    rng = np.random.default_rng(0)
    features, targets = rng.normal(size=(30, feature_count)), rng.normal(size=(30, 2))
    groups = np.arange(30) % 7

    def solve_directly(mask):
        gram = features[mask].T @ features[mask] + 0.3 * feature_count * np.eye(feature_count)
        return np.linalg.solve(gram, features[mask].T @ targets[mask])

    solution = ridge.fit_ridge(features, targets, groups.tolist(), np.ones(30, bool), [0.3])
    np.testing.assert_allclose(solution.coefficients, solve_directly(groups >= 0), atol=1e-9)
    for group in range(7):
        expected = features[groups == group] @ solve_directly(groups != group)
        actual = solution.out_of_fold_predictions[groups == group]
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def simulate_features(rubric, layer_index, source, count=600, seed=0):
    """Return examples whose label is encoded at one depth, in the last token or in the mean."""
    rng = np.random.default_rng(seed)
    examples, states = [], {}
    for index in range(count):
        state = 5 + rng.normal(size=(2 if rubric == "better" else 1, 3, 2, HIDDEN_SIZE))
        state[..., -1] += 100  # Language models have such large, nearly constant coordinates.
        signal = state[:, layer_index, source, 0] - 5 + 0.3 * rng.normal(size=len(state))
        label = {
            "correct": "pass" if signal[0] > 0.7 else "fail",
            "quality": int(np.clip(np.round(3 + signal[0]), 1, 5)),
            "better": "A" if signal[0] > signal[-1] else "B",
        }[rubric]
        examples.append(make_example(label, rubric, f"{seed}-{index}"))
        states[examples[-1].item] = list(state)
    return examples, Features(POINTWISE_RENDERER, [4, 6, 8], states)


def compute_accuracy(head, examples, features):
    probs = head.predict_probs([example.item for example in examples], features)
    return np.mean(np.argmax(probs, 1) == np.argmax([e.target_probs for e in examples], 1))


@pytest.mark.parametrize(
    ("rubric", "minimum"), [("correct", 0.85), ("quality", 0.65), ("better", 0.85)]
)
@pytest.mark.parametrize(("layer_index", "source"), [(1, 0), (2, 1)])
def test_the_informative_depth_and_source_are_selected(rubric, minimum, layer_index, source):
    head = fit_verdict_head(*simulate_features(rubric, layer_index, source))
    assert head.layer_count == [4, 6, 8][layer_index]
    assert len(head.weights[rubric]) == source + 1
    assert compute_accuracy(head, *simulate_features(rubric, layer_index, source, seed=1)) > minimum


def test_uninformative_features_give_the_label_prior():
    examples, features = simulate_features("correct", 0, 0)
    labels = np.random.default_rng(2).choice(["pass", "fail"], len(examples), p=[0.8, 0.2])
    examples = [replace(row, label=str(label)) for row, label in zip(examples, labels, strict=True)]
    pass_probs = np.array(fit_verdict_head(examples, features).out_of_fold_probs)[:, 0]
    assert pass_probs.mean() == pytest.approx(np.mean(labels == "pass"), abs=0.03)
    assert pass_probs.std() < 0.06


def test_a_prior_head_is_retained_when_new_rows_are_few():
    prior = fit_verdict_head(*simulate_features("correct", 0, 0))
    examples, features = simulate_features("correct", 0, 0, count=14, seed=1)
    features = replace(features, layer_counts=[4])
    test_set = simulate_features("correct", 0, 0, seed=2)
    with_prior = compute_accuracy(fit_verdict_head(examples, features, prior.weights), *test_set)
    assert with_prior > 0.85 > compute_accuracy(fit_verdict_head(examples, features), *test_set)


def test_few_trusted_rows_correct_a_systematic_error_of_the_other_labels():
    rng = np.random.default_rng(0)
    features, is_trusted = rng.normal(size=(1000, 8)), np.arange(1000) < 40
    expected = features[:, :1]
    targets = expected + np.where(is_trusted[:, None], 0, features[:, 1:2])
    single, corrected = (
        fit(features, targets, range(1000), is_trusted)
        for fit in (ridge.fit_ridge, ridge.fit_two_stage_ridge)
    )
    assert np.square(features @ single.coefficients - expected).mean() > 0.5
    assert np.square(features @ corrected.coefficients - expected).mean() < 0.02
    errors = (corrected.out_of_fold_predictions - targets)[is_trusted]
    assert np.square(errors).mean() == pytest.approx(corrected.squared_error)
