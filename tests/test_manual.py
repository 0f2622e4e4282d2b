"""Every Python example of the manual runs, with small substitutes for its files and models."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest

import judge_train
from judge_serve import load_rubrics
from tests.conftest import ROOT
from tests.fakes import RUBRICS, make_function_judge
from tests.golden_sets import make_golden_rows, write_rows
from tests.serving import run_server

SAMPLE_RUBRICS = load_rubrics(ROOT / "data" / "rubrics.yaml")
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    for index, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]
SERVER_URL = "http://127.0.0.1:8000"


def write_public_set(directory, recorded_name, rubric_name, source_rubric):
    """Write a set in the layout of `judge data pull`, with a recorded judge that is correct."""
    rows = [row | {"rubric": rubric_name} for row in make_golden_rows(150, [source_rubric])]
    (directory / "recorded").mkdir(parents=True)
    write_rows(directory / "test.jsonl", rows)
    verdicts = [{"id": row["id"], "label": row["label"]} for row in rows]
    write_rows(directory / "recorded" / f"{recorded_name}.jsonl", verdicts)
    rubric = RUBRICS[source_rubric]
    text = f"{rubric_name}: {{kind: {rubric.kind}, criteria: {rubric.criteria}}}"
    (directory / "rubrics.yaml").write_text(text)


@pytest.fixture(scope="module")
def fit_with_tiny_base(tmp_path_factory):
    from tests.tiny_models import save_tiny_model

    base = save_tiny_model(tmp_path_factory.mktemp("base"), max_position_embeddings=4096)
    return partial(judge_train.fit, base=base)


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory, fit_with_tiny_base):
    directory = tmp_path_factory.mktemp("project")
    data_directory = shutil.copytree(ROOT / "data", directory / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JUDGESMITH_CACHE", str(tmp_path_factory.mktemp("cache")))
        fit_with_tiny_base(
            data_directory / "golden.jsonl",
            SAMPLE_RUBRICS,
            directory / "my-judge",
            config="cpu-smoke",
            folds=0,
        )
    shutil.copytree(directory / "my-judge", directory / "runs" / "sample")
    write_public_set(directory / "runs/data/open-qa", "gpt-4", "correct", "correct")
    write_public_set(directory / "runs/data/pandalm", "gpt-3.5-turbo", "preference", "better")
    return directory


def test_the_manual_has_examples():
    assert len(EXAMPLES) >= 7


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_example_runs(code, project_directory, fit_with_tiny_base, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project_directory, tmp_path / "project"))
    monkeypatch.setattr(judge_train, "fit", fit_with_tiny_base)
    golden_text = Path("data/golden.jsonl").read_text()
    if SERVER_URL in code:
        judge = make_function_judge(lambda _: [0.1, 0.1, 0.1, 0.1, 0.6], SAMPLE_RUBRICS)
        with run_server(judge) as client:
            exec(code.replace(SERVER_URL, client.url), {})
    else:
        exec(code, {})
    assert Path("data/golden.jsonl").read_text() == golden_text
