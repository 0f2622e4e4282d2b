"""The providers' batch APIs."""

import pytest

from judge_core.filesystem import hash_json
from judge_serve import EngineError, Judge
from judge_serve.engines.api import messages
from judge_serve.engines.base import EngineRequest
from tests.fake_apis import API_KEY, ErrorReply
from tests.fakes import RUBRICS, make_item
from tests.serve.engines.api.helpers import (
    ITEMS,
    PRICED_ENDPOINT,
    get_labels,
    read_cache_bytes,
)


def interrupt_batch(api, monkeypatch, spec, items=ITEMS, **options):
    def raise_interrupt(seconds):
        raise KeyboardInterrupt

    api.batches_end = False
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("time.sleep", raise_interrupt)
        get_labels(spec, items, **options)
    api.batches_end = True


def test_batch_verdicts_equal_direct_verdicts_and_files_are_deleted(api, provider, tmp_path):
    def build_reply(request):
        verdict = "fail" if "question 1" in request.prompt else "pass"
        return {"explanation": f"a\u2028b {API_KEY}", "verdict": verdict}

    api.respond, results = build_reply, []
    for batch in (False, True):
        spec = api.write_endpoint_file(tmp_path, provider, batch=batch, key_env="OPENAI_API_KEY")
        with Judge.load(spec, RUBRICS, cache=batch) as judge:
            results.append(judge.judge_batch(ITEMS, "after"))
    assert results[0] == results[1] and results[1][1].label == "fail"
    assert len(api.batches) == 1 and not any(api.files.values())
    assert b"[key]" in read_cache_bytes() and API_KEY.encode() not in read_cache_bytes()


def test_interrupted_batch_is_resumed_and_not_resent(api, provider, tmp_path, monkeypatch):
    spec = api.write_endpoint_file(tmp_path, provider, batch=True)
    interrupt_batch(api, monkeypatch, spec, ITEMS[:10])
    assert get_labels(spec, ITEMS[::-1]) == ["pass"] * 13
    assert (len(api.batches), len(api.requests)) == (2, 13)


def test_batch_error_fails_one_row_or_raises_if_all_rows_fail(api, provider, tmp_path):
    spec = api.write_endpoint_file(tmp_path, provider, batch=True)
    api.respond = lambda request: (
        ErrorReply(500, "boom") if "question 0" in request.prompt else "pass"
    )
    first, *rest = get_labels(spec)
    assert "boom" in first and rest == ["pass"] * 12
    api.respond = lambda request: ErrorReply(500, "boom")
    with pytest.raises(EngineError, match="boom"):
        get_labels(spec)


def test_batches_respect_the_cap(api, provider, tmp_path):
    spec = api.write_endpoint_file(tmp_path, provider, batch=True, **PRICED_ENDPOINT)
    with pytest.raises(EngineError, match="spending cap"):
        get_labels(spec, max_cost=300)
    assert len(api.requests) + len(api.pings) == 11
    assert get_labels(spec) == ["pass"] * 13 and len(api.requests) == 13


def test_cap_warning_names_a_cap_that_fits_one_batch(api, tmp_path, caplog):
    spec = api.write_endpoint_file(tmp_path, batch=True, **PRICED_ENDPOINT)
    get_labels(spec, max_cost=1000)
    assert "only 9 of these 13 calls" in caplog.text and "above 1,320.00" in caplog.text
    caplog.clear()
    batch_count = len(api.batches)
    get_labels(spec, max_cost=1321)
    assert (batch_count, len(api.batches)) == (2, 3) and "--max-cost" not in caplog.text


def test_batch_is_halved_until_it_fits_the_token_queue(api, tmp_path):
    spec = api.write_endpoint_file(tmp_path, batch=True)
    api.max_batch_calls = 4
    assert get_labels(spec) == ["pass"] * 13 and len(api.requests) == 13
    assert not any(api.files.values())
    api.max_batch_calls = 0
    with pytest.raises(EngineError, match="queue is full"):
        get_labels(spec)


@pytest.mark.parametrize("cache", [False, True])
def test_batch_is_kept_until_all_its_replies_are_used(api, provider, tmp_path, monkeypatch, cache):
    spec = api.write_endpoint_file(tmp_path, provider, batch=True)
    interrupt_batch(api, monkeypatch, spec, cache=cache)
    labels = get_labels(spec, ITEMS[:5], cache=cache) + get_labels(spec, ITEMS[5:], cache=cache)
    assert labels == ["pass"] * 13 and len(api.requests) == 13
    assert not any(api.files.values())


def test_corrupt_results_are_an_error_and_the_batch_is_fetched_again(api, provider, tmp_path):
    spec, handle_request = (
        api.write_endpoint_file(tmp_path, provider, batch=True),
        api.handle_request,
    )
    api.handle_request = lambda method, path, *arguments: (
        b'{"custom_id": ' if path.endswith("/content") else handle_request(method, path, *arguments)
    )
    with pytest.raises(EngineError, match="malformed"):
        get_labels(spec)
    api.handle_request = handle_request
    assert get_labels(spec) == ["pass"] * 13 and len(api.requests) == 13


def test_call_keys_match_those_of_pending_format_1_batches(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", API_KEY)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    engine = Judge.load("anthropic:m", RUBRICS).api
    call = messages.build_call(EngineRequest(make_item()), engine.template)
    assert (
        messages.make_call_key(hash_json(engine.identity), call)
        == "713a7f685a27437cc46e11150a17fc39"
    )
    # A change to this prompt must also change `hash_prompts`, unless it is only a rewording.
    assert hash_json(messages.VERDICT_PROMPT) == "099e33ef41d8d190"
