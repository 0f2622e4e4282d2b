"""Items and settings shared by the API engine's tests."""

import os
from pathlib import Path

from judge_serve import Judge
from tests.fakes import RUBRICS, make_item

ITEMS = [make_item(id=n) for n in range(13)]
# With these settings, a call costs 20 and reserves 100.
PRICED_ENDPOINT = {"prices": {"input": 0, "output": 1e6}, "max_output_tokens": 100}


def get_labels(spec, items=ITEMS, **options):
    with Judge.load(spec, RUBRICS, **options) as judge:
        return [verdict.error or verdict.label for verdict in judge.judge_batch(items)]


def judge_item(spec, item=None, feedback="none"):
    with Judge.load(spec, RUBRICS) as judge:
        return judge.judge_batch([item or make_item()], feedback)[0]


def read_cache_bytes():
    return b"".join(path.read_bytes() for path in Path(os.environ["JUDGESMITH_CACHE"]).iterdir())
