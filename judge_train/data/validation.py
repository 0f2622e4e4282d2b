"""Validation of a golden set, which reports all problems at once."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from judge_core.datasets import ReadOptions, TableSource
from judge_core.datasets.golden import GoldenSource, scan_golden
from judge_core.errors import InputError
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Example
from judge_core.schema.rubric import RubricSource, load_rubrics
from judge_eval.metrics.partitions import PartitionSet, RubricPartition
from judge_train.config import load_config
from judge_train.data import checks
from judge_train.data.check_result import DataCheckResult
from judge_train.data.lengths import check_lengths
from judge_train.data.profile import profile_rubric
from judge_train.data.splits import split_dataset

MAX_PROFILED_RUBRICS = 20
SPLIT_CHECK_MAX_GROUPS = 100
"""A set with at least this many groups can always be split, so the split is not tried."""
MIN_RATER_ALPHA = 0.4
MAX_LENGTH_BASELINE = 0.4


def check_examples(examples: Sequence[Example], test: Sequence[Example] = ()) -> DataCheckResult:
    """Run the checks that precede a fit on `examples` and `test`. They need no model."""
    if not examples:
        return DataCheckResult(["No training row is left. Add rows that are not worked examples."])
    return _run_checks(examples, test, PartitionSet(examples, {}).by_key)


def check_data(
    golden: GoldenSource,
    rubrics: RubricSource = None,
    *,
    test: TableSource | None = None,
    base: str | Path | None = None,
    max_tokens: int | None = None,
    shorten: bool = False,
    **read_options: Unpack[ReadOptions],
) -> DataCheckResult:
    """Profile and validate a golden set. Invalid rows are reported as problems, not raised.

    Args:
        golden: The labelled rows, their file, or a list of files in which a later label wins.
        rubrics: The rubrics that the rows name.
        test: A test set, to check for leakage.
        base: The model or fitted judge whose tokenizer counts the prompt tokens.
        max_tokens: The maximum prompt length.
        shorten: Whether longer prompts will be truncated.
        **read_options: How to read `golden` and `test`.
    """
    loaded_rubrics = load_rubrics(rubrics)
    scans = [
        scan_golden(source, loaded_rubrics, **read_options)
        for source in ([golden] if test is None else [golden, test])
    ]
    read_errors = [error for scan in scans for error in scan.errors]
    examples = scans[0].examples
    test_examples = [] if test is None else scans[1].examples
    if not examples:
        return DataCheckResult(read_errors or check_examples(examples).problems)

    partitions = PartitionSet(examples, {}).by_key
    result = _run_checks(examples, test_examples, partitions)
    result.problems[:0] = read_errors
    group_count = len({example.item.group for example in examples})
    # The split drops leaked rows, and would then report too few groups instead of the leak.
    if (
        group_count < SPLIT_CHECK_MAX_GROUPS
        and not read_errors
        and not any(checks.check_leakage(examples, test_examples))
    ):
        try:
            split_dataset(
                examples,
                test_examples or None,
                0,
                TrainingDataHashes(),
                load_config(None),
                is_dry_run=True,
            )
        except InputError as error:
            result.problems.append(str(error))
    lengths = check_lengths(
        examples + test_examples, str(base) if base else None, max_tokens, shorten
    )
    result.problems += lengths.problems
    result.warnings += lengths.warnings

    test_partitions = PartitionSet(test_examples, {}).by_key if test_examples else {}
    largest_first = sorted(partitions, key=lambda name: -len(partitions[name].examples))
    profiled_names = set(largest_first[:MAX_PROFILED_RUBRICS])
    profiles = {
        name: profile_rubric(partition, test_partitions.get(name))
        for name, partition in partitions.items()
        if name in profiled_names
    }
    for name, profile in profiles.items():
        result.warnings += _check_profile(name, profile)
    result.statistics = {
        "rows": len(examples),
        "groups": group_count,
        "test_rows": len(test_examples),
        "unlabelled": scans[0].unlabelled_count,
        "model_labelled": sum(example.label_source == "model" for example in examples),
        "with_feedback": sum(bool(example.feedback) for example in examples),
        **result.statistics,
        "tokens": lengths.statistics,
        "rubrics": profiles,
        "smaller_rubrics": len(partitions) - len(profiles),
    }
    return result


def _run_checks(
    examples: Sequence[Example], test: Sequence[Example], partitions: Mapping[str, RubricPartition]
) -> DataCheckResult:
    duplicates, conflicts = checks.find_duplicates(examples)
    result = DataCheckResult(
        warnings=list(checks.check_duplicates(duplicates, conflicts)),
        statistics={"duplicates": len(duplicates), "contradictions": len(conflicts)},
    )
    for name, partition in partitions.items():
        result.problems += checks.check_single_label(name, partition)
        result.warnings += checks.check_label_balance(name, partition)
    result.problems += checks.check_leakage(examples, test)
    return result


def _check_profile(name: str, profile: Mapping[str, Any]) -> Iterator[str]:
    alpha, baseline, metric = profile["rater_alpha"], profile["length_alone"], profile["metric"]
    if alpha and alpha["value"] is not None and alpha["value"] < MIN_RATER_ALPHA:
        yield (
            f"Rubric {name!r}: inter-rater agreement is low (alpha {alpha['value']:.2f}), which "
            "limits any judge's agreement. Review the disputed rows and clarify `criteria`."
        )
    excludes_zero = baseline["low"] is not None and baseline["low"] * baseline["high"] > 0
    if (
        metric in ("kappa", "spearman")
        and excludes_zero
        and abs(baseline["value"]) >= MAX_LENGTH_BASELINE
    ):
        yield (
            f"Rubric {name!r}: the length baseline predicts the label ({metric} "
            f"{baseline['value']:.2f}), so a judge may learn only length. Add counterexamples."
        )
