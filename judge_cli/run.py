"""`judge run`."""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags
from judge_core.errors import EngineError, InputError


def run_command(
    judge: arguments.JudgeSpec,
    items: Annotated[str, typer.Argument(metavar="ITEMS", help="The rows to judge.")],
    out: Annotated[Path, typer.Option(help="A .jsonl, .csv, .xlsx or .parquet file.")],
    rubrics: arguments.RubricsFile = None,
    rubric: Annotated[
        str | None, typer.Option(metavar="NAME", help="Judge every row under this rubric only.")
    ] = None,
    feedback: arguments.Feedback = "none",
    cache: Annotated[bool, typer.Option(help="Cache model outputs on disk.")] = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the input and preview the cost; judge nothing.")
    ] = False,
    ray: Annotated[
        bool, typer.Option("--ray", help="Use the Ray cluster at RAY_ADDRESS, or a local one.")
    ] = False,
    ray_workers: Annotated[int | None, typer.Option(help="With --ray: judge replicas (2).")] = None,
    ray_gpus: Annotated[
        float | None, typer.Option(help="With --ray: GPUs per worker. One if there are any.")
    ] = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    judge_options: JudgeFlags,
) -> None:
    """Write one verdict per item, in input order. The same command resumes an unfinished file."""
    from judge_serve.batch import RayConfig, run

    if not ray and (ray_workers, ray_gpus) != (None, None):
        raise InputError("--ray-workers and --ray-gpus require --ray. Add it, or remove them.")
    workers = RayConfig.workers if ray_workers is None else ray_workers
    summary = run(
        judge,
        items,
        out,
        rubrics,
        rubric=rubric,
        feedback=feedback,
        overwrite=overwrite,
        dry_run=dry_run,
        ray=RayConfig(workers, ray_gpus) if ray else None,
        cache=cache,
        **item_options,
        **judge_options,
    )
    typer.echo(summary, err=not dry_run)
    if summary.failure_count == summary.verdicts:
        raise EngineError(f"Every row failed. The reasons are in {summary.path}.")
