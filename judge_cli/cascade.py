"""`judge cascade`."""

from pathlib import Path
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, JudgeFlags, LabelFlags
from judge_core.errors import InputError


def run_command(
    first: Annotated[str, typer.Option(metavar="JUDGE", help="The judge to call first.")],
    second: Annotated[str, typer.Option(metavar="JUDGE", help="The judge to escalate to.")],
    out: Annotated[Path, typer.Option(help="The YAML file to write. It is a JUDGE.")],
    golden: Annotated[
        str | None,
        typer.Argument(metavar="[GOLDEN]", help="Labelled rows to select thresholds on."),
    ] = None,
    target: Annotated[float | None, typer.Option(help="Minimum agreement, such as 0.9.")] = None,
    within: Annotated[
        float | None, typer.Option(help="Maximum agreement loss against --second, such as 0.02.")
    ] = None,
    budget: Annotated[
        float | None, typer.Option(help="Maximum escalation rate, such as 0.3.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="RUBRIC=CONFIDENCE", help="Write this threshold, without GOLDEN."),
    ] = None,
    confidence: Annotated[float, typer.Option(help="Confidence level of the guarantee.")] = 0.9,
    always_send: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL", help="Escalate this label at any confidence, such as fail."),
    ] = None,
    rubrics: arguments.RubricsFile = None,
    overwrite: arguments.Overwrite = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
    judge_options: JudgeFlags,
) -> None:
    """Select the confidence thresholds at which one judge escalates rows to another."""
    from judge_eval.cascades import choose_cascade

    choose_cascade(
        golden,
        first,
        second,
        rubrics,
        target=target,
        within=within,
        budget=budget,
        thresholds=_parse_thresholds(threshold),
        confidence=confidence,
        always_send=always_send or (),
        out=out,
        overwrite=overwrite,
        **item_options,
        **label_options,
        **judge_options,
    ).show()


def _parse_thresholds(assignments: list[str] | None) -> dict[str, float]:
    thresholds = {}
    for assignment in assignments or []:
        name, _, value = assignment.rpartition("=")
        try:
            thresholds[name] = float(value)
        except ValueError:
            name = ""
        if not name:
            raise InputError(f"--threshold takes RUBRIC=CONFIDENCE, got {assignment!r}.")
    return thresholds
