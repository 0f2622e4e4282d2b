"""The overhead of `judge run` apart from the judge: CPU time and peak memory by input size."""

import json
import os
import resource
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from judge_serve import load_rubrics, run
from judge_serve.engines.base import EngineOutput, EngineRequest
from judge_serve.engines.cache import CachedEngine
from judge_serve.judges.engine import EngineJudge

RUBRICS = load_rubrics({"correct": {"kind": "pass_fail", "criteria": "It is right."}})


class InstantEngine:
    batch_size = 256

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": "instant"}

    def infer(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        return [EngineOutput(probs=[0.75, 0.25]) for _ in requests]

    def start(self) -> None: ...

    def close(self) -> None: ...


def measure_overhead(directory: Path, row_count: int) -> None:
    items = directory / "items.jsonl"
    with items.open("w") as file:
        for n in range(row_count):
            row = {
                "id": n,
                "input": f"Question {n // 4} of {row_count}",
                "response": f"{n:<10}" * 100,
            }
            file.write(json.dumps(row) + "\n")
    judge = EngineJudge(CachedEngine(InstantEngine()), RUBRICS)
    for scenario, overwrite in (("first run", True), ("all cached", True), ("already done", False)):
        start_time = time.process_time()
        run(judge, items, directory / "out.jsonl", overwrite=overwrite)
        rate = row_count / (time.process_time() - start_time)
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{row_count:>7,} rows, {scenario:<12} {rate:>7,.0f} rows/CPU s, {megabytes:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["JUDGESMITH_CACHE"] = temporary_directory
        for size in (10_000, 100_000):
            measure_overhead(Path(temporary_directory), size)
