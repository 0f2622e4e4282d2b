"""Rows that differ only in a rubric's `{{ NAME }}` values are distinct rows."""

from judge_train.data.augmentation import derive_pairs
from judge_train.data.checks import find_duplicates
from tests.fakes import make_example


def make_scored_example(score, response, diet):
    fields = {"input": "A recipe?", "response": response, "variables": (("diet", diet),)}
    return make_example(score, "quality", f"{response}-{diet}", **fields)


def test_other_values_are_not_conflicting_duplicates():
    examples = [
        make_scored_example(1, "Omelette", "vegan"),
        make_scored_example(5, "Omelette", "keto"),
    ]
    assert find_duplicates(examples) == ([], [])


def test_pairs_are_derived_only_under_equal_values():
    omelette = make_scored_example(1, "Omelette", "vegan")
    assert not derive_pairs([omelette, make_scored_example(5, "Steak", "keto")], 0)
    assert len(derive_pairs([omelette, make_scored_example(5, "Salad", "vegan")], 0)) == 1
