"""Retries, rate limits, timeouts and service failures."""

import time
import traceback
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Barrier, Event, Thread

import pytest

from judge_serve import EngineError, Judge
from judge_serve.engines.api.client import MAX_ATTEMPTS
from tests.fake_apis import API_KEY, ErrorReply, RawResponse
from tests.fakes import RUBRICS
from tests.serve.engines.api.helpers import (
    ITEMS,
    get_labels,
)


def test_concurrency_limit_is_reached_and_not_exceeded(api, tmp_path):
    barrier = Barrier(3, timeout=30)

    def build_reply(request):
        if len(api.requests) > 1:
            barrier.wait()
        return "pass"

    api.respond = build_reply
    assert get_labels(api.write_endpoint_file(tmp_path, concurrency=3)) == ["pass"] * 13
    assert api.max_concurrency == 3


@pytest.mark.parametrize("headers", [{"retry-after": "0.2"}, {"retry-after-ms": "200"}])
def test_retry_after_is_honored(api, provider, headers):
    times = []

    def build_reply(request):
        times.append(time.monotonic())
        return ErrorReply(429, headers=headers) if len(times) == 1 else "pass"

    api.respond = build_reply
    assert get_labels(f"{provider}:m", ITEMS[:1]) == ["pass"]
    assert times[1] - times[0] >= 0.2


@pytest.mark.parametrize(
    "retry_after",
    ["86400", "inf", formatdate(time.time() + 86400, usegmt=True)],
    ids=["seconds", "infinite", "date"],
)
def test_retry_after_beyond_the_deadline_stops_the_run(api, provider, retry_after):
    api.respond = lambda request: ErrorReply(429, headers={"retry-after": retry_after})
    with pytest.raises(EngineError, match="deadline"):
        get_labels(f"{provider}:m")
    assert len(api.requests) == 1


def test_hanging_call_times_out(api, tmp_path):
    released = Event()
    api.respond = lambda request: released.wait(30) and "pass"
    with Judge.load(api.write_endpoint_file(tmp_path, deadline=1), RUBRICS) as judge:
        assert "timed out" in judge.judge_batch(ITEMS[:1])[0].error
    released.set()


@pytest.mark.parametrize(("status", "attempt_count"), [(500, MAX_ATTEMPTS), (400, 1)])
def test_server_error_on_one_row_fails_only_that_row(api, provider, status, attempt_count):
    api.respond = lambda request: (
        ErrorReply(status, "boom") if "question 0" in request.prompt else "pass"
    )
    assert get_labels(f"{provider}:m") == [f"HTTP {status}: boom"] + ["pass"] * 12
    assert len(api.requests) == 12 + attempt_count


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (ErrorReply(401, f"Incorrect key {API_KEY[:12]}***"), "_API_KEY"),
        (ErrorReply(404, f"no model m for {API_KEY}"), r"no model m for \[key\]"),
        (ErrorReply(400, "Your credit balance is too low"), "credit"),
        (ErrorReply(429, "insufficient_quota"), "Add credit"),
        (ErrorReply(429, "This would exceed your monthly spend limit."), "monthly spend limit"),
        (RawResponse({"error": {"code": 402, "message": "No credits"}}), "No credits"),
        (RawResponse({"error": {"message": "Upstream is down"}}), "Upstream is down"),
        (ErrorReply(503), "HTTP 503"),
    ],
)
def test_service_failure_raises_one_error_without_the_key(api, provider, error, expected_message):
    api.respond = api.respond_to_ping = lambda request: error
    with pytest.raises(EngineError, match=expected_message) as raised:
        get_labels(f"{provider}:m")
    assert API_KEY[:12] not in "".join(traceback.format_exception(raised.value))
    assert len({request.prompt for request in api.requests}) == 1


@pytest.mark.parametrize("payload", [b"<html>", {"unexpected": 1}])
def test_unrecognized_response_format_raises_engine_error(api, payload):
    api.handle_request = lambda *_: payload
    with pytest.raises(EngineError, match="the response is not"):
        get_labels("openai:m")


@pytest.mark.parametrize(
    "payload",
    [
        {"error": {"code": 429, "message": "rate limited"}},
        {"type": "error", "error": {"type": "overloaded_error"}},
        {"choices": [{"message": {"content": ""}, "error": {"code": "429"}}]},
    ],
)
def test_rate_limit_inside_http_200_is_retried(api, provider, payload):
    limited_calls = range(2, MAX_ATTEMPTS + 3)
    api.respond = lambda _: RawResponse(payload) if len(api.requests) in limited_calls else "pass"
    assert get_labels(f"{provider}:m", ITEMS[:2]) == ["pass"] * 2


def test_deadline_stops_a_response_that_keeps_sending_bytes(api, tmp_path):
    stopped = Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(600):
                if stopped.wait(0.05) or self.connection.send(b" ") == 0:
                    return

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(EngineError, match="timed out while reading"):
            get_labels(api.write_endpoint_file(tmp_path, base_url=url, deadline=1), ITEMS[:1])
        stopped.set()
        server.shutdown()


def test_refusal_reports_its_category_and_reasoning_extraction_stops_the_run(api):
    def make_refusal_handler(category):
        payload = {"content": [], "stop_reason": "refusal", "stop_details": {"category": category}}
        return lambda _: RawResponse(payload | {"usage": {"input_tokens": 9, "output_tokens": 0}})

    api.respond = make_refusal_handler("cyber")
    assert get_labels("anthropic:m", ITEMS[:1]) == ["the model refused (category cyber)"]
    api.respond = make_refusal_handler("reasoning_extraction")
    with pytest.raises(EngineError, match="reasoning_extraction"):
        get_labels("anthropic:m", cache=True)
    assert len(api.requests) == 2
    api.respond = lambda _: "pass"
    first_label, *other_labels = get_labels("anthropic:m", cache=True)
    assert "reasoning_extraction" in first_label and other_labels == ["pass"] * 12
