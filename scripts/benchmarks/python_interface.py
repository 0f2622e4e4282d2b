"""Throughput of concurrent async calls, and of a reward call on completions of one prompt.

Run: python -m scripts.benchmarks.python_interface JUDGE [--engine vllm]
"""

import argparse
import asyncio
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

from judge_serve import Judge, Verdict

CALL_COUNT = 64
COMPLETION_COUNT = 8
RUBRICS = {"correct": {"kind": "pass_fail", "criteria": "The response answers the request."}}
WORDS = ("order", "refund", "parcel", "card", "store", "late", "the", "is", "and", "please", "when")


def generate_text(word_count: int, rng: random.Random) -> str:
    """Return random words, so that no prefix cache holds the text yet."""
    return " ".join(rng.choices(WORDS, k=word_count))


def measure_seconds(function: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    """Return the wall-clock time of one call of `function`."""
    start_time = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start_time


def measure_async_calls(judge: Judge, repeat_count: int, rng: random.Random) -> None:
    """Print the throughput of concurrent `agrade` calls as a fraction of that of one `run`."""

    def generate_rows() -> list[dict[str, Any]]:
        return [
            {
                "rubric": "correct",
                "input": generate_text(30, rng),
                "response": generate_text(30, rng),
            }
            for _ in range(CALL_COUNT)
        ]

    async def grade_concurrently(rows: list[dict[str, Any]]) -> list[Verdict]:
        return await asyncio.gather(*(judge.agrade(**row) for row in rows))

    ratios = [
        measure_seconds(judge.run, generate_rows())
        / measure_seconds(asyncio.run, grade_concurrently(generate_rows()))
        for _ in range(repeat_count)
    ]
    rows = generate_rows()
    pairs = [
        *zip(asyncio.run(grade_concurrently(rows)), (judge.grade(**r) for r in rows), strict=True)
    ]
    max_difference = max(abs((a.confidence or 0) - (b.confidence or 0)) for a, b in pairs)
    print(
        f"{CALL_COUNT} concurrent calls: {statistics.median(ratios):.0%} of batch throughput; "
        f"{sum(a.label == b.label for a, b in pairs)} labels equal the serial labels, "
        f"and confidence differs by at most {max_difference:.1e}"
    )


def measure_reward(judge: Judge, repeat_count: int, word_count: int, rng: random.Random) -> None:
    """Print the speedup of one reward call over one call per completion."""
    reward = judge.as_reward("correct")

    def score_completions(batch_size: int) -> None:
        prompt = generate_text(word_count, rng)
        for _ in range(COMPLETION_COUNT // batch_size):
            completions = [generate_text(30, rng) for _ in range(batch_size)]
            if None in reward([prompt] * batch_size, completions):
                raise SystemExit("The prompt exceeds the judge's limit. Lower --prompt-words.")

    speedups = [
        measure_seconds(score_completions, 1) / measure_seconds(score_completions, COMPLETION_COUNT)
        for _ in range(repeat_count)
    ]
    print(
        f"{COMPLETION_COUNT} completions of a {word_count:,}-word prompt: "
        f"{statistics.median(speedups):.1f}x as fast in one call"
    )


def main() -> None:
    """Run both measurements on the judge that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("judge")
    parser.add_argument("--engine", default="transformers")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--prompt-words", type=int, default=1000)
    arguments = parser.parse_args()
    rng = random.Random(0)
    with Judge.load(arguments.judge, RUBRICS, engine=arguments.engine) as judge:
        judge.grade(rubric="correct", input="Warm-up.", response="Warm-up.")
        measure_async_calls(judge, arguments.repeats, rng)
        measure_reward(judge, arguments.repeats, arguments.prompt_words, rng)


if __name__ == "__main__":
    main()
