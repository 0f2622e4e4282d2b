import csv
import json

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from judge_core.datasets import NoLabelsError, read_examples, read_items, write_table
from judge_core.datasets.splits import is_targeted
from judge_core.datasets.writer import WRITABLE_SUFFIXES
from judge_core.errors import InputError
from judge_eval.labeling.annotation_sheet import build_sheet_rows

FORMULAS = ["=1+1", "+1", "- a list", "@me", " =x", "\tx", "' =already"]
EDGE_CASES = [
    *FORMULAS,
    '["a"]',
    "{'role': 'x'}",
    "_x000D_",
    "<r>x</r>",
    "a\r\nb",
    "a\rb",
    "007",
    "é",
]
EDGE_CASES += ['{"role": "assistant", "content": "a"}', '{"a": 1}']
TEXT = st.lists(
    st.sampled_from([*EDGE_CASES, *" \n\t'\",;|\\😀\x00\x1b"]) | st.text(max_size=4)
).map("".join)
INLINE_RUBRIC = {"kind": "choice", "criteria": "?", "levels": {"yes": "y", "no": "n"}}


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
@settings(max_examples=25)
@given(texts=st.lists(TEXT, min_size=1, max_size=4))
@example(texts=[*EDGE_CASES, ""])
def test_any_text_round_trips(suffix, texts, get_rubrics, tmp_path_factory):
    rows = [{"input": t, "context": t, "response": t, "label": 1, "feedback": t} for t in texts]
    rows.append({"input": "q", "response": "a", "label": 2})
    examples = read_examples(
        [row | {"input": row["input"] or "q"} for row in rows], get_rubrics("tone")
    )
    path = tmp_path_factory.getbasetemp() / f"any-text{suffix}"
    write_table(path, (example.to_row() for example in examples))
    assert read_examples(path, get_rubrics("tone")) == examples


@pytest.mark.parametrize("suffix", WRITABLE_SUFFIXES)
def test_every_row_shape_round_trips(suffix, get_rubrics, tmp_path):
    turns = [{"role": role, "content": "=é"} for role in ("system", "user", "assistant", "user")]
    rows = [
        {"id": "007", "rubric": "ok", "input": turns, "response": "", "label": "fail"},
        {"rubric": "tone", "input": "", "response": "a", "labels": {"Ann": 2, "Bo": 3.5}},
        {
            "rubric": INLINE_RUBRIC,
            "input": "q",
            "reference": ["x", "y"],
            "response": "a",
            "label": "no",
        },
        {"rubric": "better", "input": "q", "response_a": "", "response_b": "b", "label": "B"},
    ]
    examples = read_examples([row | {"topic": "-x"} for row in rows], get_rubrics())
    all_rubrics = get_rubrics()
    path = tmp_path / f"rows{suffix}"
    write_table(
        path, (e.to_row(inline_rubric=e.item.rubric.name not in all_rubrics) for e in examples)
    )
    reloaded = read_examples(path, all_rubrics)
    assert reloaded == examples
    assert [example.item.extra for example in reloaded] == [{"topic": "-x"}] * 4


def test_formulas_are_escaped(tmp_path):
    for suffix in ("csv", "xlsx"):
        write_table(tmp_path / f"rows.{suffix}", ({"=head": text} for text in FORMULAS))
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {cell[0] for (cell,) in csv.reader(file)} == {"'"}
    sheet = openpyxl.load_workbook(tmp_path / "rows.xlsx").active
    assert {cell.data_type for cell in sheet["A"]} == {"s"}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_partially_labelled_annotation_sheet_round_trips(suffix, get_rubrics, tmp_path):
    rows = [{"input": "q", "response": text, "rubric": "tone"} for text in ("- a", "b", "c")]
    rows.append({"input": "q", "response_a": "a", "response_b": "b", "rubric": "better"})
    items = read_items(rows, get_rubrics())
    selections = zip(items, ["unsure", "random", "random", "random"], strict=True)
    path = tmp_path / f"sheet{suffix}"
    write_table(path, build_sheet_rows(list(selections), get_rubrics()))
    with pytest.raises(NoLabelsError):
        read_examples(path, get_rubrics())

    labels = ["2", None, 5.0, "b"]
    if suffix == ".csv":
        pd.read_csv(path, dtype=str).assign(label=labels).to_csv(path, index=False, sep=";")
    else:
        pd.read_excel(path, engine="openpyxl").assign(label=labels).to_excel(path, index=False)
    results = [(e.item, e.label, is_targeted(e.item)) for e in read_examples(path, get_rubrics())]
    assert results == [(items[0], 2, True), (items[2], 5, False), (items[3], "B", False)]


def test_mixed_labels_are_strings_in_parquet(tmp_path):
    write_table(tmp_path / "a.parquet", [{"label": 4, "n": 1}, {"label": "fail", "n": 0.5}])
    assert pd.read_parquet(tmp_path / "a.parquet").to_dict("list") == {
        "label": ["4", "fail"],
        "n": [1, 0.5],
    }


def test_failed_write_keeps_the_existing_file(tmp_path):
    (path := tmp_path / "rows.xlsx").write_text("earlier")
    with pytest.raises(InputError, match=r"row 2: XLSX holds.*Use .csv"):
        write_table(path, [{"response": "x" * 40_000}])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]


def test_nan_is_written_as_null(tmp_path):
    write_table(tmp_path / "a.json", [{"score": float("nan")}])
    assert json.loads((tmp_path / "a.json").read_text()) == [{"score": None}]


def test_late_column_keeps_its_position(tmp_path):
    write_table(
        tmp_path / "t.csv", [{"id": 1, "custom": 1}, {"id": 2, "score": 4, "custom": 2, "z": 0}]
    )
    assert list(pd.read_csv(tmp_path / "t.csv")) == ["id", "score", "custom", "z"]
