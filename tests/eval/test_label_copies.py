"""A copy of the labels must not be scored as a judge."""

import pytest

from tests.eval.factories import make_examples, make_verdicts, write_golden, write_rows

EXAMPLES = make_examples(100)
ROWS = [example.to_row() for example in EXAMPLES]


@pytest.mark.parametrize(
    "rows",
    [[dict(reversed(row.items())) for row in ROWS], ROWS[::-1], ROWS[:95]],
    ids=["reformatted", "reordered", "subset"],
)
def test_copy_of_the_labels_is_not_a_judge(cli, tmp_path, rows):
    golden, copy = write_golden(tmp_path, EXAMPLES), write_rows(tmp_path / "copy.jsonl", rows)
    assert cli("gate", copy, *golden).code == 4
    result = cli("bench", *golden, f"--judge=j={copy}", "--out", tmp_path / "out")
    assert (result.code, "compared with themselves" in result.err) == (2, True)


@pytest.mark.parametrize(
    "rows",
    [
        [{"id": row["id"], "label": row["label"]} for row in ROWS],
        [row | {"probs": {row["label"]: 1}} for row in ROWS],
        [row | v.to_row() for row, v in zip(ROWS, make_verdicts(EXAMPLES, [0]), strict=True)],
    ],
    ids=["without-texts", "with-probabilities", "one-disagreement"],
)
def test_accurate_judge_passes(cli, tmp_path, rows):
    verdicts = write_rows(tmp_path / "verdicts.jsonl", rows)
    assert cli("gate", verdicts, *write_golden(tmp_path, EXAMPLES)).code == 0
