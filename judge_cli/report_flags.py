"""The option group of the commands that write a report."""

from typing import Annotated, Any

import typer

from judge_cli.arguments import parse_assignments
from judge_cli.option_groups import OptionGroup
from judge_core.errors import InputError


def parse_report_options(
    margin: Annotated[
        float | None,
        typer.Option(
            help="The non-inferiority margin against the best other judge, in kappa or Spearman.",
            show_default="0.2",
        ),
    ] = None,
    hourly_price: Annotated[
        float | None, typer.Option(help="The price per hour of this hardware, for the cost.")
    ] = None,
    token_prices: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=INPUT,OUTPUT", help="An API judge's prices per million tokens."),
    ] = None,
) -> dict[str, Any]:
    """Return the fields of `ReportOptions` that the command line sets."""
    prices = {}
    for name, text in parse_assignments(token_prices, "--token-prices").items():
        prices[name] = text.split(",")
        if len(prices[name]) != 2:
            raise InputError(f"--token-prices takes NAME=INPUT,OUTPUT, got {name}={text}.")
    options = {"margin": margin, "hourly_price": hourly_price, "token_prices": prices or None}
    return {name: value for name, value in options.items() if value is not None}


ReportFlags = Annotated[dict[str, Any], OptionGroup(parse_report_options)]
