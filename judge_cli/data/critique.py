"""`judge data critique`"""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags


def run_command(
    golden: arguments.Golden,
    judge: Annotated[str, typer.Option(help="A model, an API judge or a .jsonl of verdicts.")],
    out: Annotated[Path, typer.Option(help="The .jsonl to write. A rerun resumes it.")],
    rubrics: arguments.RubricsFile = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Have a judge write feedback that supports each label, for rows that have none."""
    from judge_train.data.critiques import critique

    summary = critique(
        golden,
        judge,
        out,
        rubrics,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
    )
    print(summary)
