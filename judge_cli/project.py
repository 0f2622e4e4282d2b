"""`--criteria` and the project file, for every command that takes `--rubrics`."""

import inspect
import logging
from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from typing import Annotated, Any

import typer

from judge_core.errors import InputError

logger = logging.getLogger(__name__)

Criteria = Annotated[
    str | None,
    typer.Option(help="What to evaluate, for a single rubric. Its kind follows the labels."),
]
# The parameters that can name a command's table, with the labelled ones first.
_SOURCE_PARAMETERS = ("golden", "items", "sources", "unlabeled")


def add_project_defaults(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with `--criteria`, and with the project file's defaults for `--rubrics`."""
    signature = inspect.signature(command)
    if "rubrics" not in signature.parameters:
        return command

    def apply_defaults_and_run(criteria: str | None, **values: Any) -> None:
        if criteria is not None:
            _apply_criteria(criteria, values)
        # A command whose optional GOLDEN is omitted, such as `gate REPORT`, reads no rows.
        elif values["rubrics"] is None and values.get("golden", True) is not None:
            _apply_project_file(values)
        command(**values)

    @wraps(command)
    def run_command(**values: Any) -> None:
        # The copied context limits `PROJECT_RUBRICS` to this command.
        copy_context().run(apply_defaults_and_run, **values)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in signature.parameters.values()]
    parameters.insert(
        list(signature.parameters).index("rubrics") + 1,
        inspect.Parameter(
            "criteria", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Criteria
        ),
    )
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def _apply_criteria(criteria: str, values: dict[str, Any]) -> None:
    from judge_core.datasets.golden import list_sources
    from judge_core.project import infer_project

    if values["rubrics"] is not None:
        raise InputError("Pass either --criteria or --rubrics, not both.")
    source = next(filter(None, map(values.get, _SOURCE_PARAMETERS)), None)
    read_options = values.get("item_options", {}) | values.get("label_options", {})
    config, _ = infer_project(list_sources(source)[0], criteria, **read_options)
    values["rubrics"] = config.rubrics
    for name, fields in config.rubrics.items():
        scale = " from {} to {}".format(*fields["scale"]) if "scale" in fields else ""
        logger.info(f"--criteria defines the rubric {name}: {fields['kind']}{scale}.")


def _apply_project_file(values: dict[str, Any]) -> None:
    from judge_core.datasets.options import OptionalColumn
    from judge_core.project import PROJECT_PATH, PROJECT_RUBRICS, load_project
    from judge_core.schema.rubric import load_rubrics

    if (config := load_project()) is None:
        return
    logger.info(f"Using {PROJECT_PATH}.")
    values["rubrics"] = config.rubrics
    PROJECT_RUBRICS.set(load_rubrics(config.rubrics))
    if options := values.get("item_options"):
        columns = {field: OptionalColumn(name) for field, name in (config.columns or {}).items()}
        options["columns"] = columns | options["columns"]
        options["encoding"] = options["encoding"] or config.encoding
    if options := values.get("label_options"):
        # The first matching entry applies, so those of the command line come first.
        options["label_map"] |= (config.labels or {}) | options["label_map"]
