"""Fitted calibrations, and the verdicts that they give."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from judge_core.schema.calibration import Calibration, compute_tie_evidence
from judge_core.schema.rubric import Rubric
from judge_serve.judges.engine import EngineJudge
from judge_train.calibration import fit_calibrations
from tests.fakes import RUBRICS, FunctionEngine, make_example, make_item

PAIR_PROBS = [0.6, 0.3, 0.1]


def test_calibration_corrects_overconfidence_and_bias():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(3000, 2))
    true_probs = softmax(logits, axis=1)
    examples = [make_example("pass" if rng.random() < p else "fail") for p in true_probs[:, 0]]
    raw_probs = softmax(4 * logits + [2, 0], axis=1)
    fitted = fit_calibrations(examples, raw_probs.tolist())["correct"]
    actual = np.array([fitted.calibrate_probs(make_item(), row) for row in raw_probs])
    assert actual == pytest.approx(true_probs, abs=0.04)


def test_calibration_has_no_position_bias():
    examples = [make_example("A", "better")] * 30
    assert fit_calibrations(examples, [[0.3, 0.3, 0.4]] * 30)["better"].bias[:2] == [0, 0]


def fit_pair_calibration(similar_label, different_label):
    similar = {"response_a": "Find the policy details.", "response_b": "Find the policy details"}
    different = {"response_a": "Open the billing page.", "response_b": "I do not know."}
    examples = [make_example(similar_label, "better", **similar)] * 20
    examples += [make_example(different_label, "better", **different)] * 60
    return fit_calibrations(examples, [PAIR_PROBS] * len(examples))["better"]


@pytest.mark.parametrize(
    ("similar_label", "expected"), [("tie", ["tie", "tie", "A"]), ("A", ["A", "A", "A"])]
)
def test_near_duplicates_tie_only_if_the_labels_say_so(similar_label, expected):
    stored = fit_pair_calibration(similar_label, "A").model_dump_json()
    calibration = {RUBRICS["better"].fingerprint: Calibration.model_validate_json(stored)}
    pairs = [
        ("The refund takes five days.", "The refund takes five days"),
        ("退款将在五个工作日内退回到您的银行账户", "退款将在五个工作日内退回到您的银行账户。"),
        ("The refund takes five days.", "Ask somebody else."),
    ]
    preferred = {first for first, _ in pairs}
    engine = FunctionEngine(
        lambda request: PAIR_PROBS if request.item.response_a in preferred else [0.3, 0.6, 0.1]
    )
    items = [make_item("better", a + b, response_a=a, response_b=b) for a, b in pairs]
    verdicts = EngineJudge(engine, RUBRICS, calibration=calibration).judge_all(items)
    assert [verdict.label for verdict in verdicts] == expected


def test_a_confident_preference_between_near_duplicates_stands():
    working = "There are 15 boxes with 6 pens in each box, so the number of pens is"
    pair = make_item("better", response_a=f"{working} 90.", response_b=f"{working} 96.")
    calibration = fit_pair_calibration("tie", "A")
    assert np.argmax(calibration.calibrate_probs(pair, PAIR_PROBS)) == 2
    assert np.argmax(calibration.calibrate_probs(pair, [0.94, 0.02, 0.04])) == 0


@pytest.mark.parametrize(
    "rubric", [RUBRICS["correct"], Rubric(name="r", kind="pairwise", criteria="c", ties=False)]
)
def test_a_rubric_without_ties_stores_no_similarity_weight(rubric):
    fields = {"response_a": "same", "response_b": "same."} if rubric.is_pairwise else {}
    examples = [make_example(rubric.labels[1], rubric, **fields)] * 10
    calibration = fit_calibrations(examples, [[0.4, 0.6]] * 10)[rubric.name]
    assert calibration.model_dump().keys() == {"slope", "bias", "rows"}


@given(st.text(), st.text(), st.floats(0, 1), st.floats(0, 1))
def test_tie_evidence_is_symmetric_and_greatest_for_equal_responses(first, second, a, b):
    pair = make_item("better", response_a=first, response_b=second)
    evidence = compute_tie_evidence(pair, [a, b])
    assert 0 <= evidence == compute_tie_evidence(pair.swap_responses(), [b, a]) <= 1
    assert compute_tie_evidence(replace(pair, response_b=first), [a, a]) == 1


def test_the_tie_evidence_of_stored_calibrations_is_unchanged():
    pair = make_item("better", response_a="abcd", response_b="abcD")  # 2 of 4 trigrams are shared.
    assert compute_tie_evidence(pair, [0.6, 0.2, 0.2]) == pytest.approx(0.5**4 * 0.75)
