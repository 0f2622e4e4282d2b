"""`judge fit`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags
from judge_cli.report_flags import ReportFlags

logger = logging.getLogger(__name__)


def run_command(
    golden: arguments.GoldenFiles,
    out: Annotated[Path, typer.Option(help="The output directory.")],
    rubrics: arguments.RubricsFile = None,
    test: Annotated[
        str | None, typer.Option(help="Rows for the report. By default they come from GOLDEN.")
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(help="A model id or directory, a YAML model file, or a judge to continue."),
    ] = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=JUDGE", help=f"A judge to compare with: {arguments.JUDGE_FORMS}."
        ),
    ] = None,
    unlabeled: Annotated[
        str | None, typer.Option(metavar="ITEMS", help="Rows for --teacher to label, to train on.")
    ] = None,
    teacher: Annotated[
        str | None,
        typer.Option(metavar="JUDGE", help="The judge to distil. GOLDEN corrects its bias."),
    ] = None,
    max_unlabeled: Annotated[
        int, typer.Option(help="The maximum number of rows that --teacher labels.")
    ] = 2000,
    config: Annotated[
        str | None,
        typer.Option(help="A YAML file, or cpu-smoke, cpu-fast, cpu-best, gpu-24gb or gpu-80gb."),
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(
            help="Cross-fit in this many folds, so that every row is tested; 0 holds out a "
            "quarter. By default 5 for a small set, if the time budget allows."
        ),
    ] = None,
    time_budget: Annotated[
        str,
        typer.Option(help="Select the base and the method to finish in about this time."),
    ] = "1h",
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
    report_options: ReportFlags,
) -> None:
    """Tune a judge on your labels, and report how well it agrees with them."""
    from judge_train import fit

    result = fit(
        golden,
        rubrics,
        out,
        test=test,
        base=base,
        against=arguments.parse_assignments(against, "--against"),
        unlabeled=unlabeled,
        teacher=teacher,
        max_unlabeled=max_unlabeled,
        config=config,
        folds=folds,
        time_budget=time_budget,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
        **report_options,
    )
    if result:
        result.report.show()
        logger.info(f"The judge is in {out}, and the full report is {out / 'report.html'}")
