"""Groups of options that a command receives as one dict of keyword arguments.

A command declares `judge_options: JudgeFlags`. `expand_option_groups` replaces that parameter
by the parameters of `parse_judge_options`, and passes the command that function's result.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, Literal

import typer

from judge_cli.arguments import MaxTokens, Shorten, parse_assignments


@dataclass(frozen=True)
class OptionGroup:
    """Annotation metadata: `parse` declares the group's options and converts their values."""

    parse: Callable[..., dict[str, Any]]


def parse_item_options(
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=COLUMN", help="Read a field from this column or JMESPath."),
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of text files without a BOM, if not UTF-8.")
    ] = None,
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Skip invalid rows, and write them to a file.")
    ] = False,
) -> dict[str, Any]:
    """Return the keyword arguments for reading unlabelled rows."""
    columns = parse_assignments(column, "--column")
    return {"columns": columns, "encoding": encoding, "skip_invalid": skip_invalid}


def parse_label_options(
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE=LABEL", help="Map a value to a label, as in 1=fail."),
    ] = None,
) -> dict[str, Any]:
    """Return the keyword arguments for reading labels."""
    return {"label_map": parse_assignments(label, "--label", allow_empty=True)}


def parse_judge_options(
    engine: Annotated[
        Literal["auto", "transformers", "vllm"],
        typer.Option(
            help="For local models. auto uses vLLM if it is installed and there is a GPU."
        ),
    ] = "auto",
    precision: Annotated[
        Literal["auto", "bfloat16", "float32"] | None,
        typer.Option(help="The dtype of a local model. auto is bfloat16 where it is supported."),
    ] = None,
    shorten: Shorten = None,
    max_tokens: MaxTokens = None,
    vllm_url: Annotated[str | None, typer.Option(help="Attach to this vLLM server.")] = None,
    vllm_args: Annotated[
        list[str] | None,
        typer.Option(
            "--vllm-arg", help="Passed to vLLM, as in --vllm-arg=--tensor-parallel-size=2."
        ),
    ] = None,
    vllm_lora: Annotated[
        bool | None,
        typer.Option("--vllm-lora", help="Have vLLM apply the adapter instead of merging it."),
    ] = None,
    max_cost: Annotated[
        float | None, typer.Option(help="Stop an API judge before it spends more than this.")
    ] = None,
) -> dict[str, Any]:
    """Return the keyword arguments of `Judge.load` that the command line sets."""
    return {name: value for name, value in locals().items() if value is not None}


ItemFlags = Annotated[dict[str, Any], OptionGroup(parse_item_options)]
LabelFlags = Annotated[dict[str, Any], OptionGroup(parse_label_options)]
JudgeFlags = Annotated[dict[str, Any], OptionGroup(parse_judge_options)]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with each `OptionGroup` parameter replaced by the group's options."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[OptionGroup, list[str]]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        group = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(group, OptionGroup):
            options = inspect.signature(group.parse).parameters
            groups[name] = group, list(options)
            parameters += options.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run_command(**values: Any) -> None:
        for name, (group, option_names) in groups.items():
            values[name] = group.parse(**{option: values.pop(option) for option in option_names})
        command(**values)

    run_command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    )
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command
