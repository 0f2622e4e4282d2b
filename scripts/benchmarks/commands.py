"""The wall-clock time of common commands, start-up included.

    python scripts/benchmarks/commands.py JUDGE

JUDGE is a judge fitted on the sample, as in the README.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "data"
SYSTEM_COUNT = 20


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def generate_labelled_pairs(count):
    rng = random.Random(0)
    for row in range(count):
        first, second = rng.sample(range(SYSTEM_COUNT), 2)
        yield {
            "id": str(row),
            "rubric": "preference",
            "input": f"question {row // 5}",
            "response_a": f"answer {row} by {first}",
            "response_b": f"answer {row} by {second}",
            "system_a": f"system-{first}",
            "system_b": f"system-{second}",
            "label": "A" if rng.gauss(first - second, SYSTEM_COUNT) > 0 else "B",
        }


def iter_commands(judge, directory):
    golden, rubrics = (
        SAMPLE_DIRECTORY / "golden.jsonl",
        ["--rubrics", SAMPLE_DIRECTORY / "rubrics.yaml"],
    )
    rows = [json.loads(line) for line in golden.read_bytes().splitlines()]
    rows = [row for row in rows if row["rubric"] == "helpfulness"]
    small_path, large_path = (
        write_rows(directory / f"{count}.jsonl", rows[:count]) for count in (1, 32)
    )
    verdicts = Path(judge) / "verdicts" / "tuned.jsonl"
    yield "`--help`", ["--help"]
    yield "`data check`, the sample", ["data", "check", golden, *rubrics]
    yield "`run`, one verdict", ["run", judge, small_path, "--out", directory / "a.jsonl"]
    yield "`run`, the sample's 551 rows", ["run", judge, golden, "--out", directory / "b.jsonl"]
    feedback_arguments = ["--out", directory / "c.jsonl", "--feedback", "after"]
    yield "`run --feedback after`, 32 rows", ["run", judge, large_path, *feedback_arguments]
    yield "`audit`, 32 rows", ["audit", judge, large_path]
    bench_arguments = ["--judge", f"tuned={verdicts}", "--out", directory / "report"]
    yield (
        "`bench` with its report, the sample's saved verdicts",
        ["bench", golden, *rubrics, *bench_arguments],
    )
    for count in (500, 100_000):
        labels = write_rows(directory / f"pairs-{count}.jsonl", generate_labelled_pairs(count))
        yield f"`rank`, {count:,} labelled pairs", ["rank", "--labels", labels, *rubrics]


if __name__ == "__main__":
    print("| Command | Seconds |\n|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for index, (title, arguments) in enumerate(
            iter_commands(sys.argv[1], Path(temporary_directory))
        ):
            environment = os.environ | {"JUDGESMITH_CACHE": f"{temporary_directory}/cache-{index}"}
            command = [sys.executable, "-m", "judge_cli", *arguments]
            start_time = time.perf_counter()
            subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
            print(f"| {title} | {time.perf_counter() - start_time:.1f} |", flush=True)
