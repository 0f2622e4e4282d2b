"""`judge rank`."""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags


def run_command(
    judge: Annotated[
        str | None, typer.Argument(metavar="[JUDGE]", help=f"The judge: {arguments.JUDGE_FORMS}.")
    ] = None,
    outputs: Annotated[
        str | None,
        typer.Argument(metavar="[OUTPUTS]", help="Responses with their system, or pairs."),
    ] = None,
    labels: Annotated[
        list[str] | None, typer.Option(help="Rank by these labelled rows too. Repeatable.")
    ] = None,
    rubrics: arguments.RubricsFile = None,
    rubric: arguments.RubricFilter = None,
    pairs_per_input: Annotated[
        int | None, typer.Option(min=1, help="Default: the number of systems minus 1.")
    ] = None,
    save_pairs: Annotated[
        Path | None, typer.Option(help="Write the judged pairs to a table, for annotation.")
    ] = None,
    seed: arguments.Seed = 0,
    out: arguments.JsonOutput = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Rank systems by a judge, by human labels, or by both."""
    from judge_eval import rank

    rank(
        judge,
        outputs,
        rubrics,
        labels=labels or None,
        rubric=rubric,
        pairs_per_input=pairs_per_input,
        save_pairs=save_pairs,
        seed=seed,
        out=out,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
    ).show()
