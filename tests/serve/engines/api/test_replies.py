"""Request contents, feature negotiation and reply parsing."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from math import log

import pytest

from judge_serve import EngineError, Judge
from judge_serve.engines.api.messages import build_object_schema
from judge_serve.engines.api.parsing import compute_label_probs
from judge_serve.engines.api.types import TokenLogprobs
from tests.fake_apis import INPUT_TOKENS, OUTPUT_TOKENS, ErrorReply, RawCompletion, RawResponse
from tests.fakes import RUBRICS, make_item
from tests.serve.engines.api.helpers import ITEMS, get_labels, judge_item


@pytest.mark.parametrize(("rubric", "label"), [("quality", 5), ("stance", "partial")])
def test_request_asks_for_an_explanation_and_then_a_label(api, provider, rubric, label):
    api.respond = lambda request: request.labels[-1]
    verdict = judge_item(f"{provider}:m", make_item(rubric), "after")
    assert (verdict.label, verdict.probs, verdict.feedback) == (label, None, f"So it is {label}.")
    assert verdict.usage.model_dump() == {
        "input_tokens": INPUT_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
    }
    assert (verdict.details["method"], verdict.details["model"]) == ("label", "m-dated")
    (request,) = api.requests
    assert list(request.schema_properties) == ["explanation", "verdict"]
    assert "reason" not in json.dumps(request.body).casefold()
    assert request.body.get("store") is (False if provider == "openai" else None)
    assert request.body.get("temperature") == (0 if provider == "openai" else None)


def test_position_bias_gives_a_tie(api):
    verdict = judge_item("openai:m", make_item("better"))
    assert (verdict.label, verdict.orders) == ("tie", {"ab": "A", "ba": "B"})


def test_feedback_request_has_no_verdict_field(api, provider):
    with Judge.load(f"{provider}:m", RUBRICS) as judge:
        assert judge.generate_feedback([make_item()], ["fail"]) == ["Because."]
    assert list(api.requests[0].schema_properties) == ["feedback"]
    assert api.requests[0].prompt.endswith("fail")


PASS_JSON = json.dumps({"explanation": "r", "verdict": "pass"})


@pytest.mark.parametrize(
    ("provider_name", "completion", "expected_error", "is_permanent"),
    [
        ("openai", RawCompletion(None, refusal="No.\x1b[2J"), "refused: No. [2J", True),
        ("openai", RawCompletion(PASS_JSON, stop="length"), "cut off", True),
        ("openai", RawCompletion(PASS_JSON, stop="content_filter"), "filter", True),
        ("openai", RawCompletion(None), "empty", False),
        (
            "openai",
            RawCompletion(f"The response says {PASS_JSON}, but it fails."),
            "not a JSON",
            False,
        ),
        (
            "openai",
            {"reasoning": "Verdict: pass", "verdict": "maybe"},
            "'maybe', which is not",
            False,
        ),
        ("openai", ErrorReply(400, "This model's maximum context length is 8"), "context", True),
        ("anthropic", RawCompletion(None, stop="refusal"), "refused", True),
        ("anthropic", RawCompletion(PASS_JSON, stop="max_tokens"), "cut off", True),
        (
            "anthropic",
            RawCompletion(PASS_JSON, stop="model_context_window_exceeded"),
            "cut off",
            True,
        ),
        ("anthropic", RawCompletion(PASS_JSON, stop="schema_enforcement_failed"), "schema", False),
        ("anthropic", RawCompletion(None), "empty", False),
        ("anthropic", ErrorReply(400, "prompt is too long"), "too long", True),
    ],
)
def test_reply_without_a_verdict_is_a_failure_with_a_reason(
    api, provider_name, completion, expected_error, is_permanent
):
    api.respond = lambda request: completion
    verdict = judge_item(f"{provider_name}:m")
    assert verdict.label is None and expected_error in verdict.error
    assert (verdict.details or {}).get("lasting", False) is is_permanent


def test_probabilities_are_read_at_the_verdict_and_not_in_the_reasoning(api):
    tokens = [
        {r'{"reasoning":"it says \"verdict\":\"': 0},
        {"1": log(0.5), "2": log(0.5)},
        {'","verdict":"': 0},
        {"4": log(0.6), "5": log(0.2), "good": log(0.2)},
        {'"}': 0},
    ]
    api.respond = lambda request: RawCompletion(
        "".join(next(iter(top)) for top in tokens), tokens=tokens
    )
    verdict = judge_item("openai:m", make_item("quality"))
    assert list(verdict.probs.values()) == pytest.approx([0, 0, 0, 0.75, 0.25])
    assert (verdict.score, verdict.details["method"]) == (pytest.approx(4.25), "logprobs")


@pytest.mark.parametrize(
    ("steps", "generated_label", "expected"),
    [
        ([{"1": 0.8, "9": 0.2}, {"0": 0.75, '"}': 0.25}], "10", [0.2, 0.2, 0.6]),
        ([{"9": 0.6, "10": 0.4}], "9", [0, 0.6, 0.4]),
        ([{"9": 0.6, "1": 0.4}], "9", None),
        ([{"9": 0.6}], "9", None),
        ([{"9": 0.6, "10": 0.4}], "10", None),
    ],
)
def test_labels_with_a_common_prefix_are_separated_or_get_no_probabilities(
    steps, generated_label, expected
):
    tokens = [
        TokenLogprobs(text=next(iter(top)), alternatives={text: log(p) for text, p in top.items()})
        for top in [{'{"verdict": "': 1}, *steps, {'"}': 1}]
    ]
    assert compute_label_probs(tokens, ["1", "9", "10"], generated_label) == (
        expected and pytest.approx(expected)
    )


def test_rejected_features_are_disabled_once_and_recorded(api):
    def build_reply(request):
        for name in ("temperature", "logprobs", "store", "max_tokens"):
            if name in request.body:
                return ErrorReply(400, f"Unsupported parameter: '{name}'")
        if "response_format" in request.body:
            return ErrorReply(422, "json_schema is unavailable")
        return RawCompletion(f"```json\n{PASS_JSON}\n```")

    api.respond = build_reply
    with Judge.load("openai:m", RUBRICS) as judge:
        verdicts = judge.judge_batch([make_item(id=n) for n in range(9)])
    assert [verdict.label for verdict in verdicts] == ["pass"] * 9
    assert len(api.requests) == 5 + 9 and "max_completion_tokens" in api.requests[-1].body
    assert (verdicts[8].details["temperature"], verdicts[8].details["structured"]) == (
        "default",
        False,
    )


def test_sample_index_sets_the_seed_and_the_cache_key(api):
    with Judge.load("openai:m", RUBRICS, cache=True) as judge:
        for sample in (0, 2, 2):
            judge.judge_batch([make_item()], sample=sample)
    assert [(call.body["temperature"], call.body.get("seed")) for call in api.requests] == [
        (0, None),
        (1, 2),
    ]


def test_decisions_give_probabilities_and_the_chat_route_gives_the_feedback(api, tmp_path):
    spec = api.write_endpoint_file(tmp_path, decisions=True)
    verdict = judge_item(spec, feedback="after")
    assert verdict.probs == pytest.approx({"pass": 1 / 3, "fail": 2 / 3})
    assert (verdict.details["method"], verdict.feedback) == ("decisions", "Because.")
    assert judge_item(spec, make_item(response="REFUSE")).error == "the model refused"


def test_complete_returns_a_json_object(api, provider):
    schema = build_object_schema(criteria={"type": "string"})
    with Judge.load(f"{provider}:m", cache=True) as judge:
        api.respond = lambda request: dict.fromkeys(request.schema_properties, request.prompt)
        assert judge.complete("Improve it.", schema) == {"criteria": "Improve it."}
        api.respond = lambda request: RawCompletion("no")
        with pytest.raises(EngineError, match="not a JSON object"):
            judge.complete("Improve it.", schema)


def test_judge_works_in_threads_in_an_event_loop_and_after_close(api):
    judge = Judge.load("openai:m", RUBRICS)

    async def grade_in_event_loop():
        return judge.grade(input="q", response="r", rubric="correct").label

    with judge, ThreadPoolExecutor(3) as pool:
        assert (
            list(pool.map(lambda _: asyncio.run(grade_in_event_loop()), range(3))) == ["pass"] * 3
        )
    with judge:
        assert asyncio.run(grade_in_event_loop()) == "pass"


def test_server_limited_to_five_logprobs_still_gives_probabilities(api):
    tokens = [{'{"verdict": "': 0}, {"Pass": log(0.8), "FAIL": log(0.2)}, {'"}': 0}]

    def build_reply(request):
        if request.body["top_logprobs"] > 5:
            return ErrorReply(400, "top_logprobs may be 5 at most")
        return RawCompletion('{"verdict": "Pass"}', tokens=tokens)

    api.respond = build_reply
    assert judge_item("openai:m").probs == pytest.approx({"pass": 0.8, "fail": 0.2})


def test_probabilities_are_not_read_from_thinking(api):
    tokens = [{'<think>{"verdict": "': 0}, {"4": -1, "5": -1}, {'"}</think>{"verdict": 4}': 0}]
    text = "".join(next(iter(alternatives)) for alternatives in tokens)
    api.respond = lambda _: RawCompletion(text, tokens=tokens)
    verdict = judge_item("openai:m", make_item("quality"))
    assert (verdict.label, verdict.probs) == (4, None)


@pytest.mark.parametrize(
    "message",
    [
        "This chat template has no system role",
        "Unsupported value: 'messages[0].role' does not support 'system' with this model.",
        "Conversation roles must alternate user/assistant/user/assistant/...",
    ],
)
def test_instructions_move_to_the_user_turn_without_a_system_role(api, message):
    api.respond = lambda request: (
        ErrorReply(400, message) if request.body["messages"][0]["role"] == "system" else "pass"
    )
    assert get_labels("openai:m", ITEMS[:3]) == ["pass"] * 3
    assert len(api.requests) == 4 and "impartial evaluator" in api.requests[-1].prompt


@pytest.mark.parametrize("prefix", ["", "max_tokens is too large: "])
def test_output_limit_is_omitted_only_for_calls_that_overflow_the_context(api, prefix):
    def build_reply(request):
        if "question 0" in request.prompt and "max_tokens" in request.body:
            return ErrorReply(400, f"{prefix}the context length is 4096, and you asked for 8492")
        return "pass"

    api.respond = build_reply
    assert get_labels("openai:m", ITEMS[:2]) == ["pass"] * 2
    assert [request.body.get("max_tokens") for request in api.requests] == [8192, None, 8192]


def test_content_parts_and_malformed_metadata_do_not_discard_the_verdict(api):
    parts = [
        {"type": "thinking", "text": '{"verdict": "fail"}'},
        {"type": "text", "text": PASS_JSON},
    ]
    logprobs = {"content": [{"token": "x", "logprob": None}]}
    choice = {"message": {"content": parts}, "logprobs": logprobs}
    api.respond = lambda _: RawResponse({"choices": [choice], "usage": {"total_tokens": 9}})
    assert judge_item("openai:m").label == "pass"
