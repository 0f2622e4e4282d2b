"""Pairs whose responses are scored separately."""

import math

import pytest
import torch

from judge_core.modeling.loader import load_base_model
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.weights import Weights
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import Rubric
from judge_serve.engines.local.engine import LocalEngine
from judge_serve.judges.local import LocalJudge
from judge_serve.options import JudgeOptions
from judge_train.config import FitConfig
from judge_train.data.tokenization import TokenizedDataset
from judge_train.gradient.distributed import create_accelerator, iter_rank_batches
from judge_train.gradient.loss import get_verdict_logits
from tests.fakes import RUBRICS, make_example, make_item

NO_TIES = Rubric(name="strict", kind="pairwise", ties=False, criteria="Which is right.")
ALL_RUBRICS = RUBRICS | {"strict": NO_TIES}


@pytest.fixture
def judge(tiny_base):
    template = PromptTemplate.for_tuning(pairs_alone=True)
    options = JudgeOptions(precision="float32", feedback_tokens=8)
    engine = LocalEngine(Weights.resolve(str(tiny_base)), template, ALL_RUBRICS, options)
    return LocalJudge(engine, ALL_RUBRICS)


def make_pair(response_a, response_b, rubric="better"):
    return make_item(rubric, response_a=response_a, response_b=response_b)


def get_margin(verdict):
    return math.log(verdict.probs["A"] / verdict.probs["B"])


def test_margins_are_additive_and_equal_responses_tie(judge):
    ab, bc, ac, aa = judge.judge_batch([make_pair(*texts) for texts in ("ab", "bc", "ac", "aa")])
    assert abs(get_margin(ab)) > 0.01
    assert get_margin(ab) + get_margin(bc) == pytest.approx(get_margin(ac))
    assert ab.orders == {"ab": ab.label, "ba": ab.label}
    assert aa.label == "tie"


@pytest.mark.parametrize("use_trees", [True, False])
def test_training_and_inference_compute_the_same_probabilities(judge, tmp_path, use_trees):
    examples = [
        make_example("A", rubric, row, response_a=f"good {row} " * row, response_b="bad")
        for row, rubric in enumerate(["better", NO_TIES, "better", NO_TIES])
    ] + [make_example(4, "quality")]
    verdicts = judge.judge_batch([example.item for example in examples])
    engine = judge.local_engine
    model = load_base_model(engine.weights, "float32", torch.device("cpu"))
    # At this budget, each response would be in a separate batch if pairs were not kept together.
    runner = ModelRunner(model, batch_tokens=16)
    if not use_trees:
        runner.disable_prefix_trees()
    samples = TokenizedDataset(examples, engine.renderer, 0).get_samples(range(len(examples)))
    training_probs = {}
    for batch in iter_rank_batches(runner, samples, create_accelerator(FitConfig(), str(tmp_path))):
        logits = get_verdict_logits(runner.forward_batch(batch.queries), batch.samples)
        for sample, probs in zip(batch.samples, logits.softmax(-1), strict=True):
            if sample.pair_offset >= 0:
                training_probs[sample.example_index] = probs[: len(sample.target)].tolist()
    for index, verdict in enumerate(verdicts):
        assert training_probs[index] == pytest.approx(list(verdict.probs.values()), abs=1e-4)


def test_two_extreme_probabilities_keep_their_margin(judge, monkeypatch):
    probs = [[1.0, 1e-20], [1.0, 1e-22]]
    monkeypatch.setattr(judge.local_engine.backend, "compute_label_probs", lambda *_: probs)
    (verdict,) = judge.judge_batch([make_pair("a", "b")])
    assert get_margin(verdict) == pytest.approx(math.log(0.01))


def test_an_overlong_response_fails_only_its_pair(judge):
    failed, valid = judge.judge_batch([make_pair("a", "long " * 2000), make_pair("a", "b")])
    assert failed.label is None
    assert "too long" in failed.error
    assert valid.label


def test_feedback_before_keeps_the_pointwise_verdict(judge):
    (direct,) = judge.judge_batch([make_pair("a", "b")], "none")
    (reasoned,) = judge.judge_batch([make_pair("a", "b")], "before")
    assert reasoned.probs == pytest.approx(direct.probs)
    assert reasoned.feedback


def test_a_few_shot_pair_becomes_a_failing_and_a_passing_example(judge):
    example = {"response_a": "x", "response_b": "y", "label": "B"}
    rubric = Rubric(name="few_shot", kind="pairwise", criteria="Which helps.", examples=[example])
    item, _ = judge.local_engine.renderer.get_scored_items(make_pair("a", "b", rubric))
    assert [(e.response, e.label) for e in item.rubric.examples] == [("x", "fail"), ("y", "pass")]
