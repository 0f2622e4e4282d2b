"""`judge review`."""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags


def run_command(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="[JUDGE] POOL",
            help=f"The rows to select from, after an optional judge: {arguments.JUDGE_FORMS}.",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The new sheet: .xlsx, .csv or .jsonl.")],
    labels: Annotated[
        list[str] | None,
        typer.Option(help="Rows labelled so far, to check for label errors. Repeatable."),
    ] = None,
    rubrics: arguments.RubricsFile = None,
    rubric: arguments.RubricFilter = None,
    random: Annotated[int, typer.Option(min=0, help="Rows in the random sample.")] = 100,
    targeted: Annotated[
        int, typer.Option(min=0, help="Uncertain or mislabelled rows; without JUDGE, diverse rows.")
    ] = 50,
    scan: Annotated[
        int, typer.Option(min=0, help="Maximum candidates for the targeted rows.")
    ] = 2000,
    seed: arguments.Seed = 0,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Write an annotation sheet with a random sample and the most informative rows."""
    from judge_eval import review

    if len(sources) > 2:
        raise typer.BadParameter(f"expected [JUDGE] POOL, got {len(sources)} arguments.")
    review(
        sources[0] if len(sources) == 2 else None,
        sources[-1],
        out,
        rubrics,
        labels=labels or None,
        rubric=rubric,
        random_rows=random,
        targeted_rows=targeted,
        scan=scan,
        seed=seed,
        **item_options,
        **label_options,
        **judge_options,
    ).show()
