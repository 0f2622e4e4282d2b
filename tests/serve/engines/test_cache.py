import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from judge_core.schema.rubric import Message
from judge_core.schema.verdict import Usage
from judge_serve.engines.base import EngineOutput, EngineRequest
from judge_serve.engines.cache import CachedEngine
from tests.fakes import RUBRICS, FunctionEngine, make_item

OUTPUT = EngineOutput([0.1, 0.9], 3, "é", None, True, Usage(input_tokens=2), {"method": "x"})
ITEM = make_item(input="user: hi")


def make_cached_engine(respond=lambda request: OUTPUT, **identity):
    engine = FunctionEngine(respond)
    engine.identity |= identity
    return CachedEngine(engine)


def test_cache_hit_returns_the_same_output_without_the_engine():
    first = make_cached_engine()
    assert (
        first.infer([EngineRequest(ITEM)] * 2) == [OUTPUT, OUTPUT]
        and len(first.engine.requests) == 1
    )
    second = make_cached_engine(prices={"input": 1})
    second.engine.infer = second.engine.start = None
    assert second.infer([EngineRequest(replace(ITEM, id="other", group="g"))]) == [OUTPUT]


@pytest.mark.parametrize(
    "other_request",
    [
        EngineRequest(replace(ITEM, response="R")),
        EngineRequest(replace(ITEM, context=("c",))),
        EngineRequest(replace(ITEM, reference=("c",))),
        EngineRequest(replace(ITEM, input=(Message(role="user", content="hi"),))),
        EngineRequest(replace(ITEM, rubric=RUBRICS["stance"])),
        EngineRequest(ITEM, reason_first=True),
        EngineRequest(ITEM, explain=0),
        EngineRequest(ITEM, sample=1),
    ],
)
def test_key_covers_every_engine_input(other_request):
    engine = make_cached_engine()
    engine.infer([EngineRequest(ITEM)])
    engine.infer([EngineRequest(ITEM), other_request])
    assert engine.engine.requests == [EngineRequest(ITEM), other_request]


def test_errors_and_outputs_of_other_engines_are_not_reused():
    make_cached_engine(lambda request: EngineOutput(error="busy")).infer([EngineRequest(ITEM)])
    assert make_cached_engine().infer([EngineRequest(ITEM)]) == [OUTPUT]
    assert (
        make_cached_engine(lambda request: "pass", adapter="new")
        .infer([EngineRequest(ITEM)])[0]
        .label
        == "pass"
    )


def test_concurrent_writers_lose_no_entry():
    requests = [EngineRequest(make_item(id=n)) for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda request: make_cached_engine().infer([request]), requests))
    engine = make_cached_engine()
    assert engine.infer(requests) == [OUTPUT] * 40 and not engine.engine.requests


def test_corrupt_cache_file_is_ignored():
    make_cached_engine().infer([EngineRequest(ITEM)])
    (file,) = Path(os.environ["JUDGESMITH_CACHE"]).iterdir()
    file.write_bytes(b"damaged" * 1000)
    assert (
        make_cached_engine(lambda request: "pass").infer([EngineRequest(ITEM)])[0].label == "pass"
    )


def test_format_1_entry_is_tied_to_the_identity_that_first_reads_it():
    def count_cache_hits(**identity):
        engine = make_cached_engine(kind="local", precision="float32", **identity)
        engine.infer([EngineRequest(ITEM)])
        return engine.hit_count

    hit_counts = [
        count_cache_hits(),
        *(count_cache_hits(base_hash=base_hash) for base_hash in "aab"),
    ]
    assert hit_counts == [0, 1, 1, 0]


@pytest.mark.parametrize("settings", [{"vllm_url": "127.0.0.1:8000"}, {"vllm_lora": True}])
def test_other_vllm_settings_neither_reuse_nor_remove_an_entry(settings):
    hit_counts = []
    for identity in ({}, settings, {}):
        engine = make_cached_engine(kind="local", precision="float32", **identity)
        engine.infer([EngineRequest(ITEM)])
        hit_counts.append(engine.hit_count)
    assert hit_counts == [0, 0, 1]
