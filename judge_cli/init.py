"""`judge init`."""

from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, LabelFlags
from judge_cli.project import Criteria


def run_command(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Your rows, with or without labels.")],
    criteria: Criteria = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
) -> None:
    """Write judgesmith.yaml, with a file's columns and a starter rubric, for later commands."""
    from judge_core.project import init_project

    init_project(file, criteria, overwrite, **item_options, **label_options)
