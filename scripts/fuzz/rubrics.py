"""Fuzz rubric files: python -m scripts.fuzz.rubrics SECONDS"""

import random
import tempfile
from functools import partial
from pathlib import Path

import yaml

from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric, load_rubrics
from judge_serve.judges.rules import apply_rule
from scripts.fuzz.driver import mutate_bytes, run_fuzzer
from scripts.fuzz.structure import mutate_structure

CORPUS = [
    b"tone:\n  kind: score\n  scale: [1, 5]\n  criteria: >\n    Polite.\n  levels: {1: A, 5: B}",
    b"a: &a {kind: pass_fail, criteria: Right., augmentations: [tone]}\nb: {<<: *a, criteria: 'B'}",
    b'c: {kind: choice, criteria: "\\u00e9", scope: conversation, levels: {yes: Y, no: N}}',
    b"p:\n  kind: pairwise\n  ties: false\n  criteria: Better.\n  examples:\n"
    b"  - {input: [{role: user, content: q}], response_a: a, response_b: b, label: A, context: c}",
    b"r: {kind: rule, valid_json: true, min_length: 2, max_length: 40}",
    rb"r: {kind: rule, pattern: '(?i)^(?P<n>\p{L}{2,}|[\d.]+)(?:ab){e<=1}(?&n)(?<=x)\1$'}",
]


def run_case(path: Path, rng: random.Random) -> None:
    """Load a mutated rubric file from `path`, serialise each rubric and apply each rule."""
    data = rng.choice(CORPUS)
    if rng.random() < 0.5:
        data = mutate_bytes(data, CORPUS, rng)
    else:
        data = yaml.safe_dump(mutate_structure(yaml.safe_load(data), rng)).encode()
    path.write_bytes(data)
    for rubric in load_rubrics(path).values():
        assert Rubric.model_validate_json(rubric.model_dump_json()) == rubric
        if rubric.kind == "rule":
            apply_rule(Item(id="1", rubric=rubric, response='"Привет 12 ab x"')).to_row()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        run_fuzzer(partial(run_case, Path(directory) / "rubrics.yaml"))
