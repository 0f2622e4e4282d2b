"""Build an annotation sheet from a random sample and targeted rows."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from judge_core.datasets import ReadOptions, TableSource, validate_table_suffix, write_table
from judge_core.datasets.golden import GoldenSource, read_golden
from judge_core.datasets.splits import split_train_test
from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import RubricSource, load_rubrics
from judge_eval.analysis import (
    AnalysisResult,
    JudgeSource,
    group_by_rubric,
    read_partially_labelled,
    use_judge,
)
from judge_eval.display import print_table, print_text
from judge_eval.labeling.annotation_sheet import (
    RANDOM_REASON,
    build_sheet_rows,
    is_randomly_sampled,
)
from judge_eval.labeling.diversity import select_diverse_items
from judge_eval.labeling.uncertainty import (
    UNCERTAINTY_REASONS,
    find_label_errors,
    find_uncertain_items,
    select_round_robin,
)
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import collect_training_hashes

DIVERSITY_REASON = "diverse"


@dataclass(kw_only=True)
class Review(AnalysisResult):
    """A summary of the annotation sheet that `review` wrote."""

    sheet: str
    """The path of the sheet."""
    picked: dict[str, int]
    """The number of rows per selection reason."""
    pool: int
    """The number of rows in the pool."""
    judged: int
    """The number of rows that the judge scored."""

    def show(self) -> None:
        print_text(
            f"Wrote {format_count(sum(self.picked.values()), 'row')} to {self.sheet}.", "bold"
        )
        print_table(("Picked as", "Rows"), self.picked.items())
        print_text(f"The pool has {format_count(self.pool, 'row')}, with {self.judged:,} judged.")
        print_text(
            "Fill in `label`, and `feedback` if you can, from the top down. Then pass the sheet to "
            "`judge fit`, or to `judge estimate`, which uses only the random rows."
        )
        super().show()


def review(
    judge: JudgeSource | None,
    pool: TableSource,
    out: str | Path,
    rubrics: RubricSource = None,
    *,
    labels: GoldenSource | None = None,
    rubric: str | None = None,
    random_rows: int = 100,
    targeted_rows: int = 50,
    scan: int = 2000,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    **options: Any,
) -> Review:
    """Write an annotation sheet.

    Args:
        judge: A judge, or a spec for `Judge.load`. With None, the targeted rows are selected for
            diversity instead of by the judge's uncertainty.
        pool: The rows to select from.
        out: The path of the new sheet: .xlsx, .csv or .jsonl.
        rubrics: Rubrics in addition to the judge's.
        labels: The rows labelled so far, which the judge checks for label errors. Defaults to the
            labelled rows of `pool`.
        rubric: Select only rows of the rubric with this name.
        random_rows: The size of the random sample.
        targeted_rows: The maximum number of targeted rows.
        scan: The maximum number of pool rows, and of labelled rows, to consider as targeted rows.
            Recorded verdicts are not sampled.
        seed: The seed of the random sample.
        columns: Maps fields to column names.
        label_map: Maps cell values to labels.
        encoding: The codec of text files. Defaults to UTF-8.
        skip_invalid: Write invalid rows to a file and continue.
        **options: Passed to `Judge.load`.
    """
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    if min(random_rows, targeted_rows, scan) < 0 or random_rows + targeted_rows == 0:
        raise InputError(
            "Row counts must be non-negative and select at least 1 row, got "
            f"{random_rows=}, {targeted_rows=}, {scan=}."
        )
    validate_output_paths([out], [judge, pool, labels, rubrics], overwrite=None)
    validate_table_suffix(out)
    notes: list[str] = []
    with ExitStack() as stack:
        rubrics = load_rubrics(rubrics)
        if judge is not None:
            judge, rubrics = stack.enter_context(use_judge(judge, rubrics, options))
            read_options["default_columns"] = judge.default_columns
        items, pool_examples = read_partially_labelled(pool, rubrics, **read_options)
        items = list(chain.from_iterable(group_by_rubric(items, rubric).values()))
        items = [item for item in items if item.rubric.kind != "rule"]
        if not items:
            raise InputError("These rows are judged by rules, which need no labels.")
        examples = list(pool_examples.values())
        if labels is not None or examples:
            source = examples if labels is None else labels
            examples = read_golden(source, rubrics, **read_options)

        # Only rows of earlier random samples are skipped; skipping others would bias this one.
        # The sample stays in random order, so every prefix of it is a random sample too.
        rng = random.Random(seed)
        earlier_sample = [example for example in examples if is_randomly_sampled(example.item)]
        remaining = _skip_labelled_items(rng.sample(items, len(items)), earlier_sample)
        sample = list(islice(remaining, random_rows))
        selections = [(item, RANDOM_REASON) for item in sample]
        unlabelled, judged_count = _skip_labelled_items(remaining, examples), 0
        if targeted_rows and judge is None:
            covered = sample + [example.item for example in examples[:scan]]
            diverse = select_diverse_items(list(islice(unlabelled, scan)), covered, targeted_rows)
            # Interleaved, so that a partly labelled sheet has rows of both kinds.
            pairs = zip_longest(selections, [(item, DIVERSITY_REASON) for item in diverse])
            selections = list(filter(None, chain.from_iterable(pairs)))
        elif targeted_rows and isinstance(judge, Judge):
            max_rows = scan if judge.accepts_new_items else None
            scanned = list(islice(unlabelled, max_rows))
            examples = _exclude_test_examples(examples, judge, notes)
            examples = [
                example for example in examples if rubric in (None, example.item.rubric.name)
            ]
            examples = rng.sample(examples, len(examples))[:max_rows]
            candidates = find_uncertain_items(judge, scanned, notes)
            candidates["mislabelled"] = find_label_errors(judge, examples, notes)
            selections += select_round_robin(
                candidates, targeted_rows, {item.key for item in sample}
            )
            judged_count = len(scanned) + len(examples)
    if not selections:
        raise InputError("No row qualifies as a targeted row. Set --random above 0.")
    if (targeted_count := len(selections) - len(sample)) < targeted_rows:
        notes.append(f"Targeted rows found: {targeted_count:,} of {targeted_rows:,} requested.")
    validate_output_paths([out], [], overwrite=None)  # It may have been created meanwhile.
    write_table(out, build_sheet_rows(selections, rubrics))
    counts = Counter(reason for _, reason in selections)
    reasons = (DIVERSITY_REASON,) if judge is None else UNCERTAINTY_REASONS
    return Review(
        sheet=str(out),
        picked={reason: counts[reason] for reason in (RANDOM_REASON, *reasons)},
        pool=len(items),
        judged=judged_count,
        notes=notes,
    )


def _skip_labelled_items(items: Iterable[Item], examples: list[Example]) -> Iterator[Item]:
    """Lazily yield the `items` that are not rows of `examples`, whatever their ids."""
    keys = {(example.item.row_hash, example.item.rubric.name) for example in examples}
    return (item for item in items if not (keys and (item.row_hash, item.rubric.name) in keys))


def _exclude_test_examples(
    examples: list[Example], judge: Judge, notes: list[str]
) -> list[Example]:
    """Exclude a fitted judge's test rows: relabelling only disputed ones inflates its metrics."""
    training_hashes = collect_training_hashes(judge)
    if not (training_hashes.inputs and examples):
        return examples
    train, test = split_train_test(examples)
    retained = train + [example for example in test if training_hashes.has_input(example.item)]
    if excluded_count := len(examples) - len(retained):
        notes.append(f"Did not check the labels of {format_count(excluded_count, 'test row')}.")
    return retained
