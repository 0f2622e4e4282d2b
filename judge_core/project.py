"""The project file: the rubrics and the read options that a directory's commands share."""

import json
import logging
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Unpack

import yaml
from pydantic import BaseModel, ConfigDict

from judge_core.datasets import ReadOptions, TableSource, scan_examples
from judge_core.datasets.column_names import format_names
from judge_core.datasets.columns import exclude_inserted_columns
from judge_core.datasets.inference import DEFAULT_RUBRIC_NAME, infer_schema
from judge_core.errors import InputError
from judge_core.filesystem import read_yaml, validate_model, write_text_atomic
from judge_core.formatting import format_count
from judge_core.overwrite import validate_output_paths
from judge_core.schema.rubric import Rubrics, load_rubrics

logger = logging.getLogger(__name__)

PROJECT_PATH = Path("judgesmith.yaml")
PROJECT_RUBRICS = ContextVar[Rubrics]("PROJECT_RUBRICS")
"""The rubrics that the running command took from the project file instead of an option."""
_STARTER_CRITERIA = {
    "pass_fail": "The response is correct and does what the request asks.",
    "score": "How well the response does what the request asks.",
    "choice": "Which label describes the response best.",
    "pairwise": "Which response does better what the request asks.",
}


class ProjectConfig(BaseModel):
    """The content of `judgesmith.yaml`."""

    model_config = ConfigDict(extra="forbid")

    rubrics: dict[str, Any]
    """As in a rubric file."""
    columns: dict[str, str] | None = None
    """As `--column`, but a file may have the field under another recognised name."""
    labels: dict[str, str] | None = None
    """As `--label`."""
    encoding: str | None = None
    """As `--encoding`."""


def load_project() -> ProjectConfig | None:
    """Return the project file of the working directory, if there is one."""
    if not PROJECT_PATH.exists():
        return None
    return validate_model(ProjectConfig, read_yaml(PROJECT_PATH), PROJECT_PATH)


def check_rubric_overrides(fitted_rubrics: Rubrics, rubrics: Rubrics) -> None:
    """Warn about each of `rubrics` that differs from the one of its name in `fitted_rubrics`.

    Raises:
        InputError: Such a rubric comes from the project file.
    """
    for name, rubric in rubrics.items():
        fitted = fitted_rubrics.get(name, rubric)
        if fitted == rubric or fitted.kind == "rule":
            continue
        if PROJECT_RUBRICS.get({}).get(name) == rubric:
            raise InputError(
                f"Rubric {name!r} in {PROJECT_PATH} differs from the one that the judge was fitted "
                f"on. Restore it from the judge's judge.json or fit again; or, to use the new "
                "rubric uncalibrated, copy it to a rubric file and pass that with --rubrics."
            )
        logger.warning(
            f"Rubric {name!r} differs from the one that the judge was fitted on, so its verdicts "
            "are uncalibrated, and a closed-form judge answers it with its untuned base model."
        )


def infer_project(
    source: TableSource | None, criteria: str | None, **options: Unpack[ReadOptions]
) -> tuple[ProjectConfig, tuple[str, ...]]:
    """Return a project for the rows of `source`, and the columns that no judge would see.

    Without `source` the rubric is pass/fail. Without `criteria` it has a generic text.
    """
    columns, unused_columns, rubrics = (
        ({}, (), {DEFAULT_RUBRIC_NAME: {"kind": "pass_fail"}})
        if source is None
        else infer_schema(source, **options)
    )
    if criteria is not None and len(rubrics) > 1:
        raise InputError(
            f"--criteria describes one rubric, but the rows need {format_names(list(rubrics))}. "
            f"Run `judge init` without it, and edit {PROJECT_PATH}."
        )
    for fields in rubrics.values():
        fields["criteria"] = _STARTER_CRITERIA[fields["kind"]] if criteria is None else criteria
    config = ProjectConfig(
        rubrics=rubrics,
        columns=columns,
        labels=dict(options.get("label_map") or {}),
        encoding=options.get("encoding"),
    )
    return config, unused_columns


def init_project(
    source: str, criteria: str | None, overwrite: bool, **options: Unpack[ReadOptions]
) -> ProjectConfig:
    """Write the project file for the rows in `source`, and warn about what it cannot read yet.

    Args:
        source: A table of labelled or unlabelled rows.
        criteria: What the judge should evaluate. None writes a generic text to edit.
        overwrite: Whether to replace an existing project file.
        **options: See `ReadOptions`. They are stored in the file.
    """
    validate_output_paths([PROJECT_PATH], [source], overwrite=overwrite)
    config, unused_columns = infer_project(source, criteria, **options)
    rubrics = load_rubrics(config.rubrics)
    scan = scan_examples(source, rubrics, **options)
    content = _render_project(config, exclude_inserted_columns(unused_columns, rubrics))
    write_text_atomic(PROJECT_PATH, content)
    kinds = ", ".join(f"{name} ({rubric.kind})" for name, rubric in rubrics.items())
    logger.info(
        f"Wrote {PROJECT_PATH} with {kinds}. Read {format_count(len(scan.examples), 'label')}."
    )
    for message in scan.errors:
        logger.warning(message)
    if scan.errors:
        logger.warning(f"Set such options in {PROJECT_PATH}, or rerun with them and --overwrite.")
    if criteria is None:
        logger.warning(f"Edit `criteria` in {PROJECT_PATH}: it is a generic placeholder.")
    return config


def _render_project(config: ProjectConfig, unused_columns: list[str]) -> str:
    def format_yaml(value: object) -> str:
        return yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=100).rstrip()

    def format_section(key: str, value: object, example: str) -> str:
        return format_yaml({key: value}) if value else f"# {key}: {example}"

    lines = [
        "# Every `judge` command in this directory uses this file, unless it is given",
        "# --rubrics or --criteria.",
        "",
        "# kind: pass_fail, score (with `scale`), choice (with `levels`) or pairwise.",
        "# criteria: what to evaluate. {{ COLUMN }} inserts the row's value of that column.",
        "# levels: what each label means. Describing them helps the judge.",
        format_yaml({"rubrics": config.rubrics}),
        "",
        "# FIELD: COLUMN, as with --column. Fields include input, response, context, reference,",
        "# label and feedback. A column that is named after its field needs no entry.",
        format_section("columns", config.columns, "{context: retrieved_passages}"),
        *([f"# No judge sees: {json.dumps(unused_columns)}"] if unused_columns else []),
        "",
        "# VALUE: LABEL, as with --label. 1/0, true/false and yes/no need an entry.",
        format_section("labels", config.labels, "{1: pass, 0: fail}"),
        "",
        "# The encoding of text files without a byte-order mark, if it is not UTF-8.",
        format_section("encoding", config.encoding, "cp1252"),
    ]
    return "\n".join(lines) + "\n"
