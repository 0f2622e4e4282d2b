import json
import subprocess
import sys

import numpy as np
import pytest

from judge_eval import choose_cascade
from judge_eval.cascades import CascadeGoal, CascadeOutcomes, choose_threshold
from judge_eval.cascades.guarantee import is_mean_below
from judge_serve import EngineError, InputError, Judge
from tests.conftest import ROOT
from tests.eval.factories import make_examples
from tests.fake_apis import FakeApi
from tests.fakes import RUBRICS


def simulate_outcomes(rng, group_count, copies=1):
    """A calibrated first judge, and a second that has 95% accuracy.

    A group's rows are exact copies: the maximum within-group dependence.
    """
    confidence = rng.uniform(0.5, 1, group_count)
    is_correct = rng.random(group_count) < confidence, rng.random(group_count) < 0.95
    return CascadeOutcomes(
        *(np.repeat(column, copies) for column in (range(group_count), confidence, *is_correct))
    )


def compute_population_rates(threshold):
    """Return the population escalation rate and agreement at `threshold`."""
    escalation_rate = max(0, 2 * threshold - 1)
    return escalation_rate, escalation_rate * 0.95 + (1 - escalation_rate) * (
        1 + max(threshold, 0.5)
    ) / 2


@pytest.mark.parametrize(
    ("goal", "meets_goal"),
    [
        (CascadeGoal("target", 0.87), lambda escalation_rate, agreement: agreement >= 0.87),
        (CascadeGoal("within", 0.06), lambda escalation_rate, agreement: agreement >= 0.89),
        (CascadeGoal("budget", 0.3), lambda escalation_rate, agreement: escalation_rate <= 0.3),
    ],
    ids=["target", "within", "budget"],
)
def test_guarantee_holds_with_dependent_rows_and_selects_a_threshold(goal, meets_goal):
    rng = np.random.default_rng(0)
    thresholds = [choose_threshold(simulate_outcomes(rng, 300, copies=4), goal) for _ in range(120)]
    results = [
        compute_population_rates(threshold) for threshold in thresholds if threshold is not None
    ]
    assert sum(not meets_goal(*result) for result in results) <= 0.1 * len(thresholds)
    assert len(results) >= 0.9 * len(thresholds)
    assert 0.2 < np.median([escalation_rate for escalation_rate, _ in results]) < 0.65


@pytest.mark.parametrize(("limit", "size"), [(0.02, 200), (0.3, 30), (0.5, 500)])
def test_type_one_error_is_controlled_at_the_boundary(limit, size):
    losses = np.random.default_rng(0).random((2000, size)) < limit
    assert np.mean([is_mean_below(row.astype(float), limit, 0.1) for row in losses]) <= 0.1


def test_budget_holds_by_row_when_large_groups_have_low_confidence():
    confidence = np.random.default_rng(0).uniform(0.5, 1, 400)
    sizes = np.where(confidence < 0.7, 5, 1)
    columns = range(400), confidence, np.ones(400), np.ones(400)
    outcomes = CascadeOutcomes(*(np.repeat(column, sizes) for column in columns))
    assert (
        0.25
        < outcomes.is_escalated(choose_threshold(outcomes, CascadeGoal("budget", 0.3))).mean()
        <= 0.3
    )


def test_duplicated_groups_certify_no_threshold():
    perfect = CascadeOutcomes(np.repeat(range(5), 200), *np.ones((3, 1000)))
    assert choose_threshold(perfect, CascadeGoal("target", 0.9)) is None


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    outcomes = simulate_outcomes(np.random.default_rng(1), 500)
    files = {"golden": [], "first": [], "second": []}
    for n, confidence in enumerate(outcomes.confidence):
        files["golden"].append({"input": f"q{n}", "response": "r", "label": "pass"})
        p = confidence if outcomes.first_correct[n] else 1 - confidence
        files["first"].append({"probs": {"pass": p, "fail": 1 - p}})
        files["second"].append({"label": "pass" if outcomes.second_correct[n] else "fail"})
    for name, rows in files.items():
        lines = [json.dumps({"id": str(n), **row}) for n, row in enumerate(rows)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(lines))
    (tmp_path / "r.yaml").write_text("correct: {kind: pass_fail, criteria: Right.}")
    monkeypatch.chdir(tmp_path)
    return ["golden.jsonl", "--first=first.jsonl", "--second=second.jsonl", "--rubrics=r.yaml"]


@pytest.mark.parametrize("goal", ["--target=0.85", "--within=0.08", "--budget=0.5"])
def test_written_cascade_matches_the_reported_rates(cli, arguments, goal):
    result = cli("cascade", *arguments, goal, "--out=deep/cascade.yaml")
    verdicts = Judge.load("deep/cascade.yaml", "r.yaml").run("golden.jsonl")
    escalation_rate = np.mean([verdict.details["stage"] == "second" for verdict in verdicts])
    assert 0.2 < escalation_rate <= 0.55
    assert f"{escalation_rate:.1%}" in result.out
    assert np.mean([verdict.label == "pass" for verdict in verdicts]) >= 0.85
    assert "--overwrite" in cli("cascade", *arguments, goal, "--out=deep/cascade.yaml").err


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ([], "exactly one"),
        (["--target=90"], "below 1"),
        (["--target=0.99"], "best agreement was"),
        (["--budget=0.1", "--always-send=fail"], "at any threshold"),
        (["--target=0.8", "--first=second.jsonl"], "no probabilities"),
    ],
)
def test_infeasible_goal_writes_nothing(cli, arguments, tmp_path, extra, message):
    result = cli("cascade", *arguments, *extra, "--out=cascade.yaml")
    assert (result.code, message in result.err) == (2, True)
    assert not (tmp_path / "cascade.yaml").exists()


def test_threshold_is_rejected_for_a_changed_rubric(cli, arguments):
    cli("cascade", *arguments, "--budget=0.5", "--out=cascade.yaml")
    with pytest.raises(InputError, match="another wording"):
        Judge.load("cascade.yaml", {"correct": {"kind": "pass_fail", "criteria": "Kind."}})


def test_both_judges_share_one_spending_cap(tmp_path):
    # A call costs 20, and the 30 of them fit under the cap only if each judge has a separate cap.
    pricing = {"prices": {"input": 0, "output": 1e6}, "max_output_tokens": 20}
    with FakeApi() as api:
        api.write_endpoint_file(tmp_path, **pricing)
        (tmp_path / "first.yaml").write_text("panel: {judges: [endpoint.yaml], samples: 2}")
        second = api.write_endpoint_file(tmp_path, name="second.yaml", model="other", **pricing)
        with pytest.raises(EngineError, match="spending cap"):
            choose_cascade(
                make_examples(10),
                tmp_path / "first.yaml",
                second,
                RUBRICS,
                target=0.5,
                max_cost=500,
            )
    assert len(api.requests) == 25


def test_cross_fit_script_meets_its_budget(arguments):
    script = ROOT / "scripts" / "benchmarks" / "cascade_cross_fit.py"
    out = subprocess.check_output([sys.executable, script, *arguments], text=True)
    row = next(line for line in out.splitlines() if "--budget" in line)
    assert 60 <= float(row.split("%")[0].split()[-1]) < 75


def test_rubric_file_is_never_overwritten(cli, arguments):
    result = cli("cascade", *arguments, "--budget=0.5", "--out=x/../r.yaml", "--overwrite")
    assert (result.code, "one of the inputs" in result.err) == (2, True)
