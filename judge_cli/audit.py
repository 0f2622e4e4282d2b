"""`judge audit`."""

from typing import Annotated, Literal

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags


def run_command(
    judge: arguments.JudgeSpec,
    items: Annotated[
        str, typer.Argument(metavar="ITEMS", help="Rows to test on. Self-preference needs labels.")
    ],
    rubrics: arguments.RubricsFile = None,
    rubric: arguments.RubricFilter = None,
    test: Annotated[
        list[str] | None,
        typer.Option(
            help="Only these tests: position, verbosity, confidence, injection, self_preference, "
            "consistency."
        ),
    ] = None,
    own: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SYSTEM", help="A system that counts as the judge's. Default: its model family."
        ),
    ] = None,
    rows: Annotated[int, typer.Option(min=2, help="Maximum rows per rubric.")] = 300,
    feedback: Annotated[
        Literal["none", "before"],
        typer.Option(help="before audits verdicts that follow reasoning."),
    ] = "none",
    seed: arguments.Seed = 0,
    out: arguments.JsonOutput = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Test a judge for position, verbosity, confidence, injection and self-preference bias."""
    from judge_eval.audits.auditor import TESTS, audit

    audit(
        judge,
        items,
        rubrics,
        rubric=rubric,
        tests=test or TESTS,
        own=own or (),
        rows=rows,
        feedback=feedback,
        seed=seed,
        out=out,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
    ).show()
