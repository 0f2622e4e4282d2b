"""The time to the first verdict of `judge run`, compared with the first release."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.benchmarks.speed.measurement import print_row, use_default_openmp

ROOT = Path(__file__).parents[3]
RELEASE_COMMIT = "62d5d1b"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW = '{"rubric": "helpfulness", "input": "Where is my parcel?", "response": "No idea."}'
ROUND_COUNT = 3


def time_python(arguments, source_directory):
    """Time Python with `arguments`, importing from `source_directory`, with an empty cache."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "row.jsonl").write_text(ROW)
        variables = {"JUDGESMITH_CACHE": f"{directory}/cache", "PYTHONPATH": str(source_directory)}
        start_time = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments],
            cwd=directory,
            env=os.environ | variables,
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - start_time


@use_default_openmp()
def compare_first_verdict():
    """Print the best of `ROUND_COUNT` alternating runs. This needs a clone with its history."""
    command = ["-m", "judge_cli", "run", MODEL, "row.jsonl", "--out", "verdicts.jsonl"]
    imports = ["-c", "import os; from transformers import LlamaForCausalLM; os._exit(0)"]
    with tempfile.TemporaryDirectory() as directory:
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        command += ["--rubrics", f"{directory}/data/rubrics.yaml"]
        runs = [(command, ROOT), (command, directory), (imports, ROOT)]
        rounds = [[time_python(*run) for run in runs] for _ in range(ROUND_COUNT)]
    seconds, baseline_seconds, import_seconds = map(min, zip(*rounds, strict=True))
    note = f"Importing the model's class alone takes {import_seconds:.1f} s"
    name = f"Commit {RELEASE_COMMIT}"
    print_row("First verdict", "1, on 135M", name, seconds, baseline_seconds, note)
