"""`judge refine`."""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags


def run_command(
    judge: arguments.JudgeSpec,
    golden: Annotated[
        list[str],
        typer.Argument(metavar="GOLDEN...", help="The labelled files that `judge fit` will get."),
    ],
    out: Annotated[Path, typer.Option(help="A new YAML file, written if a rubric improves.")],
    rubrics: arguments.RubricsFile = None,
    rubric: arguments.RubricFilter = None,
    proposer: Annotated[
        str | None, typer.Option(help="The API judge that proposes; by default JUDGE.")
    ] = None,
    test: Annotated[
        str | None, typer.Option(help="The test file that `judge fit` will get.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=20, help="Proposals per rubric.")] = 3,
    seed: arguments.Seed = 0,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Have an API judge rewrite a rubric, and keep it only if held-out agreement improves."""
    from judge_eval import refine

    refine(
        judge,
        golden,
        rubrics,
        out,
        proposer=proposer,
        test=test,
        rubric=rubric,
        rounds=rounds,
        seed=seed,
        **item_options,
        **label_options,
        **judge_options,
    ).show()
