import pytest

from judge_serve import load_rubrics
from tests.fakes import make_function_judge, make_item


def apply_checks(response, **checks):
    rubrics = load_rubrics({"rule": {"kind": "rule", **checks}})
    judge = make_function_judge(lambda _: pytest.fail("the model was called"), rubrics)
    return judge.judge_batch([make_item(rubrics["rule"], response=response)], "after")[0]


@pytest.mark.parametrize(
    ("checks", "passing", "failing"),
    [
        (
            {"valid_json": True},
            [' {"a": [1]}\n', "null", "9" * 5000],
            ["", "{'a': 1}", "NaN", "{} {}", "```json\n{}\n```"],
        ),
        ({"pattern": r"\d{3}"}, ["order 123."], ["order 12"]),
        ({"pattern": r"^\p{L}{2,}$"}, ["Привет", "你好"], ["a1"]),
        ({"min_length": 2, "max_length": 3}, ["éé", "abc"], ["a", "abcd"]),
        ({"max_length": 0}, [""], [" "]),
        ({"valid_json": True, "pattern": "id"}, ['"id"'], ["id", "1"]),
    ],
)
def test_a_rule_passes_when_every_check_holds(checks, passing, failing):
    assert [apply_checks(text, **checks).label for text in passing] == ["pass"] * len(passing)
    assert [apply_checks(text, **checks).label for text in failing] == ["fail"] * len(failing)


def test_the_feedback_names_the_check_that_failed():
    assert "4 characters, over 3" in apply_checks("abcd", max_length=3, pattern="a").feedback


def test_a_check_that_cannot_finish_is_a_failure_and_not_a_label(monkeypatch):
    monkeypatch.setattr("judge_serve.judges.rules.PATTERN_TIMEOUT_SECONDS", 0.02)
    slow = apply_checks("a" * 60 + "!", pattern="^(a|aa)+$")
    deep = apply_checks("[" * 200_000, valid_json=True)
    assert (slow.label, deep.label) == (None, None)
    assert "pattern took" in slow.error and "nested" in deep.error
