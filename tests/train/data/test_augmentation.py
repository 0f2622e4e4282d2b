from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from judge_train.data.augmentation import derive_pairs, drop_references
from tests.fakes import RUBRICS, make_example


def make_scored_example(score, id, input="q", rubric="quality", **fields):
    return make_example(score, rubric, id, input=input, **{"response": f"r{id}", **fields})


@given(st.lists(st.tuples(st.sampled_from("pqr"), st.integers(1, 5)), max_size=40), st.integers())
def test_pairs_prefer_the_higher_score_within_one_input(rows, seed):
    examples = [make_scored_example(score, id, input) for id, (input, score) in enumerate(rows)]
    by_response = {example.item.response: example for example in examples}
    pairs = derive_pairs(examples, seed)
    assert pairs == derive_pairs(examples, seed)
    assert len({pair.item.key for pair in pairs}) == len(pairs) <= 1 + len(examples) / 4
    assert bool(pairs) == (len(set(rows)) > len({input for input, _ in rows}))
    for pair in pairs:
        a, b = (by_response[response] for response in pair.item.responses)
        assert a.item.group == b.item.group == pair.item.group
        assert a.gold_label != b.gold_label and pair.gold_label == (
            "A" if a.gold_label > b.gold_label else "B"
        )
        assert RUBRICS["quality"].criteria in pair.item.rubric.criteria


def test_many_responses_to_one_input_give_few_pairs_with_winners_on_both_sides():
    labels = [
        p.label for p in derive_pairs([make_scored_example(i % 5 + 1, i) for i in range(2000)], 0)
    ]
    assert len(labels) == 500 and 200 < labels.count("A") < 300


def test_close_means_and_other_references_make_no_pair():
    assert not derive_pairs(
        [make_scored_example(4, 1), make_scored_example({"x": 4, "y": 5}, 2)], 0
    )
    assert not derive_pairs(
        [make_scored_example(1, 1), make_scored_example(5, 2, reference=("other",))], 0
    )


def test_labelled_pair_is_not_derived_again():
    rows = [make_scored_example(1, 1), make_scored_example(5, 2)]
    [pair] = derive_pairs(rows, 0)
    labelled_pair = make_example("A", pair.item.rubric, input="q", response_a="r1", response_b="r2")
    assert not derive_pairs([*rows, labelled_pair], 0)


def test_pair_from_a_model_score_is_model_labelled():
    [pair] = derive_pairs(
        [make_scored_example(5, 1), replace(make_scored_example(1, 2), label_source="model")], 0
    )
    assert pair.label_source == "model"


def test_references_are_dropped_by_input_with_the_critiques():
    examples = [
        make_example("pass", id=i, feedback=text, reference=("x",))
        for i in range(1000)
        for text in ("It matches the reference.", "Paris is right.")
    ]
    augmented = drop_references(examples, 0.25, 0)
    dropped = [example for example in augmented if not example.item.reference]
    assert {example.feedback for example in dropped} == {None}
    assert len(dropped) == 2 * len({example.item.input for example in dropped})
    assert len(dropped) == pytest.approx(500, rel=0.15)
    assert sum(a != b for a, b in zip(augmented, examples, strict=True)) == len(dropped)
    assert drop_references(examples[100:], 0.25, 0) == augmented[100:]
    assert drop_references(examples, 0, 0) == examples


def test_default_reference_dropout_applies_only_to_rubrics_that_list_it():
    rubric = RUBRICS["quality"].model_copy(update={"augmentations": ("reference_dropout",)})
    examples = [make_example(3, rubric, i, reference=("x",)) for i in range(1000)]
    examples += [make_example("pass", id=i, reference=("x",)) for i in range(1000)]
    dropped = [row for row in drop_references(examples, None, 0) if not row.item.reference]
    assert {row.item.rubric.name for row in dropped} == {"quality"}
    assert len(dropped) == pytest.approx(150, rel=0.2)
