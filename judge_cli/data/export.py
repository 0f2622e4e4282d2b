from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, LabelFlags


def run_command(
    golden: arguments.Golden,
    out: Annotated[Path, typer.Option(help="A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file.")],
    rubrics: arguments.RubricsFile = None,
    format: Annotated[
        str | None, typer.Option(help="prometheus or pandalm. By default, plain golden rows.")
    ] = None,
    rubric: Annotated[str | None, typer.Option(help="Only the rows under this rubric.")] = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
) -> None:
    """Convert a golden set to Prometheus's or PandaLM's format, or to another kind of table."""
    from judge_train.data.formats import export_data

    summary = export_data(
        golden,
        out,
        rubrics,
        format=format,
        rubric=rubric,
        overwrite=overwrite,
        **item_options,
        **label_options,
    )
    print(summary)
