import json
import os
from pathlib import Path

import pytest

from judge_core.errors import InputError
from judge_core.filesystem import write_text_atomic
from judge_core.overwrite import validate_output_paths
from judge_serve import Judge, run
from tests.fakes import RUBRICS, make_function_judge

ROW = {"id": "1", "rubric": "correct", "input": "q", "response": "r"}


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        "rows.jsonl": json.dumps(ROW),
        "book.xlsx": "",
        "dataset/data/train.parquet": "",
        "fitted/judge.json": "",
        "fitted/adapter_model.safetensors": "",
        "fitted/verdicts.jsonl": "",
        "judges/a.jsonl": '{"id": "1", "label": "pass"}',
        "judges/a.jsonl.run.json": "{}",
        "judges/panel.yaml": "panel: {judges: {a: a.jsonl, b: a.jsonl}}",
        "cascade.yaml": "cascade: {first: judges/panel.yaml, second: 'openai:m', threshold: 1}",
    }
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    Path("symlink.jsonl").symlink_to("rows.jsonl")
    os.link("rows.jsonl", "hard-link.jsonl")


@pytest.mark.parametrize(
    ("output", "source"),
    [
        ("book.xlsx", "book.xlsx#March"),
        ("missing/../rows.jsonl", "rows.jsonl"),
        ("symlink.jsonl", Path("rows.jsonl")),
        ("rows.jsonl", "symlink.jsonl"),
        ("hard-link.jsonl", ["book.xlsx", "rows.jsonl"]),
        ("dataset/data/train.parquet", "dataset#train"),
        ("fitted/judge.json", "fitted"),
        ("fitted/adapter_model.safetensors", {"tuned": "fitted"}),
        ("judges/a.jsonl", "cascade.yaml"),
        ("judges/a.jsonl.run.json", "judges/a.jsonl"),
    ],
)
def test_an_input_is_never_writable(output, source):
    with pytest.raises(InputError, match="one of the inputs"):
        validate_output_paths([output], [None, source], overwrite=True)


def test_a_loaded_judge_protects_its_files():
    judge = Judge.load("judges/panel.yaml", RUBRICS)
    with pytest.raises(InputError, match="one of the inputs"):
        run(judge, [ROW], "judges/a.jsonl", overwrite=True)


@pytest.mark.parametrize(("overwrite", "message"), [(False, "--overwrite"), (None, "new file.$")])
def test_another_existing_file_needs_overwrite(overwrite, message):
    inputs = ["fitted", [{"response": "fitted/verdicts.jsonl"}], "x" * 5000, "\0"]
    validate_output_paths(["fitted/verdicts.jsonl", None], inputs, overwrite=True)
    validate_output_paths(["new.jsonl"], inputs, overwrite=overwrite)
    with pytest.raises(InputError, match=message):
        validate_output_paths(["fitted/verdicts.jsonl"], inputs, overwrite=overwrite)


@pytest.mark.parametrize(
    ("outputs", "message"), [(["a.json", "x/../a.json"], "two outputs"), (["fitted"], "directory")]
)
def test_invalid_outputs_are_refused(outputs, message):
    with pytest.raises(InputError, match=message):
        validate_output_paths(outputs, [], overwrite=True)


def test_an_atomic_write_keeps_the_mode_and_the_symlink():
    Path("rows.jsonl").chmod(0o640)
    write_text_atomic(Path("symlink.jsonl"), "new")
    assert Path("symlink.jsonl").is_symlink() and Path("rows.jsonl").read_text() == "new"
    assert Path("rows.jsonl").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_an_overwriting_run_keeps_the_mode(name):
    Path(name).write_text("earlier")
    Path(name).chmod(0o600)
    run(make_function_judge(lambda _: "pass"), [ROW], name, overwrite=True)
    assert "pass" in Path(name).read_text()
    assert {path.stat().st_mode & 0o777 for path in Path().glob("out.*[lv]")} == {0o600}


def test_a_run_does_not_replace_a_file_behind_a_missing_directory():
    with pytest.raises(InputError, match="no run has recorded"):
        run(make_function_judge(lambda _: "pass"), [ROW], "missing/../rows.jsonl")
