"""`judge bench`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags
from judge_cli.report_flags import ReportFlags

logger = logging.getLogger(__name__)


def run_command(
    golden: arguments.Golden,
    judge: Annotated[
        list[str],
        typer.Option(metavar="NAME=JUDGE", help=f"A judge to score: {arguments.JUDGE_FORMS}."),
    ],
    out: Annotated[Path, typer.Option(help="The directory for the report and the verdicts.")],
    rubrics: arguments.RubricsFile = None,
    subject: Annotated[
        str | None, typer.Option(metavar="NAME", help="The judge under evaluation.")
    ] = None,
    feedback: arguments.Feedback = "none",
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
    report_options: ReportFlags,
) -> None:
    """Measure how well judges agree with your labels, side by side."""
    from judge_eval import bench

    report = bench(
        golden,
        rubrics,
        arguments.parse_assignments(judge, "--judge"),
        out,
        subject=subject,
        feedback=feedback,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
        **report_options,
    )
    report.show()
    logger.info(f"The full report is {out / 'report.html'}")
