"""Command registration and exit codes."""

import gc
import sys
import traceback
from importlib import import_module
from typing import Annotated

import typer

from judge_cli.console import log_to_stderr
from judge_cli.option_groups import expand_option_groups
from judge_cli.project import add_project_defaults
from judge_core.errors import JudgeError

COMMANDS = (
    "init",
    "fit",
    "run",
    "bench",
    "serve",
    "audit",
    "estimate",
    "rank",
    "gate",
    "review",
    "refine",
    "export",
    "push",
    "cascade",
    "doctor",
)
DATA_COMMANDS = ("sample", "check", "pull", "critique", "label", "export")

# Typer's rich tracebacks are disabled because they can print API keys and users' text.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
data_app = typer.Typer(
    no_args_is_help=True, help="Check, download, enrich and convert golden sets."
)
app.add_typer(data_app, name="data")
for parent, package, names in [
    (app, "judge_cli", COMMANDS),
    (data_app, "judge_cli.data", DATA_COMMANDS),
]:
    for name in names:
        command = add_project_defaults(import_module(f"{package}.{name}").run_command)
        parent.command(name)(expand_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("judgesmith"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Tune a judge on your own labels, run it, and measure its agreement with them."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command line `arguments`, by default `sys.argv`, and exit with its code."""
    if arguments is None:
        # Importing torch and Transformers creates many long-lived objects. At the default
        # threshold, the garbage collector would spend about a second on them.
        gc.set_threshold(100_000)
    try:
        with log_to_stderr():
            app(arguments, prog_name="judge")
    except JudgeError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    # Exit code 1 means a failed gate, but Python and Typer also use it for their errors.
    except Exception:
        traceback.print_exc()
        sys.exit(JudgeError.exit_code)
    except SystemExit as error:
        if error.code == 1 and not isinstance(error.__context__, typer.Exit):
            sys.exit(JudgeError.exit_code)
        raise
