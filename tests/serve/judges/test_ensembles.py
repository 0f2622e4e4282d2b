import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from judge_core.schema.rubric import SWAPPED_LABELS
from judge_core.schema.verdict import Usage
from judge_serve import InputError, Judge, load_rubrics
from judge_serve.engines.base import EngineOutput
from judge_serve.judges.cascade import Cascade
from judge_serve.judges.panel import Panel
from tests.fakes import RUBRICS, make_function_judge, make_item
from tests.serving import run_server

TRANSIENT_FAILURE = EngineOutput(error="refused")
PERMANENT_FAILURE = EngineOutput(error="filtered", details={"lasting": True})


def make_constant_judge(answer):
    return make_function_judge(lambda _: answer)


def get_panel_verdict(outputs, combine, rubric="correct"):
    panel = Panel(
        {str(n): make_constant_judge(answer) for n, answer in enumerate(outputs)}, combine
    )
    return panel.judge_batch([make_item(rubric)])[0]


def test_average_weights_by_confidence_and_majority_counts_labels():
    outputs = [[0.99, 0.01], [0.4, 0.6], [0.41, 0.59]]
    average, majority = (get_panel_verdict(outputs, combine) for combine in ("average", "majority"))
    assert (average.label, average.confidence) == ("pass", pytest.approx(0.6))
    assert (majority.label, majority.confidence) == ("fail", pytest.approx(2 / 3))
    assert majority.details == {
        "votes": {"0": "pass", "1": "fail", "2": "fail"},
        "disagreement": pytest.approx(1 / 3),
    }
    assert get_panel_verdict(outputs[1::-1], "majority").label == "pass"


def test_scores_are_aggregated_numerically():
    average, majority = (
        get_panel_verdict([1, 1, 4], c, "quality") for c in ("average", "majority")
    )
    assert (average.label, average.score, majority.label, majority.score) == (2, 2, 1, 1)
    assert average.details["spread"] == pytest.approx(2**0.5)


@pytest.mark.parametrize("combine", ["average", "majority"])
def test_a_split_or_mostly_failed_panel_gives_no_label(combine):
    assert "split" in get_panel_verdict(["pass", "fail"], combine).error
    assert (
        get_panel_verdict(["pass", TRANSIENT_FAILURE], combine).error
        == "1 of 2 votes failed: refused"
    )
    verdict = get_panel_verdict(["fail", "fail", TRANSIENT_FAILURE], combine)
    assert (verdict.label, verdict.details["errors"]) == ("fail", {"2": "refused"})


@pytest.mark.parametrize(
    ("outputs", "is_permanent"),
    [
        (["pass", PERMANENT_FAILURE], True),
        ([TRANSIENT_FAILURE, PERMANENT_FAILURE], True),
        (["pass", "fail"], True),
        (["pass", TRANSIENT_FAILURE, PERMANENT_FAILURE], False),
        (["pass", "fail", TRANSIENT_FAILURE], False),
        (["pass", "pass", PERMANENT_FAILURE], False),
    ],
)
def test_a_panel_failure_is_permanent_if_no_retry_can_fix_it(outputs, is_permanent):
    assert get_panel_verdict(outputs, "majority").details.get("lasting", False) is is_permanent


@pytest.mark.parametrize("first", ["A", TRANSIENT_FAILURE])
def test_a_permanent_failure_of_the_second_order_makes_the_pair_permanent(first):
    judge = make_function_judge(
        lambda request: first if request.item.response_a == "a" else PERMANENT_FAILURE
    )
    [verdict] = judge.judge_batch([make_item("better")])
    assert (verdict.error, verdict.details) == ("filtered", {"lasting": True})


@given(
    st.lists(st.sampled_from(["A", "B", "tie"]), min_size=2, max_size=6),
    st.sampled_from(["average", "majority"]),
    st.booleans(),
)
def test_swapping_a_pair_mirrors_the_panel(votes, combine, ties):
    def make_voter(vote):
        return make_function_judge(
            lambda r: vote if r.item.response_a == "a" else SWAPPED_LABELS[vote]
        )

    rubric = load_rubrics({"r": {"kind": "pairwise", "criteria": "c", "ties": ties}})["r"]
    panel, item = (
        Panel({str(n): make_voter(v) for n, v in enumerate(votes)}, combine),
        make_item(rubric),
    )
    verdict, mirrored = panel.judge_batch([item, item.swap_responses()])
    assert verdict.label is not None
    assert mirrored.label == SWAPPED_LABELS[verdict.label]
    assert sum(verdict.probs.values()) == pytest.approx(1)


def test_samples_are_reasoned_and_never_repeat():
    judge = make_constant_judge(
        EngineOutput(label="pass", feedback="why", usage=Usage(input_tokens=2))
    )
    panel = Panel({"only": judge}, samples=3)
    plain, explained = (
        panel.judge_batch([make_item()], f, n)[0] for n, f in enumerate(["none", "after"])
    )
    assert [(r.sample, r.reason_first) for r in judge.engine.requests] == [
        (n, True) for n in range(6)
    ]
    assert (plain.feedback, explained.feedback, plain.usage.input_tokens) == (None, "why", 6)


@pytest.mark.parametrize(
    ("first", "second", "label", "stage", "needs_review"),
    [
        ([0.8, 0.2], "fail", "pass", "first", False),
        ([0.7, 0.3], "pass", "pass", "second", False),
        ([0.7, 0.3], "fail", "fail", "second", True),
        ([0.7, 0.3], [0.1, 0.9], "fail", "second", False),
        ([0.7, 0.3], [0.6, 0.4], "pass", "second", True),
        ([0.7, 0.3], TRANSIENT_FAILURE, None, "second", True),
        ([0.0, 1.0], "fail", "fail", "second", False),
        (TRANSIENT_FAILURE, "pass", "pass", "second", False),
        ("pass", "pass", "pass", "second", False),
    ],
)
def test_cascade_routing(first, second, label, stage, needs_review):
    cascade = Cascade(
        make_constant_judge(first), make_constant_judge(second), 0.8, always_send=["fail"]
    )
    [verdict], [first_verdict] = (
        cascade.judge_batch([make_item()]),
        make_constant_judge(first).judge_batch([make_item()]),
    )
    assert verdict.label == label
    assert verdict.details == {
        "stage": stage,
        "first_label": first_verdict.label,
        "first_confidence": first_verdict.confidence,
        "needs_review": needs_review,
    }
    assert len(cascade.second.engine.requests) == (stage == "second")


def test_a_threshold_applies_only_to_its_rubric():
    others = load_rubrics(
        {
            "correct": {"kind": "pass_fail", "criteria": "Another thing under the same name."},
            "new": {"kind": "pass_fail", "criteria": "c"},
            "short": {"kind": "rule", "max_length": 5},
        }
    )
    cascade = Cascade(
        make_constant_judge([1.0, 0.0]), make_constant_judge("fail"), {"correct": 0.5}
    )
    verdicts = cascade.judge_batch([make_item(rubric) for rubric in ("correct", *others.values())])
    assert [v.details["stage"] for v in verdicts] == ["first", "second", "second", "first"]


def test_each_member_keeps_its_batch_size():
    first, second, sizes = make_constant_judge([0.6, 0.4]), make_constant_judge("pass"), []
    first.batch_size, infer = 2, first.engine.infer
    first.engine.infer = lambda requests: sizes.append(len(requests)) or infer(requests)
    verdicts = Cascade(first, second, 0.9).judge_batch([make_item(id=n) for n in range(5)])
    assert sizes == [2, 2, 1] and [verdict.id for verdict in verdicts] == list("01234")


@pytest.fixture
def load_yaml(tmp_path):
    for name, pass_probability in (("a", 0.6), ("b", 0.1)):
        row = {"id": "1", "probs": {"pass": pass_probability, "fail": 1 - pass_probability}}
        (tmp_path / f"{name}.jsonl").write_text(json.dumps(row))
    (tmp_path / "panel.yaml").write_text("panel: {judges: [a.jsonl, b.jsonl]}")

    def load_yaml(text):
        (tmp_path / "judge.yaml").write_text(text)
        return Judge.load(tmp_path / "judge.yaml", RUBRICS)

    return load_yaml


def test_yaml_judges_nest_with_paths_relative_to_their_file(load_yaml):
    text = "cascade: {first: a.jsonl, second: panel.yaml, threshold: %s}"
    low_threshold, high_threshold = load_yaml(text % 0.6), load_yaml(text % "{correct: 0.9}")
    assert low_threshold.judge_batch([make_item()])[0].label == "pass"
    assert high_threshold.judge_batch([make_item()])[0].details["votes"] == {
        "a.jsonl": "pass",
        "b.jsonl": "fail",
    }
    assert low_threshold.identity != high_threshold.identity


def test_thresholds_are_refused_once_the_first_judge_is_fitted_again(load_yaml, tiny_judge):
    text = f"cascade: {{first: {tiny_judge}, second: a.jsonl, threshold: 0.9, first_adapter: %s}}"
    manifest = Judge.load(tiny_judge).manifest
    assert load_yaml(text % manifest.adapter_hash).manifest.seen == manifest.seen
    with pytest.raises(InputError, match="fitted again"):
        load_yaml(text % "earlier")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("panel: {judges: [a.jsonl]}", "at least 2, got 1"),
        ("panel: {judges: [a.jsonl, a.jsonl]}", "twice"),
        ("panel: {judges: [a.jsonl], samples: 3}", "sampled again"),
        ("panel: {judges: [judge.yaml, a.jsonl]}", "includes itself"),
        ("cascade: {first: a.jsonl, second: b.jsonl, threshold: 90}", "threshold"),
        ("cascade: {first: a.jsonl, second: b.jsonl, threshold: 1, always_send: [no]}", "'no'"),
    ],
)
def test_invalid_yaml_names_its_cause(load_yaml, text, message):
    with pytest.raises(InputError, match=message):
        load_yaml(text)


def test_a_remote_member_gets_only_the_key_that_key_env_names(load_yaml, monkeypatch):
    monkeypatch.setenv("JUDGESMITH_API_KEY", "secret-key")
    with run_server() as client:
        with pytest.raises(InputError, match="key_env"):
            load_yaml(f"panel: {{judges: [a.jsonl, '{client.url}']}}")
        member = f"{{url: '{client.url}', key_env: JUDGESMITH_API_KEY}}"
        with load_yaml(f"panel: {{judges: [a.jsonl, {member}]}}") as panel:
            [verdict] = panel.judge_batch([make_item(response="good")])
    assert verdict.details["votes"] == {"a.jsonl": "pass", client.url: "pass"}
