"""Every metric against an independent library."""

import krippendorff
import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from judge_core.schema.calibration import build_verdict
from judge_core.schema.rubric import load_rubrics
from judge_eval.metrics import compute_agreement, compute_paired_difference
from judge_eval.metrics.evaluation_set import EvaluationSet
from judge_eval.metrics.inter_rater import InterRaterAgreement
from tests.eval.factories import make_examples, make_verdict, make_verdicts
from tests.fakes import RUBRICS, make_example

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def get_values(intervals):
    return {name: interval.value for name, interval in intervals.items()}


def compute_metrics(rubric, gold, labels):
    examples = [make_example(label, rubric, row) for row, label in enumerate(gold)]
    return get_values(
        compute_agreement(examples, list(map(make_verdict, examples, labels, strict=True)))
    )


def compute_reference_alpha(table, level):
    return krippendorff.alpha(np.array(table, dtype=float), level_of_measurement=level)


@given(st.data(), st.sampled_from(["correct", "stance", "better"]))
def test_classification_metrics_match_scikit_learn(data, rubric):
    labels = RUBRICS[rubric].labels
    gold = [*labels[:2], *data.draw(st.lists(st.sampled_from(labels), max_size=30))]
    predicted = [data.draw(st.sampled_from([*labels, None])) for _ in gold]
    assume(any(predicted))
    actual = compute_metrics(rubric, gold, predicted)
    classes = [label or "missing" for label in predicted]
    present = [label for label in labels if label in gold or label in predicted]
    codes = [[[*labels, "missing"].index(label) for label in column] for column in (gold, classes)]
    expected = {
        "accuracy": metrics.accuracy_score(gold, classes),
        "kappa": metrics.cohen_kappa_score(gold, classes),
        "macro_f1": metrics.f1_score(gold, classes, labels=present, average="macro"),
        "alpha": compute_reference_alpha(codes, "nominal"),
        "coverage": 1 - predicted.count(None) / len(gold),
    }
    if rubric == "correct":
        recalls = metrics.recall_score(gold, classes, labels=["fail", "pass"], average=None)
        expected["tpr"], expected["tnr"] = recalls
        [precision] = metrics.precision_score(gold, classes, labels=["fail"], average=None)
        expected["precision"] = precision if "fail" in classes else None
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("fractional", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_score_metrics_match_scipy_on_answered_rows(seed, fractional):
    rng = np.random.default_rng(seed)
    gold = rng.integers(3, 16, 120) / 3
    scores = np.clip(gold + rng.normal(size=120), 1, 5)
    scores = scores if fractional else scores.round()
    examples = [make_example(label, "quality", row) for row, label in enumerate(gold)]
    verdicts = [make_verdict(e, round(s), score=s) for e, s in zip(examples, scores, strict=True)]
    verdicts[:20] = [make_verdict(example, None, error="timed out") for example in examples[:20]]
    x, y = gold[20:], scores[20:]
    levels = x.round().astype(int), y.round().astype(int)
    assert get_values(compute_agreement(examples, verdicts)) == pytest.approx(
        {
            "spearman": stats.spearmanr(x, y).statistic,
            "pearson": stats.pearsonr(x, y).statistic,
            "kendall": stats.kendalltau(x, y).statistic,
            "mae": metrics.mean_absolute_error(x, y),
            "weighted_kappa": metrics.cohen_kappa_score(
                *levels, labels=range(1, 6), weights="quadratic"
            ),
            "alpha": compute_reference_alpha([x, y], "interval"),
            "coverage": 100 / 120,
        }
    )


@pytest.mark.parametrize("rubric", ["correct", "stance"])
def test_brier_and_ece_match_references(rubric):
    rng, labels = np.random.default_rng(0), RUBRICS[rubric].labels
    gold, probs = rng.integers(len(labels), size=200), rng.dirichlet([1] * len(labels), 200)
    examples = [make_example(labels[index], rubric, row) for row, index in enumerate(gold)]
    actual = compute_agreement(
        examples, list(map(build_verdict, (e.item for e in examples), probs, strict=True))
    )
    assert actual["brier"].value == pytest.approx(metrics.brier_score_loss(gold, probs))
    confidence, is_correct = probs.max(1), probs.argmax(1) == gold
    bin_errors = stats.binned_statistic(
        confidence, is_correct - confidence, "sum", np.linspace(0, 1, 11)
    ).statistic
    assert actual["ece"].value == pytest.approx(abs(bin_errors).sum() / 200)


@pytest.mark.parametrize(("rubric", "level"), [("stance", "nominal"), ("quality", "interval")])
def test_inter_rater_alpha_matches_krippendorff_with_missing_votes(rubric, level):
    rng, labels = np.random.default_rng(0), RUBRICS[rubric].labels
    table = np.where(rng.random((4, 80)) < 0.6, *(rng.integers(3, size=s) for s in (80, (4, 80))))
    table = np.where((rng.random((4, 80)) < 0.3) & (np.arange(4) > 0)[:, None], np.nan, table)
    votes_by_row = [
        {f"r{r}": labels[int(v)] for r, v in enumerate(row) if v >= 0} for row in table.T
    ]
    examples = [make_example(votes, rubric, row) for row, votes in enumerate(votes_by_row)]
    actual = InterRaterAgreement(examples, EvaluationSet.from_examples(examples)).sample_alpha()
    assert actual.draws[0] == pytest.approx(compute_reference_alpha(table, level))


def test_rater_offset_does_not_lower_leave_one_out_correlation():
    votes_by_row = [{"harsh": 1 + row % 3, "lenient": 3 + row % 3} for row in range(60)]
    examples = [make_example(votes, "quality", row) for row, votes in enumerate(votes_by_row)]
    actual = InterRaterAgreement(
        examples, EvaluationSet.from_examples(examples)
    ).sample_leave_one_out()
    assert (actual["spearman"].draws[0], actual["mae"].draws[0]) == pytest.approx((1, 2))


def test_scores_are_compared_on_the_rows_that_both_answered():
    examples = [make_example(1 + row % 5, "quality", row) for row in range(40)]
    first = [
        make_verdict(e, 6 - e.gold_label if row < 20 else e.gold_label)
        for row, e in enumerate(examples)
    ]
    second = [make_verdict(e, None if row < 20 else e.gold_label) for row, e in enumerate(examples)]
    assert compute_paired_difference(examples, first, second)["spearman"].value == pytest.approx(0)


def test_undecided_pair_is_an_error_without_ties():
    strict = load_rubrics({"p": {"kind": "pairwise", "ties": False, "criteria": "Better."}})["p"]
    actual = compute_metrics(strict, "ABAB", ["A", "B", "tie", "tie"])
    assert (actual["accuracy"], actual["coverage"]) == (0.5, 1)


def test_an_undefined_metric_has_a_reason_and_no_value():
    examples = make_examples(20, fail_every=1)
    actual = compute_agreement(examples, make_verdicts(examples))
    assert actual["tnr"].to_dict() == dict.fromkeys(("value", "low", "high")) | {
        "reason": "no row is labelled pass"
    }
    assert actual["kappa"].value is None


@pytest.mark.parametrize("decimals", [1, 6])
def test_auroc_matches_scikit_learn(decimals):
    rng, examples = np.random.default_rng(0), make_examples(300, fail_every=4)
    is_failure = np.array([example.gold_label == "fail" for example in examples])
    fail_probs = (0.01 + 0.7 * rng.random(300) + 0.27 * is_failure).round(decimals) * 0.99
    verdicts = [
        build_verdict(e.item, [1 - p, p]) for e, p in zip(examples, fail_probs, strict=True)
    ]
    auroc = compute_agreement(examples, verdicts)["auroc"]
    assert auroc.value == pytest.approx(metrics.roc_auc_score(is_failure, fail_probs))
    assert auroc.low < auroc.value < auroc.high
