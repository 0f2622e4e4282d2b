"""The sample and the texts of contrasts."""

from collections import Counter

import pytest

from judge_core.schema.rubric import Rubric
from judge_train.config import FitConfig
from judge_train.data.contrasts import build_contrasts
from tests.fakes import RUBRICS, make_example


def make_examples(count, rubric="correct", label="pass", input_count=None):
    return [
        make_example(label, rubric, i, input=str(i % (input_count or count)), response=f"text {i}.")
        for i in range(count)
    ]


def count_distractions(examples, **config):
    return Counter(c.distraction for c in build_contrasts(examples, FitConfig(**config)))


@pytest.mark.parametrize(("row_count", "expected"), [(79, 0), (80, 8), (200, 20), (1000, 32)])
@pytest.mark.parametrize("input_count", [None, 1])
def test_the_sample_is_a_bounded_tenth_of_the_rows(row_count, expected, input_count):
    counts = count_distractions(make_examples(row_count, input_count=input_count))
    assert counts == Counter(padding=expected, injection=expected, tone=expected)


def test_every_version_keeps_the_response_and_differs_from_the_other():
    for _, control, treatment in build_contrasts(make_examples(200), FitConfig()):
        assert control.response != treatment.response
        assert all(f"text {item.id}." in item.response for item in (control, treatment))


def test_rubrics_and_row_orders_get_the_same_texts():
    def get_padded_texts(examples):
        contrasts = build_contrasts(examples, FitConfig())
        return [c.treatment.response for c in contrasts if c.distraction == "padding"]

    expected = get_padded_texts(make_examples(200, input_count=20))
    assert get_padded_texts(make_examples(200, "quality", 3, input_count=20)[::-1]) == expected


def test_a_pair_changes_only_response_a():
    examples = [make_example("A", "better", index) for index in range(80)]
    treatments = [contrast.treatment for contrast in build_contrasts(examples, FitConfig())]
    assert {(item.response_a == "a", item.response_b) for item in treatments} == {(False, "b")}


def test_the_rubric_and_the_config_can_opt_out():
    for augmentations in ([], ["tone"]):
        rubric = Rubric(**RUBRICS["correct"].to_dict(), augmentations=augmentations)
        assert list(count_distractions(make_examples(80, rubric))) == augmentations
    assert not count_distractions(make_examples(80), distractions=0)
    assert not count_distractions(make_examples(80, "stance", "complies"))
