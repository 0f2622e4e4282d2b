"""`judge data label`"""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags


def run_command(
    pool: Annotated[str, typer.Argument(metavar="ITEMS", help="Rows without labels.")],
    judge: Annotated[str, typer.Option(help=f"The teacher: {arguments.JUDGE_FORMS}.")],
    out: Annotated[Path, typer.Option(help="The .jsonl to write. A rerun resumes it.")],
    rubrics: arguments.RubricsFile = None,
    feedback: arguments.Feedback = "none",
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    judge_options: JudgeFlags,
) -> None:
    """Have a teacher judge label more rows to train on. They get `label_source: model`."""
    from judge_train.data.teacher import label_pool

    summary = label_pool(
        pool,
        judge,
        out,
        rubrics,
        feedback=feedback,
        overwrite=overwrite,
        **item_options,
        **judge_options,
    )
    print(summary)
