from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from judge_core.datasets import splits
from judge_core.datasets.golden import read_golden
from tests.fakes import RUBRICS, make_example
from tests.golden_sets import write_rows

ROWS = st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["pass", "fail"])), min_size=2)


def make_examples(rows):
    return [make_example(label, id=i, input=f"q{group}") for i, (group, label) in enumerate(rows)]


def get_groups(examples):
    return {example.item.group for example in examples}


@given(ROWS, st.integers(2, 5))
def test_folds_hold_out_each_group_once(rows, count):
    examples = make_examples(rows)
    folds = splits.split_k_folds(examples, count)
    assert sorted(e.item.id for _, holdout in folds for e in holdout) == sorted(
        e.item.id for e in examples
    )
    for train, holdout in folds:
        assert not get_groups(train) & get_groups(holdout)
        assert len(train) + len(holdout) == len(examples)


@given(ROWS)
def test_split_is_independent_of_row_order(rows):
    examples = make_examples(rows)
    train, holdout = splits.split_train_test(examples)
    assert not get_groups(train) & get_groups(holdout)
    assert get_groups(splits.split_train_test(examples[::-1])[1]) == get_groups(holdout)


def test_prompt_with_typographic_changes_keeps_its_group():
    prompts = ["What's a caf\u00e9?", " WHAT\u2019S a\u00a0cafe\u0301?"]
    assert len(get_groups(make_example("pass", input=text) for text in prompts)) == 1


def test_rare_failures_reach_both_splits():
    train, holdout = splits.split_train_test(
        make_examples((g, "fail" if g < 4 else "pass") for g in range(200))
    )
    assert [sum(e.gold_label == "fail" for e in side) for side in (train, holdout)] == [3, 1]


def test_teacher_rows_are_not_held_out_and_do_not_leak():
    human = make_examples((group, "pass") for group in range(20))
    teacher = [
        replace(make_example("pass", id=f"t{g}", input=f"q{g}", group="pool"), label_source="model")
        for g in range(20)
    ]
    train, holdout = splits.split_train_test(human + teacher)
    assert [e.label_source for e in holdout] == ["human"] * 5
    assert len(train) == 30
    assert not {e.item.input for e in train} & {e.item.input for e in holdout}


def test_duplicate_in_another_group_is_not_trained_on():
    examples = [make_example("pass", id=i, input=f"q{i % 20}", group=f"t{i}") for i in range(40)]
    train, holdout = splits.split_train_test(examples)
    assert len(train) >= 20
    assert not {e.item.input for e in train} & {e.item.input for e in holdout}


def test_teacher_rows_are_kept_when_all_rows_share_a_prompt():
    rows = [make_example("pass", id=i, input="", response=f"r{i}", group=f"{i}") for i in range(40)]
    train, holdout = splits.split_train_test(
        rows[:20] + [replace(e, label_source="model") for e in rows[20:]]
    )
    assert (len(train), len(holdout)) == (35, 5)


def test_later_file_relabels_a_swapped_pair(tmp_path):
    row = {"id": "1", "rubric": "better", "input": "q", "label": "A"}
    first = row | {"response_a": "x", "response_b": "y", "feedback": "Response A is right."}
    for label, gold, feedback in [("A", "B", None), ("B", "A", first["feedback"])]:
        later = row | {"response_a": "y ", "response_b": "x", "label": label}
        files = [write_rows(tmp_path / f"{n}.jsonl", [r]) for n, r in enumerate([first, later])]
        (merged,) = read_golden(files, RUBRICS)
        assert (merged.item.responses, merged.gold_label, merged.feedback) == (
            ("x", "y"),
            gold,
            feedback,
        )
