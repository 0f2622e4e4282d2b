"""Fuzz the table readers and writers: python -m scripts.fuzz.tables SECONDS"""

import copy
import io
import random
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from judge_core.datasets import ReadOptions, read_items, scan_examples, write_table
from judge_core.datasets.writer import WRITABLE_SUFFIXES
from judge_core.schema.rubric import load_rubrics
from scripts.fuzz.driver import mutate_bytes, run_fuzzer
from tests.core.datasets.test_conversations import DONE, TRACES, USER
from tests.tool_exports import EXPORTS, PROMPTFOO_CSV

RUBRICS = load_rubrics(
    {
        "ok": {"kind": "pass_fail", "criteria": "?", "scope": "conversation"},
        "better": {"kind": "pairwise", "criteria": "?"},
    }
)
PROMETHEUS_PROMPT = (
    "###Instruction:\nq\n\n###Response to evaluate:\na\n\n###Score Rubrics:\n[?]\nScore 1: bad\n\n"
)
SEED_ROWS: list[dict[str, Any]] = [
    *EXPORTS.values(),
    *(trace | {"label": "pass", "tools": [{"name": "f"}]} for trace in TRACES.values()),
    {"id": 1, "input": "q,\nr", "context": ["c"], "response": "a", "label": "Pass", "notes": "n"},
    {
        "input": "q",
        "response": "a",
        "labels": {"x": 4},
        "rubric": {"kind": "score", "criteria": "?"},
    },
    {"system": "s", "prompt": [USER], "chosen": [DONE], "rejected": [DONE, USER, DONE]},
    {"id": 1, "prompt": "q", "chosen": ["a"], "rejected": "\n\nHuman: q\n\nAssistant: b"},
    {"conversation_a": [USER, DONE], "conversation_b": [USER, DONE], "turn": 1, "winner": "tie"},
    {"prompt": '["q"]', "response_a": '["a"]', "response_b": '["b"]', "winner_model_a": 1}
    | {"winner_model_b": 0, "winner_tie": 0},
    {"idx": 1, "cmp_key": "x_y", "instruction": "q", "input": "", "annotator1": 1}
    | {"response1": "a", "response2": "b"},
    {"instruction": PROMETHEUS_PROMPT, "gpt4_score": [4, 5], "gpt4_feedback": ["f", "g"]},
    {"orig_instruction": "q", "orig_criteria": "?", "orig_response": "a", "orig_score": "4"},
]
REPLACEMENTS = [
    None,
    True,
    0,
    -1,
    0.5,
    10**400,
    float("nan"),
    float("inf"),
    "",
    " ",
    "[1]",
    "{}",
    [],
    {},
]
OPTIONS: list[ReadOptions] = [
    {},
    {"label_map": {"1": "pass", "0": "fail"}},
    {"label_map": {"1": "A", "2": "B"}, "encoding": "cp1252"},
    {"columns": {"context": "input[].content || inputs.question", "ok": "scores[?value > `0`]"}},
]


def iter_slots(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the container and the key of every value nested in `value`."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iter_slots(value[key])


def mutate_row(rng: random.Random) -> dict[str, Any]:
    """Return a seed row with up to three values deleted, retyped or taken from another row."""
    row = copy.deepcopy(rng.choice(SEED_ROWS))
    for _ in range(rng.randint(0, 3)):
        container, key = rng.choice([*iter_slots(row)] or [({"": 0}, "")])
        donor, donor_key = rng.choice([*iter_slots(rng.choice(SEED_ROWS))])
        value = copy.deepcopy(rng.choice([donor[donor_key], rng.choice(REPLACEMENTS)]))
        match rng.randrange(5):
            case 0:
                del container[key]
            case 1:
                row[str(donor_key)] = value
            case _:
                container[key] = value
    return row


def mutate_file(path: Path, rng: random.Random) -> None:
    """Mutate the bytes of `path`, or usually those of one member if it is a workbook."""
    data = path.read_bytes()
    if path.suffix != ".xlsx" or rng.random() < 0.2:
        path.write_bytes(mutate_bytes(data, [data, PROMPTFOO_CSV.encode()], rng))
        return
    with zipfile.ZipFile(io.BytesIO(data)) as source, zipfile.ZipFile(path, "w") as target:
        mutated_name = rng.choice(["xl/worksheets/sheet1.xml", rng.choice(source.namelist())])
        for name in source.namelist():
            content = source.read(name)
            is_mutated = name == mutated_name
            target.writestr(name, mutate_bytes(content, [content], rng) if is_mutated else content)


def run_case(rng: random.Random) -> None:
    """Save a mutated row in a random format, read it, and write what was read."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows" + rng.choice([*WRITABLE_SUFFIXES, ".jsonl", ".csv"]))
        write_table(path, [mutate_row(rng)] * rng.choice([1, 1, 2]))
        if path.suffix == ".csv" and rng.random() < 0.1:
            path.write_text(PROMPTFOO_CSV)
        if rng.random() < 0.4:
            mutate_file(path, rng)
        options = rng.choice(OPTIONS)
        examples = scan_examples(path, RUBRICS, **options).examples
        write_table(Path(directory, "out.csv"), [example.to_row() for example in examples])
        read_items(path, RUBRICS, **options)


if __name__ == "__main__":
    run_fuzzer(run_case)
