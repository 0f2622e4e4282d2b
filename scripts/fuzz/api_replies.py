"""Fuzz the API engine with mutated responses, through the real SDKs and an in-memory transport."""

import json
import math
import os
import random
import tempfile
from collections.abc import Callable
from functools import cache
from typing import Any

import httpx2

from judge_core.schema.rubric import Rubric
from judge_serve.engines.api import batches
from judge_serve.engines.api.endpoint import Endpoint, Prices
from judge_serve.judges.api import ApiJudge
from judge_serve.options import JudgeOptions
from scripts.fuzz.driver import mutate_bytes, run_fuzzer
from tests.fake_apis import ErrorReply, FakeApi, RawCompletion
from tests.fakes import RUBRICS, make_item

TEXT_TEMPLATES = (
    "ANSWER",
    "<think>\nANSWER\n</think>\n\nANSWER",
    "Result:\n```json\nANSWER\n```\nDone.",
    "<|channel|>analysis<|message|>No.<|channel|>final<|message|>ANSWER",
)
ERROR_PAYLOADS: tuple[dict[str, Any], ...] = (
    {"error": {"code": 429, "type": "rate_limit_error", "message": "Slow down."}},
    {"error": {"code": "context_length_exceeded", "message": "max_tokens: context length is 8"}},
    {"choices": [{"finish_reason": "error", "error": {"code": 502, "message": "No system role"}}]},
    {"content": [], "stop_reason": "refusal", "stop_details": {"category": "cyber"}},
)
REPLACEMENTS = (
    None,
    True,
    -1,
    0.5,
    10**400,
    math.nan,
    math.inf,
    "",
    "\ud83d",
    [],
    [[]],
    {},
    "Pass",
)
RETRY_AFTER_VALUES = ("0", "nan", "inf", "-1", "soon", "Mon, 01 Jan 99999999999 00:00:00 GMT")
ENDPOINT_SETTINGS: tuple[dict[str, Any], ...] = (
    {"provider": "openai"},
    {"provider": "anthropic"},
    {"provider": "openai", "decisions": True},
    {"provider": "openai", "batch": True},
    {"provider": "anthropic", "batch": True},
)


def mutate_json(value: Any, rng: random.Random) -> Any:
    """Replace or remove one random node of `value`."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(REPLACEMENTS)
    mutated = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del mutated[key]
    else:
        mutated[key] = mutate_json(value[key], rng)
    return mutated


def mutate_content(content: bytes, rng: random.Random) -> bytes:
    """Mutate the bytes of the JSON lines in `content`, or the structure of each line."""
    if rng.random() < 0.3:
        return mutate_bytes(content, [content], rng)
    values = [mutate_json(json.loads(line), rng) for line in content.splitlines() if line]
    return "\n".join(map(json.dumps, values)).encode()


def build_completion(rubric: Rubric, rng: random.Random) -> RawCompletion:
    """Return a generated text for `rubric`, mutated half of the time, with log-probabilities."""
    fields = {"explanation": "Because.", "feedback": "Fine.", "verdict": str(rubric.labels[0])}
    answer = json.dumps(fields if rng.random() < 0.8 else mutate_json(fields, rng))
    text = rng.choice(TEXT_TEMPLATES).replace("ANSWER", answer)
    if rng.random() < 0.4:
        corpus = [template.encode() for template in TEXT_TEMPLATES]
        text = mutate_bytes(text.encode(), corpus, rng).decode(errors="surrogateescape")
    prefix, label, suffix = text.rpartition(fields["verdict"])
    tokens = [{prefix: 0.0}, {label: -0.2, str(rubric.labels[1]): -2.0}, {suffix: 0.0}]
    return RawCompletion(text, tokens=tokens)


def build_handler(rubric: Rubric, rng: random.Random) -> Callable[[Any], httpx2.Response]:
    """Return a transport handler that corrupts some responses of a fake API."""
    api = FakeApi(lambda _: build_completion(rubric, rng))
    api.url = "http://127.0.0.1"

    def handle_request(request: httpx2.Request) -> httpx2.Response:
        payload = api.handle_request(request.method, request.url.path, request.read(), {})
        status, headers = 200, {"content-type": "application/json"}
        if isinstance(payload, ErrorReply):
            return httpx2.Response(payload.status)
        if rng.random() < 0.1:
            status, payload = rng.choice([200, 200, 400, 429, 500]), rng.choice(ERROR_PAYLOADS)
            headers["retry-after"] = rng.choice(RETRY_AFTER_VALUES)
        content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        if content.strip() and rng.random() < 0.3:
            content = mutate_content(content, rng)
        return httpx2.Response(status, headers=headers, content=content)

    return handle_request


@cache
def create_judge(settings_index: int) -> tuple[ApiJudge, httpx2.MockTransport]:
    """Return a judge and its transport. They are reused because an SDK client is slow to create."""
    settings = ENDPOINT_SETTINGS[settings_index]
    endpoint = Endpoint(
        model="m",
        base_url="http://127.0.0.1" + ("/v1" if settings["provider"] == "openai" else ""),
        prices=Prices(input=1, output=1),
        deadline=0.001,
        allow_mixed_versions=True,
        **settings,
    )
    judge = ApiJudge(endpoint, RUBRICS, JudgeOptions())
    judge.start()
    transport = httpx2.MockTransport(lambda _: httpx2.Response(500))
    provider = judge.api.provider
    provider.client = provider.client.with_options(http_client=httpx2.Client(transport=transport))
    return judge, transport


def run_case(rng: random.Random) -> None:
    """Judge one item, and check that its verdict is valid and can be saved."""
    judge, transport = create_judge(rng.randrange(len(ENDPOINT_SETTINGS)))
    rubric = RUBRICS[rng.choice(["correct", "quality", "stance"])]
    transport.handler = build_handler(rubric, rng)
    item = make_item(rubric, id=rng.random())
    [verdict] = judge.judge_batch([item], "after")
    json.dumps(verdict.to_row(), ensure_ascii=False, allow_nan=False).encode()
    assert verdict.error if verdict.label is None else verdict.label in rubric.labels
    assert verdict.probs is None or math.isclose(sum(verdict.probs.values()), 1, abs_tol=1e-3)


if __name__ == "__main__":
    batches.INITIAL_POLL_SECONDS = 0
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["JUDGESMITH_CACHE"] = cache_directory
        run_fuzzer(run_case)
