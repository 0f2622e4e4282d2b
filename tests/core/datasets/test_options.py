"""`ReadOptions`: JMESPath columns, precedence over detection, and `skip_invalid`."""

import json

import pandas as pd
import pytest

from judge_core.datasets import iter_items, read_items, write_table
from judge_core.errors import InputError

ROW = {"input": "q", "response": "a"}
NESTED_ROW = {
    "request": {"question": "q", "documents": [{"text": "x"}, {"text": "y"}]},
    "choices": [{"text": "a"}],
    "ratings": {"tone": 4, "ok": "fail"},
}
NESTED_COLUMNS = {
    "input": "request.question",
    "context": "request.documents[].text",
    "response": "choices[0].text",
    "tone": "ratings.tone",
    "ok": "ratings.ok",
}


@pytest.mark.parametrize("is_csv", [False, True])
def test_jmespath_columns(read_rows, is_csv):
    source = pd.DataFrame([NESTED_ROW]).to_csv() if is_csv else [NESTED_ROW]
    examples = read_rows(source, rubrics=["tone", "ok"], columns=NESTED_COLUMNS)
    assert [e.label for e in examples] == [4, "fail"]
    item = examples[0].item
    assert (item.input, item.context, item.response) == ("q", ("x", "y"), "a")


@pytest.mark.parametrize(
    "selector", ["request.documnts[].text", "missing.key", "abs(request)", "["]
)
def test_expression_that_selects_nothing_is_rejected(read_rows, selector):
    with pytest.raises(InputError, match="--column"):
        read_rows(
            [NESTED_ROW], rubrics=["tone", "ok"], columns=NESTED_COLUMNS | {"context": selector}
        )


def test_column_name_with_a_dot_is_not_an_expression(read_rows):
    rows = [ROW | {"a": {"b": "pass"}, "a.b": "fail"}]
    assert read_rows(rows, columns={"label": "a.b"})[0].label == "fail"


def test_unknown_object_is_judged_as_json_with_a_warning(get_rubrics, caplog):
    (item,) = read_items([{"input": "q", "output": {"city": "Oslo"}}], get_rubrics("ok"))
    assert item.response == '{"city": "Oslo"}'
    assert "--column response=output.KEY" in caplog.text


def test_label_map_overrides_pandalm_numbering(read_rows):
    pair = {"instruction": "Add.", "input": "2 and 2", "response1": "4", "response2": "5"}
    rows = [pair | {"idx": index + 1, "label": index} for index in range(3)]
    label_map = {"0": "A", "1": "B", "2": "tie"}
    with pytest.raises(InputError, match="could mean A, B or a tie"):
        read_rows(rows, rubrics=["better"])
    for signature in ({}, {"cmp_key": "x_y"}):
        examples = read_rows([r | signature for r in rows], rubrics=["better"], label_map=label_map)
        assert [(e.item.id, e.label) for e in examples] == [("1", "A"), ("2", "B"), ("3", "tie")]


def test_explicit_columns_override_detected_columns(read_rows):
    rows = [ROW | {"label": "pass", "ok": "pass", "final": "fail"}]
    for field in ("label", "ok"):
        assert read_rows(rows, columns={field: "final"})[0].label == "fail"
    assert read_rows(rows, columns={"labels": "final"})[0].gold_label == "fail"


def test_label_map_can_mark_a_value_as_missing(read_rows):
    rows = [ROW | {"labels": [4, "skip", "N/A (off topic)", 5]}]
    for target in ("none", "N/A", ""):
        (example,) = read_rows(rows, rubrics=["tone"], label_map={"skip": target})
        assert example.labels == {"rater1": 4, "rater4": 5}


def test_label_map_with_an_invalid_target_is_rejected(read_rows):
    with pytest.raises(InputError, match="--label 1=7"):
        read_rows([ROW | {"label": 1}], rubrics=["tone"], label_map={"1": "7"})


@pytest.mark.parametrize("label_map", [None, {"1": "A", "2": "B", "1.5": "tie"}])
def test_graded_preference_is_rounded_to_a_side(read_rows, label_map):
    pair = {"output_1": "x", "generator_1": "old", "output_2": "y", "generator_2": "new"}
    rows = [
        pair | {"instruction": f"q{value}", "annotator": "some_model", "preference": value}
        for value in (1.0003, 1.9871, 1.5, 1.4)
    ]
    examples = read_rows(rows, rubrics=["better"], label_map=label_map)
    assert [e.label for e in examples] == ["A", "B", "tie", "A"]
    sources = {(e.item.system_a, e.item.system_b, e.label_source) for e in examples}
    assert sources == {("old", "new", "model")}


def test_default_columns_apply_only_where_present(get_rubrics):
    def read_context(row, **options):
        (item,) = read_items([row], get_rubrics("ok"), default_columns={"context": "X"}, **options)
        return item.context

    assert read_context(ROW | {"X": "x"}) == ("x",)
    assert read_context(ROW | {"context": "c"}) == ("c",)
    assert read_context(ROW | {"X": "x", "Y": "y"}, columns={"context": "Y"}) == ("y",)


@pytest.mark.parametrize(
    "signature",
    [
        {"source_label": "fail"},
        {"item_hash": "1", "rubric_hash": "2"},
        {"probs": {"pass": 1}, "confidence": 1},
    ],
)
def test_judge_output_is_not_read_as_human_labels(read_rows, signature):
    rows = [ROW | {"id": "1", "rubric": "ok", "label": "pass"} | signature]
    with pytest.raises(InputError, match="source_label"):
        read_rows(rows, skip_invalid=True)
    assert read_rows(rows, columns={"label": "label"})[0].label == "pass"


def test_original_labels_can_be_recovered_from_judge_output(read_rows, tmp_path):
    verdict = {"id": "1", "rubric": "ok", "label": "pass", "feedback": "By the judge."}
    (example,) = read_rows(
        [verdict | ROW | {"source_label": "fail"}], columns={"label": "source_label"}
    )
    assert (example.label, example.feedback) == ("fail", None)
    write_table(tmp_path / "out.jsonl", [example.to_row()])
    assert read_rows(tmp_path / "out.jsonl") == [example]


def test_skip_invalid_writes_rows_with_reasons(read_rows, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    invalid_row = ROW | {"label": "meh"}
    text = "\n".join(
        [json.dumps(invalid_row), "{oops", json.dumps(ROW | {"id": 3, "label": "pass"})]
    )
    assert [e.item.id for e in read_rows(text, "rows.jsonl", skip_invalid=True)] == ["3"]
    (path,) = tmp_path.glob("invalid-rows-*.jsonl")
    first, second = map(json.loads, path.read_text().splitlines())
    assert (first["row"], first["data"]) == (1, invalid_row) and "'meh'" in first["reason"]
    assert second["row"] == 2 and "JSON" in second["reason"]
    assert f"Skipped 2 invalid rows; {path.name}" in caplog.text

    path.write_text("edited")
    read_rows(text, "rows.jsonl", skip_invalid=True)
    assert path.read_text() == "edited"


def test_skip_invalid_needs_a_valid_row(get_rubrics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"input": "q"}]
    with pytest.raises(InputError, match="row 1: there is no response"):
        read_items(rows, get_rubrics("ok"), skip_invalid=True)
    assert len(list(iter_items([*rows, ROW], get_rubrics("ok"), skip_invalid=True))) == 1
