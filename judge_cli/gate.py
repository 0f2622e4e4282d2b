"""`judge gate`."""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags

_THRESHOLD_METAVAR = "[RUBRIC.]METRIC=VALUE"


def run_command(
    judge: Annotated[
        str,
        typer.Argument(metavar="JUDGE", help=f"A report, or with GOLDEN {arguments.JUDGE_FORMS}."),
    ],
    golden: Annotated[
        str | None, typer.Argument(metavar="[GOLDEN]", help="The labelled rows.")
    ] = None,
    rubrics: arguments.RubricsFile = None,
    minimum: Annotated[
        list[str] | None,
        typer.Option("--min", metavar=_THRESHOLD_METAVAR, help="As in kappa=0.7 or rate=0.9."),
    ] = None,
    maximum: Annotated[
        list[str] | None, typer.Option("--max", metavar=_THRESHOLD_METAVAR, help="As in mae=0.5.")
    ] = None,
    last: Annotated[
        Path | None, typer.Option(help="Be no worse than this gate result, report or verdict file.")
    ] = None,
    drift: Annotated[
        bool, typer.Option("--drift", help="Be no worse than the metrics in judge.json.")
    ] = False,
    margin: Annotated[
        float | None, typer.Option(help="The allowed decrease: 0.05 for --last, 0.1 for --drift.")
    ] = None,
    items: Annotated[
        str | None, typer.Option(help="A system's run, for its corrected rate or mean_score.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="With --items: use only this system's rows.")
    ] = None,
    rubric: arguments.RubricFilter = None,
    subject: Annotated[
        str | None, typer.Option(metavar="NAME", help="The judge to check in a report.")
    ] = None,
    out: arguments.JsonOutput = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here.")] = None,
    summary: Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")] = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Check a judge or a system against thresholds. Exit 0 is pass, 1 fail, 4 inconclusive."""
    from judge_eval import gate

    result = gate(
        judge,
        golden,
        rubrics,
        minimum=arguments.parse_assignments(minimum, "--min"),
        maximum=arguments.parse_assignments(maximum, "--max"),
        last=last,
        drift=drift,
        margin=margin,
        items=items,
        system=system,
        rubric=rubric,
        subject=subject,
        out=out,
        junit=junit,
        summary=summary,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
    )
    result.show()
    raise typer.Exit(result.exit_code)
