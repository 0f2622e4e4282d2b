import re

import pytest

from judge_core.datasets import write_table
from judge_core.formatting import format_count
from tests.golden_sets import make_golden_rows


@pytest.mark.parametrize(
    ("count", "expected"), [(0, "0 test rows"), (1, "1 test row"), (1200, "1,200 test rows")]
)
def test_format_count(count, expected):
    assert format_count(count, "test row") == expected


def test_commands_use_the_singular_for_a_count_of_one(cli, tmp_path):
    rows = [row | {"rubric": "quality", "guess": "fail"} for row in make_golden_rows(1)]
    rows[1]["label"] = None
    write_table(source := tmp_path / "golden.csv", rows)
    common = [source, "--criteria=Correct."]
    results = [
        cli("data", "check", *common),
        cli("data", "export", *common, "--out", tmp_path / "out.jsonl"),
        cli("bench", *common, "--judge=guess=column:guess", "--out", tmp_path / "report"),
    ]
    text = "".join(result.out + result.err for result in results)
    text += (tmp_path / "report" / "report.html").read_text()
    for expected in ("1 labelled row in 1 group:", "skipped 1 row with", "Wrote 1 row to"):
        assert expected in text
    assert not re.findall(r"\b1 (?:\w+ )?(?:rows|groups|items|labels|verdicts|alarms)", text)
