"""A judge in a test suite. Run: JUDGE=my-judge pytest examples/test_replies.py"""

import os

import pytest

from judge_serve import Judge

POLICY = "Returns are accepted within 30 days, with a receipt."


def generate_reply(question):
    """Call your own application here."""
    return "You can return it within 30 days if you have the receipt."


@pytest.fixture(scope="session")
def judge():
    with Judge.load(os.environ["JUDGE"]) as loaded:
        yield loaded


@pytest.mark.parametrize("question", ["Can I return a lamp?", "How long do I have for a return?"])
def test_the_reply_follows_the_policy(judge, question):
    reply = generate_reply(question)
    verdict = judge.grade(input=question, context=POLICY, response=reply, rubric="grounded")
    assert verdict.label == "pass", verdict
