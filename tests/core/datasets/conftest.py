import pytest

from judge_core.datasets import read_examples
from judge_core.schema.rubric import load_rubrics

RUBRICS = {
    "ok": {"kind": "pass_fail", "criteria": "It is right."},
    "tone": {"kind": "score", "criteria": "It is kind."},
    "stance": {"kind": "choice", "criteria": "?", "levels": {"none": "-", "Firm refusal": "-"}},
    "better": {"kind": "pairwise", "criteria": "It helps more."},
}


@pytest.fixture(scope="session")
def get_rubrics():
    """Return a function that loads the named rubrics, or all."""
    return lambda *names: load_rubrics({name: RUBRICS[name] for name in names or RUBRICS})


@pytest.fixture
def read_rows(tmp_path, get_rubrics):
    """Return a function that reads examples from a source, or from a file with the given text."""

    def read_source(source, name="rows.csv", file_encoding="utf-8", rubrics=("ok",), **options):
        if isinstance(source, str):
            (tmp_path / name).write_bytes(source.encode(file_encoding))
            source = tmp_path / name
        return read_examples(source, get_rubrics(*rubrics), **options)

    return read_source
