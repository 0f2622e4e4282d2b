"""A golden set that a tiny model can learn: the word `good` or `bad` decides each label."""

import json
import random

from tests.fakes import RUBRICS

FAST_FIT_CONFIG = {
    "method": "gradient",
    "epochs": 1,
    "learning_rate": 0.01,
    "rank": 4,
    "precision": "float32",
}


def make_golden_rows(group_count=40, rubrics=("correct",), feedback=False, first_group=0):
    rng = random.Random(first_group)
    rows = []
    for group in range(first_group, first_group + group_count):
        good, bad = (f"answer {rng.randrange(100)} {word}" for word in ("good", "bad"))
        pair = rng.choice([(good, bad, "A"), (bad, good, "B")])
        cases = {
            "correct": [{"response": good, "label": "pass"}, {"response": bad, "label": "fail"}],
            "quality": [
                {"response": good, "labels": {"r1": 5, "r2": 4}},
                {"response": bad, "labels": {"r1": 1, "r2": 2}},
            ],
            "stance": [
                {"response": good, "label": "complies"},
                {"response": bad, "label": "refuses"},
            ],
            "better": [dict(zip(("response_a", "response_b", "label"), pair, strict=True))],
        }
        for rubric in rubrics:
            for index, case in enumerate(cases[rubric]):
                row = {"id": f"{group}-{index}", "rubric": rubric, "input": f"question {group}"}
                if feedback:
                    row["feedback"] = f"{case.get('response', 'good').split()[-1]} answer"
                rows.append(row | case)
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_fit_inputs(directory, base, rows, **config):
    """Write a fit's input files into `directory`, and return its command line without `--out`."""
    rubrics = {name: rubric.to_dict() for name, rubric in RUBRICS.items()}
    (directory / "rubrics.yaml").write_text(json.dumps(rubrics))
    (directory / "config.yaml").write_text(json.dumps(FAST_FIT_CONFIG | config))
    return [
        *("fit", str(write_rows(directory / "golden.jsonl", rows))),
        *("--rubrics", str(directory / "rubrics.yaml")),
        *("--config", str(directory / "config.yaml")),
        *("--base", str(base)),
    ]
