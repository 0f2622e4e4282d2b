"""Export of a golden set to another file type or another tool's format."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from judge_core.datasets import TableSource, read_examples, write_table
from judge_core.datasets.formats.base import UnsupportedExampleError
from judge_core.datasets.formats.pandalm import to_pandalm_row
from judge_core.datasets.formats.prometheus import to_prometheus_row
from judge_core.datasets.values import Row
from judge_core.datasets.writer import WRITABLE_SUFFIXES
from judge_core.errors import InputError
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example
from judge_core.schema.rubric import RubricSource, load_rubrics
from judge_train.data.critique_text import normalize_response_names, strip_stated_verdict
from judge_train.data.output import WriteSummary, to_canonical_row

TABLE_FORMATS = [suffix.removeprefix(".") for suffix in WRITABLE_SUFFIXES]


def export_data(
    golden: TableSource,
    out: str | Path,
    rubrics: RubricSource = None,
    *,
    format: str | None = None,
    rubric: str | None = None,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
) -> WriteSummary:
    """Write the labelled rows of `golden`, and count those that `format` cannot represent.

    Args:
        golden: The golden set.
        out: The output file, whose extension sets the file type.
        rubrics: A rubric file or mapping.
        format: "prometheus" or "pandalm". By default, canonical golden rows.
        rubric: Export only the rows under this rubric.
        columns: See `ReadOptions`.
        label_map: See `ReadOptions`.
        encoding: See `ReadOptions`.
        skip_invalid: See `ReadOptions`.
        overwrite: Replace `out` if it exists and is not an input.
    """
    out, loaded_rubrics = Path(out), load_rubrics(rubrics)
    if format not in (None, *_CONVERTERS, *TABLE_FORMATS):
        formats = ", ".join([*_CONVERTERS, *TABLE_FORMATS])
        raise InputError(f"--format must be one of {formats}, got {format!r}.")
    extensions = [format] if format and format in TABLE_FORMATS else TABLE_FORMATS
    if out.suffix.lower().removeprefix(".") not in extensions:
        raise InputError(f"{out} must end in .{' or .'.join(extensions)}.")
    validate_output_paths([out], [golden, rubrics], overwrite=overwrite)

    examples = read_examples(
        golden,
        loaded_rubrics,
        columns=columns,
        label_map=label_map,
        encoding=encoding,
        skip_invalid=skip_invalid,
    )
    names = dict.fromkeys(example.item.rubric.name for example in examples)
    if rubric is not None and rubric not in names:
        raise InputError(f"No row has the rubric {rubric!r}. Use one of: {', '.join(names)}.")
    convert = _CONVERTERS.get(
        format or "", lambda example: to_canonical_row(example, loaded_rubrics)
    )
    summary, rows = WriteSummary(out), []
    for example in examples:
        if rubric in (None, example.item.rubric.name):
            try:
                rows.append(convert(example))
            except UnsupportedExampleError as error:
                summary.outcomes[f"left out: {error}"] += 1
    if not rows:
        reasons = "; ".join(summary.outcomes)
        raise InputError(f"No row fits --format {format} ({reasons}). Choose another format.")
    if format == "pandalm":
        rows = [{"idx": index, **row} for index, row in enumerate(rows)]
    write_table(out, rows)
    summary.rows = len(rows)
    return summary


def _convert_to_prometheus(example: Example) -> Row:
    feedback = strip_stated_verdict(example.feedback or "")
    if example.item.rubric.is_pairwise:
        feedback = normalize_response_names(feedback)
    return to_prometheus_row(replace(example, feedback=feedback))


_CONVERTERS: dict[str, Callable[[Example], Row]] = {
    "prometheus": _convert_to_prometheus,
    "pandalm": to_pandalm_row,
}
