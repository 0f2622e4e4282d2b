"""CPU time and peak memory of `judge data check`, by size and kind of file."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from judge_core.datasets import write_table

RUBRICS = "correct: {kind: pass_fail, criteria: The answer is right.}\n"
WORDS = [f"word{number}" for number in range(1000)]


def generate_rows(row_count: int) -> Iterator[dict[str, str]]:
    """Yield rows of about 400 characters, with four responses per prompt."""
    rng = random.Random(0)
    for index in range(row_count):
        yield {
            "prompt": f"Question {index // 4}: " + " ".join(WORDS[:10]),
            "answer": " ".join(rng.choices(WORDS, k=rng.randint(10, 70))),
            "label": rng.choice(["Pass", "fail"]),
        }


def measure_check(golden: Path, rubrics: Path) -> tuple[dict[str, int], float, float]:
    command = [sys.executable, "-m", "judge_cli", "data", "check", golden, "--rubrics", rubrics]
    with subprocess.Popen(
        [*command, "--json"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    return result, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[50_000, 100_000, 200_000])
    parser.add_argument("--formats", nargs="+", default=["jsonl", "csv", "parquet", "xlsx"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rubrics = Path(directory, "rubrics.yaml")
        rubrics.write_text(RUBRICS)
        for suffix in arguments.formats:
            for row_count in arguments.rows:
                golden = Path(directory, f"golden.{suffix}")
                write_table(golden, generate_rows(row_count))
                result, seconds, megabytes = measure_check(golden, rubrics)
                print(f"{suffix:8}{result['rows']:>9,} rows{seconds:7.1f} s{megabytes:7.0f} MB")


if __name__ == "__main__":
    main()
