"""`judge push`."""

from pathlib import Path
from typing import Annotated

import typer


def run_command(
    judge: Annotated[
        Path, typer.Argument(metavar="JUDGE", help="A directory that `fit` or `export` wrote.")
    ],
    repo_id: Annotated[str, typer.Argument(metavar="REPO", help="The hub id, as OWNER/NAME.")],
    public: Annotated[bool, typer.Option("--public", help="Allow a public repository.")] = False,
) -> None:
    """Upload a judge to a Hugging Face hub, without its reports and verdicts."""
    from judge_serve.hub import push_to_hub

    typer.echo(push_to_hub(judge, repo_id, private=not public))
