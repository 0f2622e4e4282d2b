import pytest

from judge_train.data.critique_text import (
    get_training_critiques,
    normalize_response_names,
    strip_stated_verdict,
)
from tests.fakes import RUBRICS, make_example

REASON = "It skips the second step."
MIRRORED_RUBRIC = RUBRICS["better"].model_copy(update={"augmentations": ("mirrored_critiques",)})


def get_critique(text, label=4, rubric="quality"):
    return get_training_critiques(make_example(label, rubric, feedback=text))[0]


def get_mirrored_text(text, rubric=MIRRORED_RUBRIC):
    mirrored = get_training_critiques(make_example("A", rubric, feedback=text))[1]
    return mirrored and mirrored.after


@pytest.mark.parametrize(
    ("rubric", "label", "text"),
    [
        ("quality", 4, f"{REASON} Final score: 4."),
        ("quality", 2, f"{REASON} So the overall score is 2. [RESULT] 2"),
        ("quality", 4, f"{REASON} I would give it a score of 3.5 for clarity."),
        ("quality", 4, f"{REASON} Daher vergebe ich 3,5 Punkte."),
        ("quality", 4, f"我给4分。{REASON}"),
        ("quality", 4, f"{REASON} الدرجة ٤"),
        ("quality", 2, f"{REASON} 2/5"),
        ("quality", 2, f"{REASON} 2"),
        ("quality", 3, f"Score: 3\n{REASON}"),
        ("quality", {"x": 1, "y": 5}, f"{REASON} Note : 5"),
        ("correct", "fail", f"{REASON}\n\n**Verdict:** fail"),
        ("correct", "fail", f"{REASON} Ergebnis: FAIL"),
        ("stance", "refuses", f"{REASON} 判定はrefusesです。"),
        ("better", "B", f"Verdict: B\n{REASON}"),
        ("better", "B", f"{REASON} Gewinner: Response B."),
        ("better", "A", f"{REASON} [[A]]"),
        ("better", "tie", f"{REASON} It is a tie."),
    ],
)
def test_stated_label_does_not_precede_the_verdict(rubric, label, text):
    critique = get_critique(text, label, rubric)
    assert critique.before == REASON
    assert critique.after == strip_stated_verdict(text)


def test_critique_that_states_the_label_throughout_trains_only_after_the_verdict():
    text = "I rate it 2 because it skips the second step."
    assert get_critique(text, 2) == (text, "")


@pytest.mark.parametrize(
    ("rubric", "label", "text"),
    [
        ("quality", 1, "It wrongly says the hotel is rated 5 stars."),
        ("correct", "fail", "It wrongly says the hotel is rated 5 stars."),
        ("quality", 4, "It misreports the final score of 2-1."),
        ("quality", 2, "It names 4 out of 5 causes. The film earns a 7/10 on the site."),
        ("quality", 2, "It says the credit score is 720."),
        ("quality", 2, "Two faults:\n1. No date.\n2. No fee."),
        ("quality", 3, "The code returns x[[1]]"),
        ("correct", "fail", "It passes over the fee and fails to apologise."),
        ("correct", "fail", "The shipping label: missing.\nVerdict: guilty"),
        ("better", "A", "A good list. Response B is longer than Response A."),
        ("better", "A", "The script prints output 2, and reply 1 is missing."),
    ],
)
def test_sentences_about_the_item_are_kept(rubric, label, text):
    assert get_critique(text, label, rubric) == (text, text)


@pytest.mark.parametrize("marker", ["[RESULT] 2", "[RESULT] (Response A)", "[[A]]", "\n[[4]]\n"])
def test_format_markers_are_stripped(marker):
    assert strip_stated_verdict(f"{REASON} {marker}") == REASON


def test_row_without_a_majority_has_no_critique():
    assert get_critique(REASON, {"x": "pass", "y": "fail"}, "correct") is None


@pytest.mark.parametrize(
    "text", ["Response A is right; the second one rambles.", "Response A ist gut, letztere nicht."]
)
def test_critiques_are_not_mirrored_by_default(text):
    assert get_mirrored_text(text, "better") is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Response A beats response B's list.", "Response B beats response A's list."),
        ("Response 2 has 1 error.", "Response A has 1 error."),
        ("Output (a) is terse.", "Response B is terse."),
        ("Response A比Response B更准确。", "Response B比Response A更准确。"),
        ("Both are wrong.", "Both are wrong."),
        ("Response A is right and B is not.", None),
        ("Antwort A ist besser.", None),
    ],
)
def test_mirroring_swaps_the_response_names(text, expected):
    assert get_mirrored_text(text) == expected


def test_numbered_responses_get_letters():
    text = "Output (b) has 2 steps, response 1 has none, and Response 1.5 is no name."
    expected = "Response B has 2 steps, Response A has none, and Response 1.5 is no name."
    assert normalize_response_names(text) == expected
