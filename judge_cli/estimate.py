"""`judge estimate`."""

from typing import Annotated, Literal

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags


def run_command(
    judge: arguments.JudgeSpec,
    items: Annotated[str, typer.Argument(metavar="ITEMS", help="The large, unlabelled run.")],
    labels: Annotated[
        list[str],
        typer.Option(help="A labelled sample, such as a `judge review` sheet. Repeatable."),
    ],
    rubrics: arguments.RubricsFile = None,
    rubric: arguments.RubricFilter = None,
    system: Annotated[str | None, typer.Option(help="Use only this system's rows.")] = None,
    method: Annotated[
        Literal["auto", "ppi", "formula"],
        typer.Option(help="auto uses ppi if the labelled rows are rows of the run."),
    ] = "auto",
    labelled_verdicts: Annotated[
        str | None, typer.Option(help="The judge's recorded verdicts on the labelled rows.")
    ] = None,
    out: arguments.JsonOutput = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Estimate a run's pass rate, mean score or win rate, corrected with a labelled sample."""
    from judge_eval import estimate

    estimate(
        judge,
        items,
        labels,
        rubrics,
        rubric=rubric,
        system=system,
        method=method,
        labelled_verdicts=labelled_verdicts,
        out=out,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
    ).show()
