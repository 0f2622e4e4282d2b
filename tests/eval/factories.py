"""Factories for golden rows, verdicts with errors at chosen rows, and reports."""

import json

from judge_core.schema.verdict import Verdict
from judge_eval.judge_results import JudgeResults
from judge_eval.report import build_report
from tests.fakes import RUBRICS, make_example

OPPOSITE_LABEL = {"pass": "fail", "fail": "pass"}


def make_examples(count=200, fail_every=2, **fields):
    return [
        make_example("pass" if row % fail_every else "fail", id=row, **fields)
        for row in range(count)
    ]


def make_verdict(example, label, **fields):
    return Verdict(id=example.item.id, rubric=example.item.rubric.name, label=label, **fields)


def make_verdicts(examples, wrong_rows=(), **fields):
    """Return the gold pass/fail labels as verdicts, inverted at `wrong_rows`."""
    return [
        make_verdict(
            example,
            OPPOSITE_LABEL[example.gold_label] if row in wrong_rows else example.gold_label,
            **fields,
        )
        for row, example in enumerate(examples)
    ]


def make_report(examples, judges, **options):
    """`judges` maps a name to its verdicts, or to a `JudgeResults`."""
    results = {
        name: verdicts
        if isinstance(verdicts, JudgeResults)
        else JudgeResults(verdicts, {"kind": "fake"})
        for name, verdicts in judges.items()
    }
    return build_report(examples, results, **options)


def write_rows(path, rows):
    rows = (row if isinstance(row, dict) else row.to_row() for row in rows)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_golden(directory, examples, name="golden"):
    """Write `examples` and their rubrics, and return the command arguments that name them."""
    rubrics = {example.item.rubric.name: example.item.rubric for example in examples}
    content = {name: rubric.to_dict() for name, rubric in (RUBRICS | rubrics).items()}
    (directory / "rubrics.yaml").write_text(json.dumps(content))
    return [
        write_rows(directory / f"{name}.jsonl", examples),
        "--rubrics",
        directory / "rubrics.yaml",
    ]
