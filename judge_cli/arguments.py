"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from judge_core.errors import InputError

JUDGE_FORMS = (
    "a judge directory, a model id or directory, openai:MODEL, anthropic:MODEL, "
    "the URL of a `judge serve`, a .jsonl of verdicts, or a YAML file"
)

JudgeSpec = Annotated[str, typer.Argument(metavar="JUDGE", help=f"The judge: {JUDGE_FORMS}.")]
Golden = Annotated[str, typer.Argument(metavar="GOLDEN", help="Rows with human labels.")]
GoldenFiles = Annotated[
    list[str],
    typer.Argument(
        metavar="GOLDEN...", help="Labelled rows. A later file's label replaces an earlier one."
    ),
]
RubricsFile = Annotated[Path | None, typer.Option("--rubrics", help="YAML file of rubrics.")]
RubricFilter = Annotated[str | None, typer.Option("--rubric", help="Use only this rubric's rows.")]
Feedback = Annotated[
    Literal["none", "after", "before"],
    typer.Option(help="Generate feedback after the verdict, or reasoning before it."),
]
Shorten = Annotated[
    bool | None,
    typer.Option("--shorten", help="Shorten texts over the token limit instead of failing."),
]
MaxTokens = Annotated[int | None, typer.Option(help="Maximum prompt tokens for a local model.")]
JsonOutput = Annotated[Path | None, typer.Option("--out", help="Also write the result as JSON.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed for sampling rows.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output.")]


def parse_assignments(
    assignments: list[str] | None, flag: str, allow_empty: bool = False
) -> dict[str, str]:
    """Parse the `NAME=VALUE` arguments of the repeatable option `flag` into a mapping."""
    mapping: dict[str, str] = {}
    for assignment in assignments or []:
        name, separator, value = assignment.partition("=")
        if not (name and separator and (value or allow_empty)):
            raise InputError(f"{flag} takes NAME=VALUE, as in NAME={assignment.strip('=')}.")
        if name in mapping:
            raise InputError(f"{flag} names {name!r} twice. Use a unique name for each value.")
        mapping[name] = value
    return mapping
