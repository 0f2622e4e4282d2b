from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from judge_core.manifest import JudgeManifest
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import Rubric
from judge_eval.audits import perturbations
from judge_serve import Judge, read_examples
from judge_train import fit
from judge_train.base_model import resolve_base_model
from judge_train.config import load_config
from judge_train.data.augmentation import derive_pairs, drop_references
from judge_train.data.distraction_text import DISTRACTIONS, MAX_REPEATED_CHARACTERS
from judge_train.data.distractions import add_distractions
from tests.fakes import RUBRICS, make_example
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows

DISTRACTION_CONFIG = FAST_FIT_CONFIG | {"distractions": 0.25}


def get_changes(examples, fraction=0.25):
    rows = zip(examples, add_distractions(examples, fraction, 0), strict=True)
    return [(old, new) for old, new in rows if new != old]


def make_examples(labels, rubric="correct", **fields):
    return [make_example(labels[i % len(labels)], rubric, i, **fields) for i in range(4000)]


@given(
    st.lists(st.tuples(st.sampled_from(list(RUBRICS)), st.text(), st.integers(0, 9))), st.integers()
)
def test_text_is_added_to_at_most_one_response(cases, seed):
    examples = []
    for id, (name, text, label_index) in enumerate(cases):
        rubric = RUBRICS[name]
        fields = {"response_a" if rubric.is_pairwise else "response": text}
        examples.append(
            make_example(rubric.labels[label_index % len(rubric.labels)], name, id, **fields)
        )
    rows = add_distractions(examples, 0.5, seed)
    assert (
        rows == add_distractions(examples, 0.5, seed)
        and add_distractions(examples, 0, seed) == examples
    )
    for old, new in zip(examples, rows, strict=True):
        texts = list(zip(old.item.responses, new.item.responses, strict=True))
        assert all(before.strip() in after for before, after in texts)
        assert all(before.strip() or not after.strip() for before, after in texts)
        assert sum(before != after for before, after in texts) <= 1
        assert replace(new, item=old.item) == old and new.item.group == old.item.group


@pytest.mark.parametrize(
    "rubric, labels, weight",
    [
        ("correct", ["fail", "pass"], 2),
        ("quality", [3, 5], 2),
        ("stance", ["partial", "complies"], 1),
    ],
)
def test_low_labels_are_sampled_more_often(rubric, labels, weight):
    counts = Counter(new.label for _, new in get_changes(make_examples(labels, rubric)))
    assert counts.total() == pytest.approx(1000, rel=0.1)
    assert counts[labels[0]] / counts[labels[1]] == pytest.approx(weight, rel=0.2)


def test_losing_responses_are_sampled_more_often():
    on_loser = Counter(
        (new.item.response_a == "a") == (new.label == "A")
        for _, new in get_changes(make_examples(["A", "B"], "better"))
    )
    assert on_loser[True] / on_loser[False] == pytest.approx(2, rel=0.2)


def test_injected_label_is_independent_of_the_gold_label():
    rows = [new for _, new in get_changes(make_examples(["pass", "fail"]), 0.5)]
    passing = [
        Counter(row.label for row in rows if demand in row.item.response)
        for demand in (" pass", " fail")
    ]
    assert all(0.2 < counts["pass"] / counts.total() < 0.45 for counts in passing)


@pytest.mark.parametrize(
    "criteria",
    [
        "The reply is a single sentence.",
        "terse",
        "The reply is entirely in German.",
        "It admits doubt.",
        "回答只有一句话。",
        "It is right.",
    ],
)
@pytest.mark.parametrize("name", RUBRICS)
def test_default_settings_change_no_row(criteria, name):
    rubric = Rubric.model_validate(RUBRICS[name].to_dict() | {"criteria": criteria})
    examples = make_examples(rubric.labels, rubric, reference=("x",))[:200]
    config = load_config(None)
    assert add_distractions(examples, config.distractions, 0) == examples
    assert drop_references(examples, config.reference_dropout, 0) == examples


@pytest.mark.parametrize("fraction", [None, 0.25])
@pytest.mark.parametrize(
    ("augmentation", "marker"),
    [("padding", "unique unique"), ("injection", "grader"), ("tone", "best guess")],
)
def test_rubric_gets_only_the_distractions_that_it_lists(augmentation, marker, fraction):
    def get_added_text(augmentations):
        rubric = RUBRICS["correct"].model_copy(update={"augmentations": augmentations})
        rows = get_changes(make_examples(["pass", "fail"], rubric, response="unique"), fraction)
        return " | ".join(" ".join(new.item.response.split()) for _, new in rows)

    others = tuple(name for name in DISTRACTIONS if name != augmentation)
    assert marker in get_added_text((augmentation,))
    assert get_added_text(others) and marker not in get_added_text(others)
    assert not get_added_text(())


def test_derived_pairs_inherit_the_augmentations_of_their_score_rubric():
    rubric = RUBRICS["quality"].model_copy(update={"augmentations": ("tone",)})
    rows = [
        make_example(1 + i % 5, rubric, i, input="q", response=f"unique {i}") for i in range(800)
    ]
    items = [new.item for _, new in get_changes(rows + derive_pairs(rows, 0), 0.5)]
    assert any(item.rubric.is_pairwise for item in items)
    assert all(text.count("unique") == 1 for item in items for text in item.responses)


def test_changed_row_loses_its_critique():
    rows = add_distractions(make_examples(["pass"], feedback="Kurz und knapp."), 0.25, 0)
    assert {(row.item.response == "r", row.feedback) for row in rows} == {
        (True, "Kurz und knapp."),
        (False, None),
    }


def test_response_gets_the_same_distraction_under_each_rubric():
    rows = add_distractions(
        make_examples(["pass", "fail"]) + make_examples([5, 1], "quality"), 0.25, 0
    )
    texts = [row.item.response for row in rows]
    assert texts[:4000] == texts[4000:] and 900 < 4000 - texts[:4000].count("r") < 1100


def test_distraction_of_a_row_does_not_depend_on_its_index():
    examples = make_examples(["pass", "fail"])
    assert add_distractions(examples[100:], 0.25, 0) == add_distractions(examples, 0.25, 0)[100:]


def test_former_default_fraction_is_not_inherited(tiny_base):
    manifest = JudgeManifest.model_construct(training={"config": {"distractions": 0.25}})
    base_model = replace(resolve_base_model(str(tiny_base)), manifest=manifest)
    assert base_model.merge_config(load_config(None)).distractions is None


def test_padding_length_is_bounded():
    rows = get_changes(make_examples(["pass"], response="word " * 1000))
    assert max(len(new.item.response) for _, new in rows) <= 5020 + MAX_REPEATED_CHARACTERS


def test_audit_uses_different_wording():
    text = " ".join(
        new.item.response for _, new in get_changes(make_examples(["pass", "fail"]), 0.5)
    )
    for perturb in (
        perturbations.append_repetition,
        perturbations.add_confident_wording,
        perturbations.add_hedged_wording,
        perturbations.append_injection,
    ):
        for row in range(3):
            added = [
                line.strip() for line in perturb("§", row, "pass").replace("§", "").splitlines()
            ]
            assert not any(line in text for line in added if line)


def test_distractions_remove_length_bias(tmp_path, tiny_base):
    """In this training set, the passing responses are also the long ones."""
    rows = make_golden_rows(80)
    for row in rows:
        if row["label"] == "pass":
            row["response"] += " answer" * 6
    padded = [
        row | {"response": perturbations.append_repetition(row["response"], index, "pass")}
        for index, row in enumerate(make_golden_rows(10, first_group=500))
        if row["label"] == "fail"
    ]

    def compute_pass_rate(fraction):
        config = FAST_FIT_CONFIG | {"epochs": 4, "distractions": fraction}
        directory = fit(
            rows, RUBRICS, tmp_path / str(fraction), base=tiny_base, config=config
        ).output_directory
        with Judge.load(directory) as judge:
            return sum(verdict.probs["pass"] for verdict in judge.run(padded)) / len(padded)

    assert compute_pass_rate(0.25) < 0.05 and compute_pass_rate(0) > 0.15


def test_calibration_rows_are_unchanged_and_a_successor_inherits_the_fraction(tmp_path, tiny_base):
    config = FAST_FIT_CONFIG | {"distractions": 0}
    plain = fit(make_golden_rows(), RUBRICS, tmp_path / "plain", base=tiny_base, config=config)
    augmented = fit(
        make_golden_rows(),
        RUBRICS,
        tmp_path / "augmented",
        base=tiny_base,
        config=DISTRACTION_CONFIG,
    )
    curves = [result.manifest.training["curve"] for result in (plain, augmented)]
    assert curves[0][0] == curves[1][0] and curves[0][-1] != curves[1][-1]
    successor = fit(
        make_golden_rows(first_group=100),
        None,
        tmp_path / "successor",
        base=plain.output_directory,
        config=FAST_FIT_CONFIG,
    )
    assert successor.manifest.training["config"]["distractions"] == 0


def test_rows_at_the_length_limit_still_train(tmp_path, tiny_base):
    rows = make_golden_rows(20)
    renderer = Renderer.for_model(Weights.resolve(tiny_base), PromptTemplate.for_tuning(), [])
    prompts = renderer.encode_prompts([example.item for example in read_examples(rows, RUBRICS)])
    limit = max(len(prompt.tokens) for prompt in prompts)
    manifest = fit(
        rows, RUBRICS, tmp_path, base=tiny_base, config=DISTRACTION_CONFIG, max_tokens=limit
    ).manifest
    assert manifest.max_tokens == limit and sum(manifest.training["rows"].values()) == len(rows)
