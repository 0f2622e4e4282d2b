"""`judge export`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from judge_cli import arguments


def run_command(
    judge: Annotated[str, typer.Argument(metavar="JUDGE", help="A directory from `judge fit`.")],
    out: Annotated[Path, typer.Option(help="The model directory to write.")],
    precision: Annotated[
        Literal["auto", "bfloat16", "float32"],
        typer.Option(help="The dtype of the merged weights."),
    ] = "auto",
    overwrite: arguments.Overwrite = False,
) -> None:
    """Merge a judge into a standard model directory, and check it against its probes."""
    from judge_train import export

    export(judge, out, precision=precision, overwrite=overwrite)
    print(f"The merged judge is in {out}.")
