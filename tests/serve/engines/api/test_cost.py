"""Cost estimates, the spending cap, and reuse of paid replies."""

from contextlib import closing, suppress
from functools import partial

import pytest

from judge_serve import EngineError, InputError, Judge, run
from judge_serve.budget import Budget
from judge_serve.engines.api.engine import ApiEngine
from judge_serve.engines.base import EngineRequest
from judge_serve.judges.cascade import Cascade
from judge_serve.judges.panel import Panel
from tests.fake_apis import ErrorReply, RawCompletion, RawResponse
from tests.fakes import RUBRICS, make_function_judge, make_item
from tests.serve.engines.api.helpers import (
    ITEMS,
    PRICED_ENDPOINT,
    get_labels,
    read_cache_bytes,
)

JUDGE_FACTORIES = {
    "single": lambda paid: paid,
    "cascade": lambda paid: Cascade(make_function_judge(lambda _: [0.6, 0.4]), paid, 0.9),
    "panel": lambda paid: Panel({"free": make_function_judge(lambda _: "pass"), "paid": paid}),
}


@pytest.fixture(params=JUDGE_FACTORIES)
def load_judge(request, api):
    def load_judge(**options):
        api_judge = Judge.load("openai:m", RUBRICS, **options)
        judge = JUDGE_FACTORIES[request.param](api_judge)
        judge.batch_size, api_judge.batch_size = 4, 2
        return judge

    return load_judge


def exhaust_credit_at(call_number, api):
    api.respond = lambda _: ErrorReply(402) if len(api.requests) >= call_number else "pass"
    return pytest.raises(EngineError, match="credit")


@pytest.mark.parametrize("method", ["judge_batch", "judge_all", "run"])
def test_interrupted_cached_run_loses_no_reply(api, load_judge, method, tmp_path):
    # With interleaved groups, most of a grouped batch waits for earlier rows.
    items = [make_item(id=index, group=f"g{index % 3}") for index in range(13)]
    with load_judge(cache=True) as judge:
        judge_items = getattr(judge, method)
        if method == "run":
            judge_items = partial(run, judge, out=tmp_path / "out.jsonl")
        with exhaust_credit_at(13, api):
            judge_items(items)
        api.respond = lambda _: "pass"
        judge_items(items)
    assert len(api.requests) == 14
    api.respond = lambda _: "fail"
    assert get_labels("openai:m") == ["fail"] * 13, "a run without the cache reuses nothing"


@pytest.mark.parametrize("batch", [False, True])
def test_no_text_is_left_on_disk_without_the_cache(api, tmp_path, batch):
    api.respond = lambda _: {"explanation": "private text", "verdict": "pass"}
    spec = api.write_endpoint_file(tmp_path, batch=batch, **PRICED_ENDPOINT)
    with pytest.raises(EngineError, match="spending cap"):
        get_labels(spec, max_cost=250)
    assert api.requests
    assert b"private text" not in read_cache_bytes() and b"question" not in read_cache_bytes()


def test_capped_run_makes_progress_without_the_cache(api, tmp_path):
    spec = api.write_endpoint_file(tmp_path, concurrency=2, **PRICED_ENDPOINT)
    with pytest.raises(EngineError, match="spending cap"):
        run(spec, ITEMS, tmp_path / "out.jsonl", cache=False, max_cost=250)
    run(spec, ITEMS, tmp_path / "out.jsonl", cache=False, max_cost=250)
    assert len(api.requests) == 13


def test_rule_only_run_has_no_cost_estimate(load_judge, tmp_path, caplog):
    caplog.set_level("INFO", "judge_serve")
    rubrics = {"short": {"kind": "rule", "max_length": 9}}
    rows = [{"rubric": "short", "response": "a"}]
    with load_judge() as judge:
        summary = run(judge, rows, tmp_path / "out.jsonl", rubrics, dry_run=True)
        run(judge, rows, tmp_path / "out.jsonl", rubrics)
        judge.run([{"response": "a"}], rubric=rubrics["short"])
    assert "API calls" not in f"{summary}{caplog.text}"


def test_cost_estimate_is_logged_once(load_judge, caplog):
    caplog.set_level("INFO", "judge_serve")
    with load_judge() as judge:
        judge.judge_all(ITEMS)
    assert caplog.text.count("Up to 13 API calls") == 1


@pytest.mark.parametrize("cache", [False, True])
def test_higher_token_limit_resends_only_truncated_rows(api, tmp_path, cache):
    def build_reply(request):
        is_truncated = "question 0" in request.prompt and request.body["max_tokens"] < 200
        return RawCompletion("{", stop="length") if is_truncated else "pass"

    def count_failures_and_calls(limit, name="out.jsonl"):
        spec = api.write_endpoint_file(tmp_path, max_output_tokens=limit)
        return len(run(spec, ITEMS, tmp_path / name, cache=cache).failures), len(api.requests)

    api.respond = build_reply
    counts = [count_failures_and_calls(limit) for limit in (100, 100, 150, 150, 200)]
    assert counts == [(1, 13), (1, 13), (1, 14), (1, 14), (0, 15)]
    assert count_failures_and_calls(300, "other.jsonl") == (0, 15 if cache else 28)


def test_cap_is_not_exceeded_and_cached_replies_are_not_billed_again(api, provider, tmp_path):
    spec = api.write_endpoint_file(tmp_path, provider, **PRICED_ENDPOINT)
    with pytest.raises(EngineError, match="spending cap"):
        get_labels(spec, max_cost=250, cache=True)
    assert len(api.requests) == 8
    assert get_labels(spec, max_cost=250, cache=True) == ["pass"] * 13
    assert len(api.requests) == 13
    get_labels(spec)
    assert len(api.requests) == 26, "a run without the cache reuses nothing"


def test_panel_members_share_the_cap(api, tmp_path):
    for name in "ab":
        api.write_endpoint_file(tmp_path, name=f"{name}.yaml", model=name, **PRICED_ENDPOINT)
    (tmp_path / "panel.yaml").write_text("panel: {judges: [a.yaml, b.yaml]}")
    with pytest.raises(EngineError, match="spending cap"):
        get_labels(tmp_path / "panel.yaml", max_cost=400)
    assert len(api.requests) == 16


def test_cap_requires_prices(api):
    with pytest.raises(InputError, match="prices"):
        Judge.load("openai:m", max_cost=1)


@pytest.mark.parametrize(
    ("usage", "expected_call_count"),
    [
        ({"prompt_tokens": 0, "completion_tokens": 20}, 13),
        ({"prompt_tokens": 0, "completion_tokens": 20, "total_tokens": 90}, 5),
        ({"prompt_tokens": 0, "completion_tokens": 200}, 2),
        ({"total_tokens": 20}, 5),
        (None, 5),
    ],
    ids=["plain", "thinking only in the total", "limit ignored", "only a total", "no usage"],
)
def test_cap_counts_every_billed_token(api, tmp_path, usage, expected_call_count):
    choice = {"message": {"content": '{"verdict": "pass"}'}}
    api.respond = lambda _: RawResponse({"choices": [choice], "usage": usage})
    with suppress(EngineError):
        get_labels(api.write_endpoint_file(tmp_path, **PRICED_ENDPOINT), max_cost=500)
    assert len(api.requests) == expected_call_count


@pytest.mark.parametrize(("prices", "expected_cost"), [({}, 120), ({"cache_write": 2e6}, 180)])
def test_cache_writes_are_charged(api, provider, tmp_path, prices, expected_cost):
    text = '{"verdict": "pass"}'
    usage = {"prompt_tokens": 100, "completion_tokens": 0, "input_tokens": 20, "output_tokens": 0}
    usage |= {
        "prompt_tokens_details": {"cache_write_tokens": 80},
        "cache_creation_input_tokens": 80,
    }
    content = {
        "choices": [{"message": {"content": text}}],
        "content": [{"type": "text", "text": text}],
    }
    api.respond = lambda _: RawResponse(content | {"usage": usage})
    spec = api.write_endpoint_file(tmp_path, provider, prices={"input": 1e6, "output": 0} | prices)
    budget = Budget(None)
    endpoint = Judge.load(spec).api.endpoint
    with closing(ApiEngine(endpoint, budget)) as engine:
        engine.infer([EngineRequest(make_item())])
    assert budget.total_cost == expected_cost
