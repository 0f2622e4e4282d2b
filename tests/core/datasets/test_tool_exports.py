"""Exports of tracing, annotation and evaluation tools."""

import json

import pandas as pd
import pytest

from judge_core.datasets import read_items, write_table
from tests.tool_exports import EXPORTS, PROMPTFOO_CSV

POLARITY = {"1": "pass", "0": "fail"}
MODEL_LABELLED = {"langfuse-ui", "langsmith-runs", "promptfoo"}


def summarize_examples(examples):
    return [(e.item.input_text, e.item.response, e.gold_label, e.label_source) for e in examples]


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_texts_and_labels(name, read_rows, get_rubrics, tmp_path):
    rows = [EXPORTS[name]]
    examples = read_rows(rows, label_map=POLARITY)
    expected = [("q", "a", "fail", "model" if name in MODEL_LABELLED else "human")]
    assert summarize_examples(examples) == expected
    assert read_items(rows, get_rubrics("ok")) == [examples[0].item]
    assert (
        summarize_examples(read_rows(pd.DataFrame(rows).to_csv(), label_map=POLARITY)) == expected
    )
    write_table(tmp_path / "out.jsonl", [examples[0].to_row()])
    assert read_rows(tmp_path / "out.jsonl") == examples


@pytest.mark.parametrize("name", ["langfuse-ui", "langsmith-runs"])
def test_scores_of_unknown_origin_are_human_only_by_option(name, read_rows, caplog):
    read_rows([EXPORTS[name]], label_map=POLARITY)
    assert "--column label_source=human" in caplog.text
    (example,) = read_rows([EXPORTS[name]], label_map=POLARITY, columns={"label_source": "human"})
    assert example.label_source == "human"


def test_langfuse_evaluator_scores_never_join_annotations(read_rows):
    trace = EXPORTS["langfuse-api"]
    automatic = [{"name": "ok", "value": 1, "source": "EVAL"}] * 2
    rows = [trace | {"scores": automatic + trace["scores"]}, trace | {"id": 2, "scores": automatic}]
    mixed, unreviewed = read_rows(rows, label_map=POLARITY, columns={"label_source": "human"})
    assert (mixed.votes, mixed.label_source, mixed.feedback) == (["fail"], "human", "Wrong.")
    assert (unreviewed.gold_label, unreviewed.label_source) == ("pass", "model")


def test_score_with_another_name_is_mapped_to_a_rubric(read_rows):
    trace = EXPORTS["langfuse-api"] | {
        "scores": [{"name": "Kindness", "value": 4, "source": "API"}]
    }
    (example,) = read_rows([trace], rubrics=["tone"], columns={"tone": "Kindness"})
    assert (example.label, example.label_source) == (4, "model")


def test_expression_refers_to_the_raw_export(read_rows):
    run = EXPORTS["langsmith-runs"] | {"inputs": {"question": "q", "rewritten": "r"}}
    (example,) = read_rows([run], label_map=POLARITY, columns={"input": "inputs.rewritten"})
    assert example.item.input == "r"


def test_langsmith_mean_is_expanded_to_votes(read_rows, caplog):
    run = EXPORTS["langsmith-runs"]
    statistics = {"ok": {"n": 4, "avg": 0.75, "sources": ["app"]}}
    rows = [run | {"feedback_stats": statistics}, run | {"id": 2, "outputs": None}]
    (example,) = read_rows(rows, label_map=POLARITY)
    assert (example.votes, example.label_source) == (["pass"] * 3 + ["fail"], "human")
    assert "records that have no output" in caplog.text


def test_phoenix_rows_of_one_span_are_merged(read_rows, get_rubrics):
    span = EXPORTS["phoenix"]
    rows = [
        span | {"annotator_kind": "LLM", "result.label": "pass"},
        span,
        span | {"annotation_name": "tone", "result.label": "warm", "result.score": 4},
    ]
    examples = read_rows(rows, rubrics=["ok", "tone"])
    assert [(e.gold_label, e.label_source) for e in examples] == [("fail", "human"), (4, "human")]
    assert len(read_items(rows, get_rubrics("ok"))) == 1


def test_label_studio_ignores_predictions_and_cancelled_annotations(read_rows):
    task = EXPORTS["label-studio"]
    passing = {"result": [{"from_name": "ok", "value": {"choices": ["Pass"]}}]}
    rating = {"completed_by": 2, "result": [{"from_name": "tone", "value": {"rating": 2}}]}
    task = task | {"data": task["data"] | {"score": "pass"}, "predictions": [passing]}
    annotations = [*task["annotations"], passing | {"was_cancelled": True}, rating]
    rows = [task | {"annotations": annotations}, task | {"id": 2, "annotations": []}]
    examples = read_rows(rows, rubrics=["ok", "tone"])
    assert [example.labels for example in examples] == [{"1": "fail"}, {"2": 2}]


def test_argilla_ignores_suggestions_and_drafts(read_rows):
    record = EXPORTS["argilla-flat"] | {"ok.suggestion": "pass", "ok.responses": ["fail", "pass"]}
    record |= {"ok.responses.users": ["u1", "u2"], "ok.responses.status": ["submitted", "draft"]}
    assert read_rows([record])[0].labels == {"u1": "fail"}


def test_promptfoo_manual_rating_is_human(read_rows):
    rating = {"pass": True, "comment": "Fine.", "assertion": {"type": "human"}}
    result = EXPORTS["promptfoo"] | {"gradingResult": {"pass": True, "componentResults": [rating]}}
    (example,) = read_rows(json.dumps({"results": {"results": [result]}}), "results.json")
    assert (example.label, example.label_source, example.feedback) == ("pass", "human", "Fine.")


def test_promptfoo_csv_gives_a_row_for_each_prompt(read_rows):
    examples = read_rows(PROMPTFOO_CSV)
    assert summarize_examples(examples) == [
        ("Open Oslo?", "Yes", "pass", "model"),
        ("Oslo", "No", "fail", "human"),
    ]
    assert [example.item.system for example in examples] == ["a", "b"]
