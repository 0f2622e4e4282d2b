"""`judge data sample`"""

from pathlib import Path
from typing import Annotated

import typer


def run_command(out: Annotated[Path, typer.Option(help="The output directory.")]) -> None:
    """Write the model-labelled sample: a golden set, its rubrics and some items."""
    from judge_train.bundled import write_sample

    for path in write_sample(out):
        print(path)
