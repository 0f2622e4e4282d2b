"""`judge data check`"""

import json
from typing import Annotated

import typer

from judge_cli import arguments
from judge_cli.option_groups import ItemFlags, LabelFlags


def run_command(
    golden: arguments.GoldenFiles,
    rubrics: arguments.RubricsFile = None,
    test: Annotated[str | None, typer.Option(help="A test file, to check for leakage.")] = None,
    base: Annotated[
        str | None, typer.Option(help="Count tokens for this model or fitted judge.")
    ] = None,
    max_tokens: arguments.MaxTokens = None,
    shorten: arguments.Shorten = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    *,
    item_options: ItemFlags,
    label_options: LabelFlags,
) -> None:
    """Describe a golden set and list all its problems. Exits with 2 if a fit would reject it."""
    from judge_train import check_data

    result = check_data(
        golden,
        rubrics,
        test=test,
        base=base,
        max_tokens=max_tokens,
        shorten=bool(shorten),
        **item_options,
        **label_options,
    )
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        result.show()
    result.raise_for_problems()
