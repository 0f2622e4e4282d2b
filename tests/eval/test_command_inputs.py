"""Input handling that every analysis command shares."""

import pytest

from judge_core.datasets import write_table
from judge_core.errors import InputError
from judge_eval import audit, estimate, gate, rank, review
from tests.fakes import RUBRICS, make_function_judge

RUBRIC = {"correct": RUBRICS["correct"]}
ROWS = [
    {"input": f"вопрос {index // 2}", "response": response, "label": label, "system": label}
    for index, (response, label) in enumerate([("да", "pass"), ("нет", "fail")] * 30)
]
COMMANDS = {
    "audit": lambda judge, path, **options: audit(judge, path, tests=["injection"], **options),
    "estimate": lambda judge, path, **options: estimate(judge, path, path, **options),
    "gate": gate,
    "rank": lambda judge, path, **options: rank(judge, path, labels=path, **options),
    "review": review,
}


def make_judge():
    return make_function_judge(
        lambda request: "pass" if request.item.response.startswith("да") else "fail", RUBRIC
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_encoding_is_applied_to_inputs(tmp_path, command):
    path, out, judge = tmp_path / "rows.csv", tmp_path / "out.jsonl", make_judge()
    lines = [",".join(ROWS[0]), *(",".join(row.values()) for row in ROWS)]
    path.write_text("\n".join(lines), encoding="cp1251")
    with pytest.raises(InputError, match="--encoding"):
        COMMANDS[command](judge, path, out=out)
    options = {"random_rows": 5} if command == "review" else {}
    COMMANDS[command](judge, path, out=out, encoding="cp1251", **options)
    assert {"да", "нет"} <= {request.item.response for request in judge.engine.requests}


@pytest.mark.parametrize("command", COMMANDS)
def test_input_workbook_is_never_overwritten(tmp_path, command):
    path = tmp_path / "rows.xlsx"
    write_table(path, ROWS)
    content, options = path.read_bytes(), {} if command == "review" else {"overwrite": True}
    with pytest.raises(InputError, match="one of the inputs"):
        COMMANDS[command](
            make_judge(), f"{path}#Sheet1", out=tmp_path / "x" / ".." / path.name, **options
        )
    assert path.read_bytes() == content
