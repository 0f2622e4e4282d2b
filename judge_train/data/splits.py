"""Split a golden set into training, calibration and test rows."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from judge_core.datasets import splits
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Example
from judge_train.config import FitConfig
from judge_train.data.augmentation import derive_pairs, drop_references
from judge_train.data.label_correction import correct_teacher_labels

logger = logging.getLogger(__name__)

MIN_GROUPS = {"train": 4, "calibration": 2, "test": 2}
# A larger calibration split adds evaluation time and little precision.
MAX_CALIBRATION_ROWS = 800


@dataclass(frozen=True)
class DatasetSplits:
    """The rows of one fold, or of the final judge. No group is in two splits."""

    train: list[Example]
    calibration: list[Example]
    """The validation split, which selects the checkpoint and the method and fits calibration."""
    test: list[Example]

    @property
    def sizes(self) -> dict[str, int]:
        """The row count of each split, by name."""
        return {name: len(rows) for name, rows in vars(self).items()}


def split_dataset(
    examples: list[Example],
    test: list[Example] | None,
    folds: int,
    seen: TrainingDataHashes,
    config: FitConfig,
    *,
    is_dry_run: bool = False,
) -> list[DatasetSplits]:
    """Return the splits of each cross-validation fold, followed by those of the final judge.

    Args:
        examples: The golden set.
        test: A separate test set, or None to take test rows from `examples`.
        folds: The number of folds, or 0 for a single split.
        seen: The rows that the starting judge was trained on. Their groups are never held out.
        config: Supplies `calibration_share`, `seed` and the augmentation settings.
        is_dry_run: Whether the caller only tests that a split exists, so that nothing is logged.
    """
    seen_groups = {example.item.group for example in examples if seen.has_input(example.item)}
    seen_rows = [example for example in examples if example.item.group in seen_groups]
    new_rows = [example for example in examples if example.item.group not in seen_groups]
    if test is not None:
        if leaked := [example for example in test if seen.has_input(example.item)]:
            raise InputError(
                f"{leaked[0].location}: the --base judge has trained on this input "
                f"({format_count(len(leaked), 'such test row')}). Remove these rows from --test."
            )
        outer_splits = [splits.split_with_test_set(new_rows, test)]
    elif folds:
        outer_splits = [*splits.split_k_folds(new_rows, folds), (new_rows, [])]
    else:
        outer_splits = [splits.split_train_test(new_rows)]

    all_splits = []
    for rows, test_rows in outer_splits:
        candidate_count = max(1, len(splits.select_holdout_candidates(rows)))
        fraction = min(config.calibration_share, MAX_CALIBRATION_ROWS / candidate_count)
        train, calibration = splits.split_groups(
            rows, fraction, config.seed + 1, min_holdout_groups=2
        )
        all_splits.append(DatasetSplits(seen_rows + train, calibration, test_rows))
    for fold in all_splits[:-1] if folds else all_splits:
        _validate_group_counts(fold, _count_groups(new_rows))
    dropped_count = len(examples) + len(test or ()) - sum(all_splits[-1].sizes.values())
    if dropped_count and not is_dry_run:
        logger.warning(
            f"Excluding {format_count(dropped_count, 'row')} to prevent leakage: duplicates of "
            "held-out rows, and rows on held-out inputs that a model labelled or `judge review` "
            "selected."
        )
    return [_augment_splits(fold, config) for fold in all_splits]


def _count_groups(examples: Sequence[Example]) -> int:
    return len({example.item.group for example in examples})


def _validate_group_counts(fold: DatasetSplits, total_count: int) -> None:
    for name, rows in vars(fold).items():
        if (count := _count_groups(rows)) < MIN_GROUPS[name]:
            location = [*fold.train, *fold.calibration, *fold.test][0].location
            raise InputError(
                f"{location.rpartition(',')[0] or 'The golden set'}: too few groups to split. "
                f"{format_count(total_count, 'usable group')} would leave {count} for {name}, "
                f"which needs {MIN_GROUPS[name]}. Rows with the same input form one group, so "
                "label more inputs, or add a `group` column if the rows are independent."
            )


def _augment_splits(fold: DatasetSplits, config: FitConfig) -> DatasetSplits:
    train, calibration = correct_teacher_labels(fold.train), fold.calibration
    if config.derive_pairs:
        train = train + derive_pairs(train, config.seed)
        calibration = calibration + derive_pairs(calibration, config.seed)
    train = drop_references(train, config.reference_dropout, config.seed)
    return DatasetSplits(train, calibration, fold.test)
