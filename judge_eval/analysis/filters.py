"""Exclude labelled examples that would bias a metric, and report the exclusions in `notes`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from judge_core.datasets.golden import GoldenSource, list_sources
from judge_core.datasets.splits import select_holdout_candidates
from judge_core.errors import InputError
from judge_core.filesystem import hash_file
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Example, Item
from judge_serve.judges.base import Judge
from judge_serve.judges.column import ColumnJudge
from judge_serve.judges.ensemble import collect_training_hashes
from judge_serve.judges.recorded import RecordedJudge

TEACHER_COLUMN = "teacher"
"""Holds `MODEL HASH`: the judge, rubric version and feedback mode that labelled a row."""


def is_recording_of(judge: Judge, labels: GoldenSource, examples: Sequence[Example]) -> bool:
    """Return whether `judge` is a copy of a file in `labels`, or of the `examples` read from it."""
    if not isinstance(judge, RecordedJudge):
        return False
    paths = [Path(source) for source in list_sources(labels) if isinstance(source, str | Path)]
    file_hashes = [hash_file(path) for path in paths if path.is_file()]
    return judge.identity["sha256"] in file_hashes or judge.is_copy_of(examples)


def validate_verdict_column(
    judge: Judge, examples: Sequence[Example], columns: Mapping[str, str] | None
) -> None:
    """Raise InputError if `judge` is the column that `columns` selects as the gold label.

    A label column that is detected by name is not in `Item.extra`, so no judge can read it.
    """
    if not (columns and isinstance(judge, ColumnJudge)):
        return
    for name in {example.item.rubric.name for example in examples}:
        if judge.get_selector(name) in map(columns.get, (name, "label", "labels")):
            raise InputError(
                f"{judge.spec} is the column of the gold labels, so they would be compared with "
                "themselves. Name the column of the judge's verdicts."
            )


def validate_independent_labels(
    judge: Judge,
    labels: GoldenSource,
    examples: Sequence[Example],
    columns: Mapping[str, str] | None,
) -> None:
    """Raise InputError if the verdicts of `judge` are the labels of `examples`.

    `examples` were read from `labels` with the mapping `columns`.
    """
    validate_verdict_column(judge, examples, columns)
    if is_recording_of(judge, labels, examples):
        raise InputError(
            f"{judge.identity['file']} has the same content as the labelled rows, so its labels "
            "would be compared with themselves. Pass the judge's verdicts without the rows' "
            "texts, or column:NAME."
        )


def is_teacher_of(judge: Judge, examples: list[Example]) -> bool:
    """Return whether the model of `judge` wrote the label of any of `examples`."""
    tags = {
        str(row.item.extra.get(TEACHER_COLUMN)) for row in examples if row.label_source == "model"
    }
    return any(tag.rpartition(" ")[0] == judge.identity.get("model") for tag in tags)


def is_seen_by_judge(item: Item, training_hashes: TrainingDataHashes) -> bool:
    """Return whether `item` is a few-shot example or its input is in `training_hashes`."""
    if item.is_few_shot_example:
        return True
    return bool(training_hashes.inputs) and training_hashes.has_input(item)


def exclude_seen_examples(examples: list[Example], judge: Judge, notes: list[str]) -> list[Example]:
    """Return `examples` without the training inputs and few-shot examples of `judge`."""
    training_hashes = collect_training_hashes(judge)
    unseen = [
        example for example in examples if not is_seen_by_judge(example.item, training_hashes)
    ]
    if not unseen:
        raise InputError(
            "The judge, or one of its members, was fitted on or is shown every labelled row. "
            "Label rows on inputs that it was not trained on, with your labels or a teacher's. "
            "A cross-fitted judge was trained on its whole golden set; `judge fit --folds 0` "
            "holds out a quarter."
        )
    reason = "the judge was fitted on their inputs, or they are few-shot examples"
    note_model_labels(note_excluded_examples(examples, unseen, reason, notes), notes)
    return unseen


def exclude_targeted_examples(examples: list[Example], notes: list[str]) -> list[Example]:
    """Return `examples` without targeted rows, and without model labels if human labels exist."""
    reason = "`judge review` did not select them at random, or a model labelled them"
    return note_excluded_examples(examples, select_holdout_candidates(examples), reason, notes)


def note_excluded_examples(
    examples: list[Example], retained: list[Example], reason: str, notes: list[str]
) -> list[Example]:
    """Return `retained`, and append to `notes` how many `examples` were excluded for `reason`."""
    if not retained:
        raise InputError(
            "Only targeted rows are labelled, and they would bias the result. "
            "Label the rows of the sheet whose picked_as is `random`."
        )
    if excluded_count := len(examples) - len(retained):
        notes.append(
            f"{excluded_count:,} of {len(examples):,} labelled rows are excluded: {reason}."
        )
    return retained


def note_model_labels(examples: list[Example], notes: list[str]) -> None:
    """Append to `notes` how many `examples` a model labelled, if any."""
    if count := sum(example.label_source == "model" for example in examples):
        notes.append(
            f"{count:,} of {len(examples):,} labels are model-labelled, so the metrics measure "
            "agreement with that model, not with human raters."
        )
