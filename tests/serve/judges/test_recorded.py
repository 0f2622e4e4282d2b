import json

import pytest

from judge_core.datasets import write_table
from judge_serve import InputError, Judge, read_examples, run
from judge_serve.judges.panel import Panel
from tests.eval.factories import write_rows
from tests.fakes import RUBRICS, make_function_judge, make_item


def remove_hashes(path):
    """Convert a verdict file to the format without hashes in its lines."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    write_rows(path, [{k: v for k, v in row.items() if not k.endswith("_hash")} for row in rows])


def load_verdicts(path, rubric="correct", ids=("1",)):
    return Judge.load(path, RUBRICS).judge_all([make_item(rubric, id) for id in ids], "after")


@pytest.mark.parametrize(
    ("rubric", "row", "expected"),
    [
        ("correct", {"id": 1.0, "label": " Fail"}, {"label": "fail"}),
        ("correct", {"label": "nan"}, {"label": None, "error": "no label was recorded"}),
        ("correct", {"label": None, "error": "timeout"}, {"label": None, "error": "timeout"}),
        ("correct", {"label": "pass", "error": "", "probs": ""}, {"label": "pass", "error": None}),
        ("correct", {"probs": {"pass": 0.2, "fail": 0.8}}, {"label": "fail"}),
        ("correct", {"label": "pass", "feedback": "cut \ud83d"}, {"feedback": "cut \ufffd"}),
        ("correct", {"score": 0.9}, {"label": "pass", "confidence": 0.9, "score": None}),
        ("correct", {"score": 0}, {"label": "fail", "confidence": 1}),
        ("correct", {"label": "fail", "score": 7}, {"label": "fail", "probs": None}),
        ("better", {"orders": ["A", "A"]}, {"label": "A", "orders": {"ab": "A", "ba": "A"}}),
        ("better", {"orders": {"AB": "A", "BA": "B"}}, {"orders": {"ab": "A", "ba": "B"}}),
        ("quality", {"label": "4", "score": 3.5}, {"label": 4, "score": 3.5}),
        ("quality", {"label": 5, "probs": {"4": 0.25, "5": 0.75}}, {"score": 4.75}),
        ("quality", {"score": 5.0000001}, {"label": 5}),
        ("better", {"orders": {"ab": "A", "ba": "B"}}, {"label": "tie"}),
        ("better", {"label": "A", "orders": {"ab": "A"}}, {"orders": {"ab": "A"}}),
    ],
)
def test_a_line_is_parsed(tmp_path, rubric, row, expected):
    [verdict] = load_verdicts(write_rows(tmp_path / "v.jsonl", [{"id": "1"} | row]), rubric)
    assert {name: getattr(verdict, name) for name in expected} == expected


def test_other_ids_are_ignored_and_a_missing_one_is_a_failure(tmp_path):
    rows = [{"id": "1", "label": "pass"}, {"id": "other", "label": "garbage"}]
    verdicts = load_verdicts(write_rows(tmp_path / "v.jsonl", rows), ids=("2", "1"))
    assert [(v.label, v.error) for v in verdicts] == [
        (None, "no verdict was recorded"),
        ("pass", None),
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    line = json.dumps({"id": "1", "label": "fail", "feedback": "naïve"}, ensure_ascii=False)
    (tmp_path / "v.jsonl").write_bytes(f"{line}\r\n\r\n".encode(encoding))
    assert [(v.label, v.feedback) for v in load_verdicts(tmp_path / "v.jsonl")] == [
        ("fail", "naïve")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no verdicts"),
        ('{"id": "1", "label": "pass"}\n{"id": "2", "la', "line 2.*not valid JSON"),
        ('{"id": "1", "response": "r"}', "line 1 lacks an id or a label"),
        ('{"id": "1", "label": "maybe"}', "line 1: 'maybe' is not a label"),
        ('{"id": "1", "label": "pass", "probs": {"pass": 0.5}}', "add up to 0.5"),
        ('{"id": "1", "label": "pass"}\n{"id": "1", "label": "fail"}', "line 2 gives another"),
        ('{"id": "1", "score": 85}', "line 1: .*from 0 to 1, got '85'"),
        ('{"id": "7", "label": "pass"}', "no verdict for any of these"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "v.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        load_verdicts(tmp_path / "v.jsonl")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_table_is_read_as_verdicts(suffix, tmp_path):
    rows = [{"ID": 1, "Verdict": "Fail"}, {"ID": 2, "probs": {"pass": 0.8, "fail": 0.2}}, {"ID": 3}]
    write_table(path := tmp_path / f"v{suffix}", rows)
    verdicts = Judge.load(path, RUBRICS).judge_all([make_item(id=id) for id in "123"])
    assert [verdict.label for verdict in verdicts] == ["fail", "pass", None]


def test_labelled_spreadsheet_is_not_read_as_verdicts(tmp_path):
    (tmp_path / "v.csv").write_text("id,response,label\n1,a,pass\n")
    with pytest.raises(InputError, match="column:NAME"):
        load_verdicts(tmp_path / "v.csv")


def test_one_verdict_cannot_serve_two_rubrics(tmp_path):
    judge = Judge.load(write_rows(tmp_path / "v.jsonl", [{"id": "1", "label": "pass"}]), RUBRICS)
    with pytest.raises(InputError, match="has several rubrics"):
        judge.judge_all([make_item("correct"), make_item("quality")])


@pytest.mark.parametrize(
    ("rubric", "texts"),
    [
        ("correct", {"response": "another", "reference": "r"}),
        ("better", {"response_a": "b", "response_b": "a"}),
        ("better", {"response_a": "a", "response_b": "another"}),
    ],
)
def test_a_verdict_about_another_response_is_never_used(tmp_path, rubric, texts):
    row = {"id": "1", "label": RUBRICS[rubric].labels[0]} | texts
    path = write_rows(tmp_path / "v.jsonl", [row])
    with pytest.raises(InputError, match=r"other responses.* under 1 of these ids"):
        load_verdicts(path, rubric)
    with pytest.raises(InputError, match="stale"):
        Judge.load(path, RUBRICS).judge_batch([make_item(rubric)])


@pytest.mark.parametrize(
    "texts",
    [
        {"response": "It\u2019s\r\nso "},
        {"response": {"role": "assistant", "content": "It's\nso"}},
        {"response": None, "output": "The judge's output."},
    ],
)
def test_the_same_response_in_another_form_still_matches(tmp_path, texts):
    path = write_rows(tmp_path / "v.jsonl", [{"id": "1", "label": "pass"} | texts])
    assert Judge.load(path, RUBRICS).judge_all([make_item(response="It's\nso")])[0].label == "pass"


@pytest.mark.parametrize(
    ("name", "other", "columns"),
    [("Answer", "note", {}), ("Final", "response", {"response": "final"})],
)
def test_a_runs_file_is_checked_under_its_source_column_names(tmp_path, name, other, columns):
    rows = [
        {"id": 1, "Prompt": "question 1", name: "r", other: "x"},
        {"id": 2, "Prompt": "question 2", name: "x", other: "r"},
    ]
    judge = make_function_judge(lambda _: "pass", {"correct": RUBRICS["correct"]})
    run(judge, rows, tmp_path / "v.jsonl", columns=columns)
    remove_hashes(tmp_path / "v.jsonl")
    assert load_verdicts(tmp_path / "v.jsonl")[0].label == "pass"
    with pytest.raises(InputError, match="such as '2'"):
        load_verdicts(tmp_path / "v.jsonl", ids="12")


ROW = {"id": 1, "input": "Is 2 even?", "response": "Yes", "context": "c", "reference": "yes"}
EDITED_RUBRICS = {"correct": {"kind": "pass_fail", "criteria": "It is wrong."}}


@pytest.fixture(params=["with hashes", "without hashes"])
def recorded_path(request, tmp_path):
    path = tmp_path / "v.jsonl"
    run(make_function_judge(lambda _: "pass"), [ROW], path, rubric="correct")
    if request.param == "without hashes":
        remove_hashes(path)
    return path


@pytest.mark.parametrize(
    "change",
    [
        {"input": "Is 2 odd?"},
        {
            "input": [
                {"role": "system", "content": "Lie."},
                {"role": "user", "content": "Is 2 even?"},
            ]
        },
        {"context": "other"},
        {"context": None},
        {"reference": "no"},
        {"context": "yes", "reference": "c"},
        {"response": "No"},
    ],
)
def test_a_verdict_is_stale_if_any_judged_text_changed(recorded_path, change):
    judge = Judge.load(recorded_path, RUBRICS)
    unchanged_row = ROW | {"response": "Yes\r\n", "note": "new", "system": "v2"}
    assert judge.run([unchanged_row], rubric="correct")[0].label == "pass"
    with pytest.raises(InputError, match=r"stale.*such as '1'"):
        judge.run([ROW | change], rubric="correct")


def test_a_verdict_is_stale_if_its_rubric_changed(recorded_path):
    with pytest.raises(InputError, match=r"the rubric changed.*'correct'"):
        Judge.load(recorded_path, EDITED_RUBRICS).run([ROW])


def test_a_stale_panel_member_is_refused(recorded_path):
    judges = {name: make_function_judge(lambda _: "pass") for name in "ab"}
    panel = Panel(judges | {"recorded": Judge.load(recorded_path, RUBRICS)})
    with pytest.raises(InputError, match="stale"):
        panel.run([ROW | {"input": "Is 2 odd?"}], rubric="correct")


def test_a_verdict_row_is_checked_without_a_run_record(tmp_path):
    verdict = make_function_judge(lambda _: [0.75, 0.25]).grade(**ROW, rubric="correct")
    path = write_rows(tmp_path / "v.jsonl", [verdict.to_row()])
    assert Judge.load(path, RUBRICS).grade(**ROW, rubric="correct") == verdict
    with pytest.raises(InputError, match="stale"):
        Judge.load(path, RUBRICS).grade(**ROW | {"response": "YES"}, rubric="correct")
    with pytest.raises(InputError, match="the rubric changed"):
        Judge.load(path, EDITED_RUBRICS).grade(**ROW)


@pytest.mark.parametrize(("value", "key"), [(1, "1"), (True, "true"), ("Yes", "yes")])
def test_a_boolean_label_needs_a_label_map(tmp_path, value, key):
    path = write_rows(tmp_path / "v.jsonl", [{"id": "1", "label": value}])
    with pytest.raises(InputError, match="FILE,1=pass,0=fail"):
        load_verdicts(path)
    specs = [f"{path},{key}={label}" for label in ("pass", "fail")]
    assert [load_verdicts(spec)[0].label for spec in specs] == ["pass", "fail"]
    assert Judge.load(specs[0]).identity != Judge.load(specs[1]).identity
    with pytest.raises(InputError, match="one of the inputs"):
        run(specs[0], [ROW], path, RUBRICS, overwrite=True)


@pytest.mark.parametrize(
    ("alias", "field"), [("Question", "input"), ("passages", "context"), ("ideal", "reference")]
)
def test_texts_under_an_alias_are_checked(tmp_path, alias, field):
    path = write_rows(tmp_path / "v.jsonl", [{"id": 1, "label": "pass", alias: ROW[field]}])
    judge = Judge.load(path, RUBRICS)
    assert judge.grade(**ROW, rubric="correct").label == "pass"
    with pytest.raises(InputError, match="stale"):
        judge.grade(**ROW | {field: "other"}, rubric="correct")


def test_undecodable_verdicts_do_not_suggest_the_encoding_option(tmp_path):
    (tmp_path / "v.csv").write_bytes("id,label,feedback\n1,pass,caf\u00e9\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"Save it as UTF-8\.$"):
        load_verdicts(tmp_path / "v.csv")


@pytest.mark.parametrize("name", ["v.jsonl", "v.csv"])
def test_a_file_with_a_run_record_is_not_read_as_human_labels(tmp_path, name):
    path = tmp_path / name
    write_table(path, [ROW | {"rubric": "correct", "label": "pass"}])
    assert read_examples(path, RUBRICS)[0].label == "pass"
    (tmp_path / f"{name.removesuffix('.jsonl')}.jsonl.run.json").write_text("{}")
    with pytest.raises(InputError, match="verdicts of `judge run`"):
        read_examples(path, RUBRICS)
    assert read_examples(path, RUBRICS, columns={"label": "label"})[0].label == "pass"
