"""Load test of `judge serve` on loopback, compared with the same judge run offline.

python scripts/benchmarks/service_load.py JUDGE ITEMS [--rubrics R] [--engine E] [--seconds 60]

Each client sends one item at a time, and the next as soon as it has the verdict. The rows that
were sent are then judged offline by a fresh copy of the judge, so neither side has a warm cache.
"""

import argparse
import http.client
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from statistics import median, quantiles
from threading import Thread
from typing import Any

from judge_serve import Item, Judge, read_items
from judge_serve.network import API_KEY_ENV_VAR

WARMUP_REQUEST_COUNT = 10
RequestResult = tuple[Item, dict[str, Any] | None, float]
"""The item, its verdict or None if the request failed, and the latency in milliseconds."""


@contextmanager
def start_server(arguments: Sequence[str]) -> Iterator[int]:
    command = [sys.executable, "-m", "judge_cli", "serve", *arguments, "--port", "0"]
    environment = os.environ | {API_KEY_ENV_VAR: ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.match(r"Ready.*?:(\d+)/", line):
                    Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                    yield int(ready[1])
                    return
            sys.exit("The server did not start.")
        finally:
            process.terminate()


def run_client(port: int, items: Iterator[Item], deadline: float) -> list[RequestResult]:
    """Send `items` one at a time. http.client leaves more CPU to the judge than httpx does."""
    results = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        while (start_time := time.perf_counter()) < deadline and (item := next(items, None)):
            body = json.dumps({"items": [item.to_row(inline_rubric=True)]}).encode()
            try:
                headers = {"content-type": "application/json"}
                connection.request("POST", "/v1/judge/batch", body, headers)
                [verdict] = json.load(connection.getresponse())["verdicts"]
            except OSError, http.client.HTTPException, KeyError, ValueError:
                verdict = None
                connection.close()
            results.append((item, verdict, 1000 * (time.perf_counter() - start_time)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge")
    parser.add_argument("items")
    parser.add_argument("--rubrics")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60, help="less if the items run out")
    args = parser.parse_args()
    judge = Judge.load(args.judge, args.rubrics, engine=args.engine)
    items = read_items(args.items, judge.rubrics)
    items = [replace(item, extra={}) for item in sorted(items, key=lambda item: item.group)]
    warmup_items, remaining = items[-WARMUP_REQUEST_COUNT:], iter(items[:-WARMUP_REQUEST_COUNT])

    rubrics = ["--rubrics", args.rubrics] if args.rubrics else []
    with start_server([args.judge, "--engine", args.engine, *rubrics]) as port:
        warmup_results = run_client(port, iter(warmup_items), float("inf"))
        start_time = time.perf_counter()
        with ThreadPoolExecutor(args.clients) as pool:
            arguments = port, remaining, start_time + args.seconds
            futures = [pool.submit(run_client, *arguments) for _ in range(args.clients)]
        online_seconds = time.perf_counter() - start_time
    results = [result for future in futures for result in future.result()]

    with judge:
        judge.judge_batch(warmup_items)
        start_time = time.perf_counter()
        offline = judge.judge_all([item for item, _, _ in results])
        offline_seconds = time.perf_counter() - start_time

    pairs = [
        (verdict, expected) for (_, verdict, _), expected in zip(results, offline, strict=True)
    ]
    pairs = [
        (verdict, expected)
        for verdict, expected in pairs
        if verdict and verdict["id"] == expected.id
    ]
    mismatch_count = sum(verdict["label"] != expected.label for verdict, expected in pairs)
    online_rate, offline_rate = len(pairs) / online_seconds, len(results) / offline_seconds
    percentiles = quantiles([ms for _, _, ms in results], n=100)
    print(f"{args.clients} clients, {online_seconds:.1f} s, {len(results):,} requests")
    print(f"failed: {len(results) - len(pairs)}; labels that differ from offline: {mismatch_count}")
    print(f"service {online_rate:.1f} rows/s, offline {offline_rate:.1f} rows/s", end="")
    print(f": {online_rate / offline_rate:.0%}")
    print(f"latency under load: median {percentiles[49]:.0f} ms, p99 {percentiles[98]:.0f} ms")
    print(f"single-request latency: median {median(ms for _, _, ms in warmup_results):.1f} ms")


if __name__ == "__main__":
    main()
