"""A hand-edited file gives the same rows as a canonical file, or an error that names the cause."""

import csv
import datetime
import gzip
import io
import json
from dataclasses import replace
from itertools import permutations

import openpyxl
import pandas as pd
import pytest

from judge_core.datasets import (
    ids,
    iter_items,
    limits,
    read_examples,
    read_items,
    write_table,
)
from judge_core.errors import InputError
from judge_core.schema.rubric import load_rubrics
from tests.conftest import ROOT

SAMPLE = ROOT / "data" / "golden.jsonl"
SAMPLE_RUBRICS = load_rubrics(ROOT / "data" / "rubrics.yaml")
HEADER_BY_FIELD = {
    "id": "ID",
    "group": "Group",
    "topic": "topic",
    "rubric": " Criterion",
    "input": "User Prompt ",
    "context": "CONTEXT",
    "reference": "Expected answer",
    "response": "Model\nAnswer",
    "response_a": "Answer A",
    "response_b": "Answer B",
    "system": "Model",
    "system_a": "Model A",
    "system_b": "Model B",
    "label": "Verdict",
    "feedback": "Notes (optional, short)",
    "label_source": "Label source",
    "feedback_source": "Feedback source",
}
LABEL_SPELLINGS = {
    "pass": "PASS ",
    "fail": "Failed",
    "A": "Response A",
    "B": "model_b",
    "tie": "Tie",
    4: "4,0",
}
POLARITY = {"1": "pass", "true": "pass", "0": "fail"}
COERCIBLE_TEXTS = [
    "NA",
    "None",
    "007",
    "1/2",
    "TRUE",
    "1e5",
    "",
    "  x = 1",
    'a "b"; c,\nd',
    "5 € … café",
]


def iter_sample_grid():
    yield ["Support review, March"]
    yield []
    yield list(HEADER_BY_FIELD.values())
    for number, line in enumerate(SAMPLE.read_text().splitlines()):
        row = json.loads(line)
        assert set(row) <= set(HEADER_BY_FIELD)
        row |= {
            "label": LABEL_SPELLINGS.get(row["label"], row["label"]),
            "rubric": row["rubric"].title(),
        }
        cells = [row.get(field) for field in HEADER_BY_FIELD]
        yield [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in cells]
        if number % 50 == 0:
            yield []


def format_csv(grid, delimiter=",", lineterminator="\r\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=lineterminator).writerows(grid)
    return text.getvalue()


def build_workbook(grid):
    workbook = openpyxl.Workbook()
    for cells in grid:
        workbook.active.append(cells)
    return workbook


@pytest.fixture
def read_workbook(tmp_path, get_rubrics):
    def save_and_read(workbook, sheet=""):
        workbook.save(tmp_path / "rows.xlsx")
        return read_examples(
            f"{tmp_path / 'rows.xlsx'}{sheet}", get_rubrics("ok"), label_map=POLARITY
        )

    return save_and_read


def test_sample_as_hand_edited_workbook(tmp_path):
    workbook = build_workbook([None, *cells] for cells in iter_sample_grid())
    workbook.create_sheet("Read me", 0).append(["Fill in the verdicts by Friday."])
    workbook.save(tmp_path / "golden.xlsx")
    expected = read_examples(SAMPLE, SAMPLE_RUBRICS)
    assert len(expected) == 551
    assert read_examples(tmp_path / "golden.xlsx", SAMPLE_RUBRICS) == expected


@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(";", "utf-8-sig"), (";", "cp1252"), ("\t", "utf-16")]
)
def test_sample_as_hand_edited_csv(delimiter, encoding, tmp_path):
    (tmp_path / "golden.csv").write_bytes(
        format_csv(iter_sample_grid(), delimiter).encode(encoding)
    )
    expected = read_examples(SAMPLE, SAMPLE_RUBRICS)
    assert read_examples(tmp_path / "golden.csv", SAMPLE_RUBRICS, encoding="cp1252") == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(("delimiter", "line_end"), [(",", "\n"), (";", "\r\n"), ("\t", "\r\n")])
def test_responses_stay_text(read_rows, encoding, delimiter, line_end):
    grid = [["prompt", "answer", "label"], *(["q", text, "pass"] for text in COERCIBLE_TEXTS)]
    examples = read_rows(
        format_csv(grid, delimiter, line_end), file_encoding=encoding, encoding=encoding
    )
    assert [example.item.response for example in examples] == COERCIBLE_TEXTS


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\r\nprompt;answer;label\r\nq, r;a;pass\r\n",
        "prompt;answer;label;Remarks, if any\nq, r;a;pass;\n",
        "Question, answer and label review;;\n;;\nprompt;answer;label\nq, r;a;pass\n;;\n",
        ',prompt,answer,label\n0,"q, r",a,pass\n',
        'prompt, answer, label\n"q, r", a, pass\n',
        'prompt,answer,label\r"q, r",a,pass\rprompt,answer,label\r',
        "prompt|answer|label\n---|---|---\nq, r|a|pass",
    ],
)
def test_csv_dialects(read_rows, text):
    (expected,) = read_rows([{"input": "q, r", "response": "a", "label": "pass"}])
    assert read_rows(text) == [expected]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("q,a, b,pass\n", "row 2: the cells do not line up"),
        ('q,"a,pass\nq,b,fail\n', "row 2: .*Close its quotes"),
        ("q,a,pass\n,b,fail\n", "row 3: the input is blank"),
        ("q,a,1\nq,b,0\nTotal:,,1\n", "row 4: this looks like a row of totals"),
        ("q,a,\n", "no row has a label"),
        ("", "has no rows"),
    ],
)
def test_ambiguous_sheet_error_names_the_cause(read_rows, body, message):
    with pytest.raises(InputError, match=message):
        read_rows(f"prompt,answer,label\n{body}")


@pytest.mark.parametrize("delimiter", "\t,;|")
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "rows",
    [
        ['q\t"Hello\tpass\t', 'r\tIt is 5"\tfail\t'],
        ['q\t"Hello\tpass\t', "", "s\tb\tpass\t", 'r\tIt is 5"\tfail\t'],
        ['q\ta\tpass\t"so so', 'r\tb\tfail\tnot 5"'],
        ['q\ta\tpass\t"so so', 'r\tb\tfail"\t'],
    ],
)
def test_stray_quotes_do_not_merge_rows(read_rows, rows, line_end, delimiter):
    text = line_end.join(["prompt\tanswer\tlabel\tnotes", "p\ta\tpass\t", *rows])
    with pytest.raises(InputError, match=f"row 3: .*quote.* lines 3 to {len(rows) + 2}"):
        read_rows(text.replace("\t", delimiter))


@pytest.mark.parametrize("middle_line", ["2,q2,fine,pass", "2,q2, fine,pass", "2,q2,a,b,pass"])
@pytest.mark.parametrize("last_line", ['3,q3,it is 5",pass', '3,100 metres?,it is 5",pass'])
def test_stray_quotes_are_found_beside_punctuation(read_rows, middle_line, last_line):
    lines = ["id,input,response,label", '1,q1,"Hello there,fail', middle_line, last_line]
    with pytest.raises(InputError, match="lines 2 to 4"):
        read_rows("\n".join(lines))


@pytest.mark.parametrize("label", ["Correct: nein", "Correct: no, wrong date", "OK: non"])
def test_a_label_that_may_be_a_question_with_its_answer_is_refused(read_rows, label):
    with pytest.raises(InputError, match="--label"):
        read_rows([{"prompt": "q", "answer": "a", "label": label}])


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("columns", list(permutations(["prompt", "answer", "label"])))
def test_quoted_cells_may_hold_delimiters_and_newlines(read_rows, columns, delimiter):
    texts = ["a\nb", '"a\nb"', "if x:\n\treturn", "f(a,\n\t\tb)", "\ta\n\tb", "\t\ta\n"]
    texts += ["a\tb\tc\td\ne\tf\tg\th", "Hi, Ann\nBye, Bo", "1,000 or\n2,000 more", 'a,"b"\nc,d']
    rows = [{"prompt": "q", "answer": text, "label": "pass"} for text in texts]
    grid = [columns, *([row[column] for column in columns] for row in rows)]
    assert read_rows(format_csv(grid, delimiter)) == read_rows(rows)


def test_written_cell_that_resembles_rows_round_trips(read_rows, tmp_path):
    rows = [{"input": "q", "response": "a\tpass\nr\tb", "label": "fail"}]
    write_table(tmp_path / "rows.tsv", rows)
    assert read_rows(tmp_path / "rows.tsv") == read_rows(rows)


def test_all_invalid_rows_are_listed(read_rows):
    lines = ['{"input": "q", "response": "a", "label": "meh"}', "{oops", '{"input": "q"}', "[1]"]
    with pytest.raises(InputError, match=r"(?s)row 1: .*'meh'.*row 2: .*JSON.*row 3: .*row 4: "):
        read_rows("\n".join(lines), "rows.jsonl")


def test_workbook_text_stays_text(read_workbook):
    texts = [*COERCIBLE_TEXTS, "=1+1"]
    workbook = build_workbook(
        [["prompt", "answer", "label"], *(["q", text, True] for text in texts)]
    )
    assert [example.item.response for example in read_workbook(workbook)] == texts


def test_merged_cell_applies_to_each_row(read_workbook):
    workbook = build_workbook([["prompt", "answer", "label"], ["q", "a", 1], [None, "b", 0]])
    workbook.active.merge_cells("A2:A3")
    assert [(e.item.input, e.label) for e in read_workbook(workbook)] == [
        ("q", "pass"),
        ("q", "fail"),
    ]


@pytest.mark.parametrize(
    ("cell", "message"), [(datetime.date(2025, 1, 2), "into a date"), ("#NAME?", "the error #NAME")]
)
def test_text_converted_by_the_spreadsheet_is_rejected(read_workbook, cell, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        read_workbook(build_workbook([["prompt", "answer", "label"], ["q", cell, "pass"]]))


def test_ambiguous_sheet_must_be_named(read_workbook):
    workbook = build_workbook([["prompt", "answer", "label"], ["q", "a", "pass"]])
    workbook.copy_worksheet(workbook.active).title = "April"
    workbook["April"]["B2"] = "b"
    with pytest.raises(InputError, match="several sheets"):
        read_workbook(workbook)
    assert read_workbook(workbook, "#April")[0].item.response == "b"


ROWS = [
    {"prompt": "q", "answer": "NA", "expected": ["x y", "z"], "label": "pass"},
    {"prompt": "r", "answer": "007", "expected": ["it's"], "label": "fail"},
]
WRITERS = {
    "by-column.json": lambda path: pd.DataFrame(ROWS).to_json(path),
    "lines.json": lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True),
    "split.json": lambda path: pd.DataFrame(ROWS).to_json(path, orient="split"),
    "wrapped.json": lambda path: path.write_text(json.dumps({"version": 1, "data": ROWS})),
    "windows.json": lambda path: path.write_text(json.dumps(ROWS, indent=2), "utf-16"),
    "rows.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress("\n\n".join(map(json.dumps, ROWS)).encode())
    ),
    "rows.parquet": lambda path: pd.DataFrame(ROWS).to_parquet(path),
    "lists.csv": lambda path: pd.DataFrame(ROWS).to_csv(path),
    "arrays.csv": lambda path: pd.read_parquet(io.BytesIO(pd.DataFrame(ROWS).to_parquet())).to_csv(
        path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_files_written_by_other_programs(name, read_rows, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read_rows(tmp_path / name) == read_rows(ROWS) == read_rows(pd.DataFrame(ROWS))
    assert read_rows(ROWS)[0].item.reference == ("x y", "z")


def test_hugging_face_datasets(read_rows, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    # Class 0 is the pass here, so its number would give the wrong label.
    names = datasets.ClassLabel(names=["pass", "fail"])
    rows = datasets.Dataset.from_list(ROWS).cast_column("label", names)
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "repository" / "train.parquet")
    assert read_rows(rows) == read_rows(tmp_path / "saved#train") == read_rows(ROWS)
    assert read_rows(tmp_path / "repository") == read_rows(ROWS)
    with pytest.raises(InputError, match="has the splits 'train', 'test'"):
        read_rows(tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xlsx", "not a readable workbook"),
        ("a.parquet", "cannot be read"),
        ("a.ods", "Save it as .jsonl"),
        ("a.jsonl", "not UTF-8"),
    ],
)
def test_content_that_does_not_match_the_extension(read_rows, name, message):
    with pytest.raises(InputError, match=message):
        read_rows("café au lait", name, "cp1252")


@pytest.mark.parametrize(
    ("name", "template"),
    [("a.jsonl", '{"input": "q", "response": "%s"}'), ("a.csv", "input,response\nq,%s")],
)
def test_oversized_row_is_rejected(read_rows, name, template):
    with pytest.raises(InputError, match="over 4,000,000 characters"):
        read_rows(template % ("x" * limits.MAX_ROW_CHARACTERS), name)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("a.csv", limits.MAX_LOADED_BYTES), ("a.json", limits.MAX_UNSTREAMED_BYTES)],
)
def test_oversized_file_is_rejected_before_reading(read_rows, name, limit, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.write(b"[{}, ")
        file.truncate(limit + 1)  # A sparse file.
    with pytest.raises(InputError, match=f"over the limit of {limit:,}"):
        read_rows(tmp_path / name)


def test_oversized_sheet_is_rejected_before_loading(read_workbook):
    workbook = build_workbook([["prompt", "answer", "label"], ["q", "a", "pass"]])
    workbook.active["XFD20000"] = "x"
    with pytest.raises(InputError, match="over 50,000,000 cells"):
        read_workbook(workbook)


def test_streamed_ids_equal_loaded_ids(tmp_path, get_rubrics, monkeypatch):
    monkeypatch.setattr(ids, "MAX_KEYS_IN_MEMORY", 2)
    (path := tmp_path / "items.csv").write_text("input,response\n" + "q,a\nq,b\nr,a\n" * 2)
    items = read_items(path, get_rubrics("ok"))
    assert [item for item, _ in iter_items(path, get_rubrics("ok"))] == items
    assert items[5] == replace(items[2], id=f"{items[2].id}-2")
