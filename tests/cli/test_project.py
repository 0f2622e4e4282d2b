import json
from pathlib import Path

import pytest

from judge_core.datasets.inference import infer_schema
from tests.eval.factories import write_rows

EXPORT = "ask,answer,hallucinated,team\n" + "".join(
    f"q{row},caf\xe9 {row},{row % 2},x\n" for row in range(40)
)
MAPPING = ["--column=input=ask", "--column=label=hallucinated", "--encoding=cp1252"]


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("export.csv").write_text(EXPORT, encoding="cp1252")


def export_rows(cli, source, *arguments):
    result = cli("data", "export", source, "--out=out.jsonl", "--overwrite", *arguments)
    assert result.code == 0, result.err
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_later_commands_reuse_the_options_of_init(cli):
    criteria = 'No "invented" facts: #1 rule.\nNone.'
    result = cli(
        "init", "export.csv", *MAPPING, "--label=1=fail", "--label=0=pass", "--criteria", criteria
    )
    assert "quality (pass_fail). Read 40 labels" in result.err
    assert result.err.count("reading input from 'ask'") == 1
    row = export_rows(cli, "export.csv")[1]
    assert (row["input"], row["response"], row["label"]) == ("q1", "caf\xe9 1", "fail")
    assert export_rows(cli, "export.csv", "--label=1=pass")[1]["label"] == "pass"
    # The mapping is not required of a file that lacks those columns.
    write_rows(Path("other.jsonl"), [{"input": "q", "response": "r", "label": "pass"}])
    assert export_rows(cli, "other.jsonl")[0]["rubric"] == "quality"


@pytest.mark.parametrize("field", ["context", "reference"])
@pytest.mark.parametrize("selector", ["kb", "meta.kb"])
def test_mapped_text_column_is_never_dropped_silently(cli, field, selector):
    rubrics = {"quality": {"kind": "pass_fail", "criteria": "Correct."}}
    config = {"rubrics": rubrics, "columns": {field: selector}}
    Path("judgesmith.yaml").write_text(json.dumps(config))
    row = {"input": "q", "response": "r", "label": "pass", "meta": {}, "other": "text"}
    source = write_rows(Path("rows.jsonl"), [row])
    result = cli("run", "column:other", source, "--out=verdicts.jsonl")
    assert result.code == 2
    assert f"{field} from {selector!r}" in result.err and f"--column {field}=none" in result.err
    assert field not in export_rows(cli, source, f"--column={field}=none")[0]
    assert export_rows(cli, source, f"--column={field}=other")[0][field] == "text"
    del row["meta"]
    assert export_rows(cli, write_rows(source, [row | {f"{field}s": "text"}]))[0][field] == "text"


def test_init_never_guesses_polarity_or_replaces_the_project_file(cli):
    assert "--label" in cli("init", "export.csv", *MAPPING).err
    assert cli("data", "export", "export.csv", "--out=out.jsonl").code == 2
    content = Path("judgesmith.yaml").read_text()
    assert cli("init", "export.csv", *MAPPING, "--criteria=Other.").code == 2
    assert Path("judgesmith.yaml").read_text() == content


def test_init_names_the_option_for_an_unrecognized_column(cli):
    result = cli("init", "export.csv", "--encoding=cp1252")
    assert (result.code, "--column input=COLUMN" in result.err) == (2, True)
    assert not Path("judgesmith.yaml").exists()


def test_criteria_replaces_a_rubric_file_and_the_project_file(cli):
    Path("judgesmith.yaml").write_text("not: valid")
    rows = [{"id": str(n), "input": f"q{n}", "response": "r", "label": 1 + n % 5} for n in range(9)]
    write_rows(Path("rows.jsonl"), rows)
    write_rows(Path("j.jsonl"), [{"id": row["id"], "label": row["label"]} for row in rows])
    result = cli("bench", "rows.jsonl", "--criteria=Clear.", "--judge=j=j.jsonl", "--out=out")
    assert "quality: score from 1 to 5" in result.err
    assert (
        json.loads(Path("out/report.json").read_text())["rubrics"]["quality"]["criteria"]
        == "Clear."
    )
    assert "judgesmith.yaml" in cli("data", "check", "rows.jsonl").err
    assert "not both" in cli("data", "check", "rows.jsonl", "--criteria=a", "--rubrics=r.yaml").err


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([None], {"kind": "pass_fail"}),
        (["Pass", "FAIL", "pass", "fail", "pass", "pas"], {"kind": "pass_fail"}),
        ([True, False], {"kind": "pass_fail"}),
        ([2, "4 - Good", [3, 4]], {"kind": "score", "scale": [1, 5]}),
        ([0, 7.5], {"kind": "score", "scale": [0, 10]}),
        (["spam", "ham", "Spam"], {"kind": "choice", "levels": {"ham": "ham", "spam": "spam"}}),
    ],
)
def test_rubric_kind_follows_the_labels(labels, expected):
    rows = [{"question": "q", "answer": "a", "label": label} for label in labels]
    schema = infer_schema(rows)
    assert schema.rubrics == {"quality": expected}
    assert schema.columns == {"input": "question", "response": "answer"}


def test_pairs_and_named_rubrics_are_inferred():
    rows = [
        {"input": "q", "response_a": "a", "response_b": "b", "label": "A"},
        {"input": "q", "response": "a", "rubric": "tone", "label": 5},
    ]
    kinds = {name: fields["kind"] for name, fields in infer_schema(rows).rubrics.items()}
    assert kinds == {"preference": "pairwise", "tone": "score"}


def test_first_error_names_every_option_that_an_export_needs(cli):
    rows = "".join(f"q{row},r{row},{'Yes' if row % 2 else 'No'}\n" for row in range(10))
    Path("tickets.csv").write_text(f"Customer Message,Agent Reply,Policy OK?\n{rows}")
    columns = {"input": "Customer Message", "response": "Agent Reply", "label": "Policy OK?"}
    message = cli("init", "tickets.csv").err
    assert all(f"--column {field}=COLUMN" in message for field in columns)
    assert "--label yes=pass --label no=fail" in message
    options = [f"--column={field}={name}" for field, name in columns.items()]
    assert "label=COLUMN" not in cli("init", "tickets.csv", options[2]).err
    result = cli("init", "tickets.csv", *options, "--label=yes=pass", "--label=no=fail")
    assert (result.code, "Read 10 labels." in result.err) == (0, True)


def test_project_file_as_rubric_file_is_explained(cli):
    cli("init", "export.csv", *MAPPING)
    result = cli("data", "check", "export.csv", "--rubrics=judgesmith.yaml")
    assert (result.code, "without --rubrics" in result.err) == (2, True)
    Path("named.yaml").write_text("rubrics: {kind: pass_fail, criteria: Correct.}")
    options = [*MAPPING, "--label=1=fail", "--label=0=pass", "--rubrics=named.yaml"]
    assert export_rows(cli, "export.csv", *options)[0]["rubric"] == "rubrics"


def test_inserted_column_is_not_reported_as_unseen(cli):
    options = [*MAPPING, "--label=1=fail", "--label=0=pass"]
    cli("init", "export.csv", *options, "--criteria=Correct.")
    assert "no judge sees 'team'" in cli("data", "check", "export.csv").err
    result = cli("init", "export.csv", *options, "--criteria=Suits {{ team }}.", "--overwrite")
    assert "no judge sees" not in result.err + cli("data", "check", "export.csv").err
    assert "No judge sees" not in Path("judgesmith.yaml").read_text()
