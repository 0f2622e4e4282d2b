"""CPU time and peak memory of reading nested rows: python -m scripts.benchmarks.nested_rows"""

import json
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from judge_core.datasets import read_examples
from judge_core.schema.rubric import load_rubrics

ROW_COUNTS = (50_000, 100_000, 200_000)
COLUMNS = {"input": "request.question", "response": "choices[0].text", "label": "ratings.ok"}


def measure_read(path: Path) -> tuple[int, float, float]:
    """Return the number of examples in `path`, the CPU seconds to read them, and the peak MB."""
    rubrics = load_rubrics({"ok": {"kind": "pass_fail", "criteria": "The response is correct."}})
    start = time.process_time()
    examples = read_examples(path, rubrics, columns=COLUMNS)
    seconds = time.process_time() - start
    return len(examples), seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    """Print a table row for each size, measured in a new process."""
    print("| Rows | CPU seconds | Peak memory |\n|---|---|---|")
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1) as executor:
            path = Path(directory, "rows.jsonl")
            with path.open("w") as file:
                for index in range(row_count):
                    row = {
                        "request": {"question": f"Question {index}. " * 8, "user": {"id": index}},
                        "choices": [{"index": 0, "text": f"Answer {index}. " * 16}],
                        "ratings": {"ok": ["pass", "fail"][index % 2]},
                    }
                    print(json.dumps(row), file=file)
            count, seconds, megabytes = executor.submit(measure_read, path).result()
        print(f"| {count:,} | {seconds:.1f} | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
