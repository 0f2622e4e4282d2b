"""Time `judge bench` on 100,000 recorded verdicts from each of three judges."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROW_COUNT = 100_000
RUBRICS = {
    "pass_fail": ({"kind": "pass_fail"}, ["pass", "fail"]),
    "score": ({"kind": "score", "scale": [1, 5]}, [1, 2, 3, 4, 5]),
}


def write_rows(path: Path, rows: list[dict]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_inputs(directory: Path, kind: str) -> list[str]:
    """Write rows with three raters and two metadata columns, and return the command's arguments."""
    rng = np.random.default_rng(0)
    rubric, labels = RUBRICS[kind]
    truth = rng.integers(len(labels), size=ROW_COUNT)

    def sample_probs(noise: float) -> np.ndarray:
        weights = np.exp(
            3 * np.eye(len(labels))[truth] + rng.normal(0, noise, (ROW_COUNT, len(labels)))
        )
        return weights / weights.sum(1, keepdims=True)

    votes = {rater: sample_probs(1.2).argmax(1).tolist() for rater in "xyz"}
    golden = [
        {
            "id": f"row-{row}",
            "input": f"Question {row // 4}. " * 8,
            "response": f"Answer {row}. " * (5 + row % 20),
            "system": f"system-{row % 4}",
            "topic": f"topic-{row // 4 % 12}",
            "labels": {rater: labels[indices[row]] for rater, indices in votes.items()},
        }
        for row in range(ROW_COUNT)
    ]
    (directory / "rubrics.yaml").write_text(
        json.dumps({"good": rubric | {"criteria": "It is good."}})
    )
    arguments = [
        write_rows(directory / "golden.jsonl", golden),
        "--rubrics",
        directory / "rubrics.yaml",
    ]
    for name, noise in {"tuned": 1.5, "base": 3, "frontier": 2}.items():
        verdicts = [
            {"id": f"row-{row}", "label": labels[probs.index(max(probs))]}
            | ({} if name == "frontier" else {"probs": dict(zip(labels, probs, strict=True))})
            for row, probs in enumerate(sample_probs(noise).tolist())
        ]
        arguments += ["--judge", f"{name}={write_rows(directory / f'{name}.jsonl', verdicts)}"]
    return [*map(str, arguments), "--out", str(directory / "out")]


def get_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    for kind in RUBRICS:
        with tempfile.TemporaryDirectory() as directory:
            command = [
                sys.executable,
                "-m",
                "judge_cli",
                "bench",
                *write_inputs(Path(directory), kind),
            ]
            start_cpu, start_time = get_cpu_seconds(), time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            cpu_seconds, seconds = get_cpu_seconds() - start_cpu, time.perf_counter() - start_time
            timing = f"{cpu_seconds:.1f} s of CPU, {seconds:.1f} s"
            page_mb = (Path(directory) / "out" / "report.html").stat().st_size / 1e6
        peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(f"{kind}: {timing} elapsed, {peak_gb:.1f} GB peak, page {page_mb:.1f} MB")
