import json
import math
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from judge_serve import Judge, load_rubrics, read_items
from judge_serve.engines.base import EngineOutput
from tests.fakes import make_function_judge
from tests.serving import run_server, score_by_keyword


def compute_output(request):
    if request.explain is not None:
        return EngineOutput(feedback=f"Hence {request.explain}.")
    return (
        EngineOutput(error="too long")
        if request.item.response == "long"
        else score_by_keyword(request)
    )


JUDGE = make_function_judge(compute_output)


@pytest.fixture(scope="module")
def sdk():
    with (
        run_server(JUDGE) as client,
        openai.OpenAI(base_url=f"{client.url}/v1", api_key="-") as sdk,
    ):
        yield sdk


def build_turns(response="good"):
    return [{"role": "user", "content": "q"}, {"role": "assistant", "content": response}]


def create_completion(sdk, messages=None, model="judge/correct", **options):
    return sdk.chat.completions.create(model=model, messages=messages or build_turns(), **options)


def test_models_are_judges_and_their_rubrics(sdk):
    assert [model.id for model in sdk.models.list()][:2] == ["judge", "judge/quality"]
    assert sdk.models.retrieve("judge/correct").id == "judge/correct"
    with pytest.raises(openai.NotFoundError, match="judge/correct"):
        create_completion(sdk, model="gpt-4")


def test_last_assistant_turn_is_judged_as_text(sdk):
    item_json = json.dumps({"response": "fine", "rubric": "quality"})
    reply = create_completion(sdk, build_turns(item_json), temperature=0, max_tokens=5)
    item = JUDGE.engine.requests[-1].item
    assert (item.input, item.response, item.rubric.name) == ("q", item_json, "correct")
    assert reply.choices[0].message.content == "fail"
    assert reply.verdict["probs"]["fail"] == 0.9


def test_user_message_is_a_json_item_or_a_whole_prompt(sdk):
    pair = json.dumps({"input": "q", "response_a": "good", "response_b": "bad"})
    create_completion(sdk, [{"role": "user", "content": pair}], model="judge")
    assert JUDGE.engine.requests[-2].item.responses == ("good", "bad")
    parts = [{"type": "text", "text": "Grade this:"}, {"type": "text", "text": "good"}]
    reply = create_completion(
        sdk, [{"role": "system", "content": "s"}, {"role": "user", "content": parts}]
    )
    assert JUDGE.engine.requests[-1].item.response == "Grade this:\ngood"
    assert reply.choices[0].message.content == "pass"


def test_streams_and_log_probabilities(sdk):
    chunks = list(create_completion(sdk, stream=True, stream_options={"include_usage": True}))
    assert chunks[0].choices[0].delta.content == "pass"
    assert chunks[1].usage is not None
    [token] = create_completion(sdk, logprobs=True, top_logprobs=5).choices[0].logprobs.content
    probs = {top.token: math.exp(top.logprob) for top in token.top_logprobs}
    assert probs == pytest.approx({"pass": 0.9, "fail": 0.1})


def test_structured_replies(sdk):
    class Grade(BaseModel):
        reasoning: str
        verdict: Literal["PASS", "FAIL"]
        passed: bool

    class Rating(BaseModel):
        score: int
        rating: float

    def parse_reply(model, response_format):
        reply = sdk.chat.completions.parse(
            model=model, messages=build_turns("bad"), response_format=response_format
        )
        return reply.choices[0].message.parsed

    assert parse_reply("judge/correct", Grade) == Grade(
        reasoning="Hence fail.", verdict="FAIL", passed=False
    )
    rating = parse_reply("judge/quality", Rating)
    assert (rating.score, rating.rating) == (5, pytest.approx(4.75))
    with pytest.raises(openai.UnprocessableEntityError, match="cannot fill"):
        parse_reply("judge/quality", Grade)
    content = (
        create_completion(sdk, response_format={"type": "json_object"}).choices[0].message.content
    )
    assert json.loads(content).items() >= {"pass": True, "score": 1, "label": "pass"}.items()


def test_failed_verdict_is_an_error_response(sdk):
    with pytest.raises(openai.UnprocessableEntityError, match="too long"):
        create_completion(sdk, build_turns("long"))


TOOL_CALL = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
TRACE = [
    {"role": "user", "content": "Refund it."},
    {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "done"},
    {"role": "assistant", "content": "All good."},
]


@pytest.mark.parametrize("turn_count", [2, 3, 4])
def test_agent_trace_is_judged_as_in_a_file_on_every_route(turn_count):
    rubrics = load_rubrics(
        {"done": {"kind": "pass_fail", "scope": "conversation", "criteria": "c"}}
    )
    judge, messages = make_function_judge(score_by_keyword, rubrics), TRACE[:turn_count]
    [expected] = read_items([{"input": messages}], rubrics)
    with run_server(judge) as client, Judge.load(client.url) as remote_judge:
        client.post("/v1/chat/completions", json={"model": "judge", "messages": messages})
        client.post("/v1/judge", json={"input": messages})
        remote_judge.judge_batch([expected])
    assert "refund" in expected.response
    assert [request.item.content_hash for request in judge.engine.requests] == [
        expected.content_hash
    ] * 3
