"""Fuzz recorded verdicts and run records: python -m scripts.fuzz.recorded_verdicts SECONDS"""

import json
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from judge_core.schema.item import Item
from judge_core.schema.rubric import load_rubrics
from judge_serve import Judge
from judge_serve.batch.output_rows import encode_json_line
from judge_serve.batch.run_record import get_record_path
from scripts.fuzz.driver import mutate_bytes, run_fuzzer
from scripts.fuzz.structure import mutate_structure

RUBRICS = load_rubrics(
    {
        "correct": {"kind": "pass_fail", "criteria": "It is right."},
        "quality": {"kind": "score", "criteria": "It helps."},
        "better": {"kind": "pairwise", "criteria": "Which helps more."},
    }
)
ITEMS = [
    Item(id="1", rubric=RUBRICS["correct"], input="q", response="r", context=("c",)),
    Item(id="2", rubric=RUBRICS["quality"], input="q", response="r"),
    Item(id="3", rubric=RUBRICS["better"], input="q", response_a="a", response_b="b"),
]
ROWS: list[dict[str, Any]] = [
    {"id": "1", "label": "pass", "probs": {"pass": 0.8, "fail": 0.2}, "calibrated": True},
    {"id": 1, "score": 0.1, "item_hash": ITEMS[0].fingerprint, "rubric": "correct"},
    {"id": "1", "label": "fail", "input": "q", "response": "r", "context": ["c"], "feedback": "f"},
    {"id": "2", "label": 4, "score": 3.5, "usage": {"input_tokens": 9}, "details": {"a": 1}},
    {"id": "2", "probs": {"4": 0.5, "5": 0.5}, "rubric_hash": RUBRICS["quality"].fingerprint},
    {"id": "3", "orders": {"ab": "A", "ba": "B"}, "response_a": "a", "response_b": "b"},
    {"id": "3", "orders": ["A", "A"], "label": None, "error": "timeout"},
]
RECORD = {
    "judge": {"kind": "local", "model": "m", "calibration": {RUBRICS["correct"].fingerprint: {}}},
    "settings": {"rubrics": "0"},
    "input": {"count": 3},
    "columns": {"context": "context"},
    "seen": {"rows": ["a"], "inputs": []},
    "seconds": 1.5,
}
CORPUS = [json.dumps(content).encode() for content in [*ROWS, RECORD]]


def mutate_json(content: Any, rng: random.Random) -> bytes:
    """Serialise `content` with a mutation of its bytes or of its structure."""
    if rng.random() < 0.25:
        return mutate_bytes(json.dumps(content).encode(), CORPUS, rng)
    return json.dumps(mutate_structure(content, rng)).encode()


def run_case(path: Path, rng: random.Random) -> None:
    """Read a mutated verdict file from `path`, and check that every verdict is well formed."""
    path.write_bytes(
        b"\n".join(mutate_json(row, rng) for row in rng.sample(ROWS, rng.randint(1, 2)))
    )
    record_data = rng.choice([b"{}", json.dumps(RECORD).encode(), mutate_json(RECORD, rng)])
    get_record_path(path).write_bytes(record_data)
    for verdict in Judge.load(path, RUBRICS).judge_all(ITEMS, "after"):
        assert verdict.label is not None or verdict.error
        encode_json_line(verdict.to_row())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_fuzzer(partial(run_case, Path(directory) / "verdicts.jsonl"))
