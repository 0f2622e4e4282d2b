"""The conversion of engine outputs to verdicts."""

import subprocess
import sys

import pytest
import torch

from judge_core.modeling.loader import round_stochastically
from judge_serve import Judge
from judge_serve.engines.base import EngineOutput
from judge_serve.judges.local import share_base_models
from tests.fakes import RUBRICS, make_function_judge, make_item
from tests.golden_sets import make_golden_rows


def test_swapping_the_responses_mirrors_the_verdict(tiny_judge):
    item = make_item("better", response_a="answer bad", response_b="answer good")
    identical_pair = make_item("better", response_a="answer", response_b="answer")
    first, second, equal = Judge.load(tiny_judge).judge_batch(
        [item, item.swap_responses(), identical_pair]
    )
    assert (first.label, second.label, equal.label) == ("B", "A", "tie")
    assert first.probs["A"] == second.probs["B"]
    assert first.probs["tie"] == pytest.approx(second.probs["tie"], abs=1e-12)


@pytest.mark.parametrize("answer", ["A", [0.8, 0.1, 0.1]])
def test_a_judge_that_always_prefers_the_first_gives_a_tie(answer):
    (verdict,) = make_function_judge(lambda _: answer).judge_batch([make_item("better")])
    assert (verdict.label, verdict.orders) == ("tie", {"ab": "A", "ba": "B"})


def test_a_failed_order_is_a_failure_and_not_a_tie():
    judge = make_function_judge(
        lambda r: "A" if r.item.response_a == "a" else EngineOutput(error="refused")
    )
    (verdict,) = judge.judge_batch([make_item("better")])
    assert (verdict.label, verdict.error) == (None, "refused")


def test_a_score_is_the_expected_value():
    (verdict,) = make_function_judge(lambda _: [0, 0, 0.25, 0.5, 0.25]).judge_batch(
        [make_item("quality")]
    )
    assert (verdict.label, verdict.score) == (4, 4.0)


def test_only_the_fitted_rubrics_are_calibrated(tiny_judge):
    edited = {"kind": "pass_fail", "criteria": "Something else."}
    assert Judge.load(tiny_judge).grade(input="q", response="r", rubric="correct").calibrated
    judge = Judge.load(tiny_judge, {"correct": edited})
    assert judge.grade(input="q", response="r", rubric="correct").calibrated is False


def test_an_overlong_row_fails_without_affecting_others(tiny_judge):
    items = [make_item(response="x " * 5000), make_item(id=2, response="answer good")]
    failed, succeeded = Judge.load(tiny_judge).judge_batch(items)
    assert (failed.label, succeeded.label) == (None, "pass")
    assert "too long" in failed.error


def test_judges_that_share_a_base_model_give_unchanged_verdicts(tiny_judge, tiny_base):
    def compute_pass_probs(shared):
        judges = [Judge.load(j, RUBRICS, precision="float32") for j in (tiny_judge, tiny_base)]
        share_base_models(judges if shared else [])
        return [v.probs["pass"] for judge in judges * 2 for v in judge.run(make_golden_rows(2))]

    assert compute_pass_probs(shared=True) == pytest.approx(
        compute_pass_probs(shared=False), abs=1e-4
    )


def test_merging_into_bfloat16_keeps_small_changes_on_average():
    changed = torch.ones(200, 200) + 2**-10
    assert changed.bfloat16().float().mean() == 1
    assert round_stochastically(changed).bfloat16().double().mean() - 1 == pytest.approx(
        2**-10, rel=0.1
    )


def test_importing_and_help_load_no_heavy_library():
    script = """
import contextlib, sys, judge_serve, judge_eval, judge_train, judge_cli.main
with contextlib.suppress(SystemExit):
    judge_cli.main.main(["--help"])
print(sorted({"torch", "transformers", "openai", "anthropic", "scipy"} & set(sys.modules)))
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert process.stdout.splitlines()[-1] == "[]"
