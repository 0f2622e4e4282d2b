"""Retrieval-based shortening, and its effect on calibration."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from judge_core.prompts.shortening import TRUNCATION_MARKER, ItemShortener
from judge_core.schema.calibration import Calibration
from judge_core.schema.rubric import Message
from judge_serve.engines.base import EngineOutput
from tests.core.prompts.long_contexts import LANGUAGES, make_long_item
from tests.fakes import RUBRICS, make_function_judge, make_item

FILLER = [f"Shop {n} sells lamps, chairs and rugs, and is closed on holidays." for n in range(60)]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("language", LANGUAGES)
def test_deciding_sentence_survives_15_fold_shortening(language, chunked):
    for seed in range(10):
        item, fact = make_long_item(seed, language, 450, chunked)
        length = sum(map(len, item.context))
        shortened = ItemShortener(item).shorten(length // 15)
        context = "".join(shortened.context).replace(TRUNCATION_MARKER, "")
        assert fact in context and len(context) <= length // 15
        assert (shortened.input, shortened.response) == (item.input, item.response)


@pytest.mark.parametrize("combine", [tuple, lambda texts: (" ".join(texts),)])
@pytest.mark.parametrize(
    ("question", "fact"),
    [
        ("When do you open?", "We open at four."),
        ("Когда вы открываетесь?", "Магазин открывается в четыре."),
        ("ร้านเปิดกี่โมง", "ร้านเปิดสี่โมง\n"),
        ("متى يفتح المتجر؟", "متجرنا يفتح في الرابعة."),
    ],
)
def test_contradicting_sentence_is_kept_in_any_script(question, fact, combine):
    context = combine([*FILLER[:30], fact, *FILLER[30:]])
    item = make_item(input=question, context=context, response="At nine.")
    assert fact in "".join(ItemShortener(item).shorten(200).context)


def test_each_claim_of_response_keeps_its_evidence():
    facts = ["Parking is free.", "Dogs must stay outside.", "The manager is Ms Okoro."]
    context = " ".join([*FILLER[:9], facts[0], *FILLER[9:30], facts[1], *FILLER[30:], facts[2]])
    response = "Parking costs money. Dogs are welcome. Ask for the manager."
    item = make_item(input="Which shop sells lamps?", context=(context,), response=response)
    (shortened,) = ItemShortener(item).shorten(400).context
    assert all(fact in shortened for fact in facts)


def test_conversation_keeps_request_and_relevant_turn_in_order():
    contents = [
        "Be brief.",
        *FILLER[:30],
        "I am allergic to peanuts.",
        *FILLER[30:],
        "Any peanuts?",
    ]
    roles = ["system", *["user", "assistant"] * 30, "user", "user"]
    turns = tuple(Message(role=r, content=c) for r, c in zip(roles, contents, strict=True))
    shortened = ItemShortener(make_item(input=turns, response="Enjoy!")).shorten(150).input
    assert (shortened[0], shortened[-1]) == (turns[0], turns[-1]) and len(shortened) < 8
    assert any(turn.role == "user" and "allergic" in turn.content for turn in shortened)


def test_shortening_commutes_with_swapping_responses():
    responses = {"response_a": " ".join(FILLER[:20]), "response_b": "Rugs. " * 200}
    pair = make_item("better", context=tuple(FILLER), **responses)
    shortened = ItemShortener(pair).shorten(300)
    assert shortened == ItemShortener(pair.swap_responses()).shorten(300).swap_responses()
    assert max(map(len, shortened.responses)) < 400


@given(st.lists(st.text("ab .\n。字", max_size=600), max_size=3), st.text(max_size=30))
def test_any_text_is_unchanged_within_budget_and_only_truncated_beyond_it(context, response):
    item = make_item(context=tuple(filter(None, context)), response=response)
    shortener = ItemShortener(item)
    assert shortener.shorten(2000) == item
    for text in shortener.shorten(20).context:
        assert any(
            all(part in chunk for part in text.split(TRUNCATION_MARKER)) for chunk in context
        )


@pytest.mark.parametrize(
    ("shortened_rows", "expected"),
    [(0, [True, False]), (2, [True, False]), (20, [True, True]), (40, [False, True])],
)
def test_verdict_is_calibrated_only_if_calibration_saw_similar_rows(shortened_rows, expected):
    judge = make_function_judge(
        lambda request: EngineOutput(probs=[0.8, 0.2], shortened=request.item.id == "long")
    )
    calibration = Calibration(slope=1, bias=[0, 0], rows=40, shortened_rows=shortened_rows)
    judge.calibration = {RUBRICS["correct"].fingerprint: calibration}
    verdicts = judge.judge_all([make_item(id="short"), make_item(id="long")])
    assert [verdict.calibrated for verdict in verdicts] == expected
