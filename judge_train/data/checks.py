"""Checks of a golden set: label balance, duplicates and train/test leakage."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from judge_core.datasets.splits import select_holdout_candidates
from judge_core.formatting import format_count
from judge_core.schema.item import Example
from judge_core.schema.rubric import SWAPPED_LABELS, Label
from judge_eval.metrics.partitions import RubricPartition

MAX_REPORTED_LOCATIONS = 3
MAX_REPORTED_LABELS = 10
MIN_ROWS_PER_LABEL = 10
MAX_SIDE_WIN_RATE = 0.9

type DuplicateSets = list[list[Example]]


def check_single_label(name: str, partition: RubricPartition) -> Iterator[str]:
    """Yield an error if all rows of the rubric `name` have the same label."""
    examples = partition.examples
    labels = {vote for example in examples for vote in example.votes}
    # Pairs are trained in both orders, so a win for A is also a win for B.
    if len(labels) == 1 and (partition.evaluation_set.kind != "pairwise" or labels == {"tie"}):
        yield (
            f"{examples[0].location}: every row of rubric {name!r} "
            f"({format_count(len(examples), 'row')}) has the label {labels.pop()!r}, so a judge "
            "would always predict it. Add rows with another label."
        )


def check_label_balance(name: str, partition: RubricPartition) -> Iterator[str]:
    """Yield warnings about tied votes, rare labels and one-sided pairs of the rubric `name`."""
    evaluation_set = partition.evaluation_set
    counts = Counter(example.gold_label for example in partition.examples)
    if no_majority_count := counts.pop(None, 0):
        first = next(example for example in partition.examples if example.gold_label is None)
        yield (
            f"{first.location}: the raters have no majority "
            f"({format_count(no_majority_count, 'such row')} of rubric {name!r}). They are trained "
            "on but not scored. Set their `label` column."
        )
    if evaluation_set.kind == "pairwise":
        side, win_count = max(("A", "B"), key=counts.__getitem__), counts["A"] + counts["B"]
        if win_count >= MIN_ROWS_PER_LABEL and counts[side] >= MAX_SIDE_WIN_RATE * win_count:
            yield (
                f"Rubric {name!r}: {side} wins {counts[side]:,} of {win_count:,} pairs, which "
                "makes kappa uninformative. Swap the responses and the label in half of the rows."
            )
        return
    rare_labels = [label for label in evaluation_set.labels if counts[label] < MIN_ROWS_PER_LABEL]
    if rare_labels and len(counts) > 1 and not evaluation_set.is_score:
        summary = ", ".join(
            f"{label!r} ({counts[label]})" for label in rare_labels[:MAX_REPORTED_LABELS]
        )
        yield (
            f"Rubric {name!r} has few rows labelled {summary}. "
            f"Add rows until each label has at least {MIN_ROWS_PER_LABEL}."
        )


def find_duplicates(examples: Sequence[Example]) -> tuple[DuplicateSets, DuplicateSets]:
    """Return the sets of rows with equal content: those with one label, and those with several."""
    first_by_key: dict[Hashable, Example] = {}
    rows_by_key: dict[Hashable, list[Example]] = {}
    for example in examples:
        item = example.item
        texts = item.input, item.context, item.reference, item.variables
        key = item.rubric.name, *texts, *sorted(item.responses)
        if (first := first_by_key.setdefault(key, example)) is not example:
            rows_by_key.setdefault(key, [first]).append(example)
    duplicates: DuplicateSets = []
    conflicts: DuplicateSets = []
    for rows in rows_by_key.values():
        labels = {_get_order_independent_label(row) for row in rows} - {None}
        (conflicts if len(labels) > 1 else duplicates).append(rows)
    return duplicates, conflicts


def check_duplicates(duplicates: DuplicateSets, conflicts: DuplicateSets) -> Iterator[str]:
    """Yield warnings about the result of `find_duplicates`."""
    if duplicates:
        yield (
            f"{_format_locations(duplicates[0])}: the same item more than once "
            f"({format_count(len(duplicates), 'such item')}). Each copy is counted; remove "
            "unintended copies."
        )
    if conflicts:
        yield (
            f"{_format_locations(conflicts[0])}: the same item with different labels "
            f"({format_count(len(conflicts), 'such item')}). Keep one label for each item, or name "
            "the raters with --column rater=COLUMN."
        )
    cross_group = [
        rows for rows in duplicates + conflicts if len({row.item.group for row in rows}) > 1
    ]
    if cross_group:
        yield (
            f"{_format_locations(cross_group[0])}: the same item is in different groups "
            f"({format_count(len(cross_group), 'such item')}), so a copy of a held-out row is "
            "excluded from training. Give the copies the same `group`."
        )


def check_leakage(examples: Sequence[Example], test: Sequence[Example]) -> Iterator[str]:
    """Yield an error if rows of `test` share an input or a group with rows of `examples`."""
    if not test:
        return
    # The split itself drops training-only rows (a teacher's, a review's) on test inputs.
    candidate_ids = {id(example) for example in select_holdout_candidates(examples)}
    test = select_holdout_candidates(test)
    train_keys, test_keys = ([row.item.input_hash for row in rows] for rows in (examples, test))
    test_inputs = set(test_keys)
    train_indices = [
        index
        for index, row in enumerate(examples)
        if id(row) in candidate_ids or train_keys[index] not in test_inputs
    ]
    if len({*train_keys, *test_keys}) == 1:
        # All rows have the same input, so only the responses distinguish them.
        train_keys, test_keys = ([row.item.row_hash for row in rows] for rows in (examples, test))
    by_input = {train_keys[index]: examples[index] for index in reversed(train_indices)}
    by_group = {examples[index].item.group: examples[index] for index in reversed(train_indices)}

    same_input, same_group = [], []
    for row, key in zip(test, test_keys, strict=True):
        if key in by_input:
            same_input.append((row, by_input[key]))
        elif row.item.group in by_group:
            same_group.append((row, by_group[row.item.group]))
    for field_name, overlaps, extra_remedy in (
        ("input", same_input, ""),
        ("group", same_group, " If the files only reuse the same group ids, rename the groups."),
    ):
        if overlaps:
            test_row, train_row = overlaps[0]
            yield (
                f"{test_row.location}: this test row has the same {field_name} as "
                f"{train_row.location} ({len(overlaps):,} of {len(test):,} test rows overlap), "
                f"which would inflate the test metrics. Keep each {field_name} in one file only, "
                f"or remove --test to split the set by group.{extra_remedy}"
            )


def _get_order_independent_label(example: Example) -> Label | float | None:
    responses, label = example.item.responses, example.gold_label
    return SWAPPED_LABELS[label] if responses[0] > responses[-1] else label


def _format_locations(rows: Sequence[Example]) -> str:
    first, *others = (row.location or row.item.id for row in rows[:MAX_REPORTED_LOCATIONS])
    filename = first.rpartition(" row ")[0]
    return ", ".join([first, *(location.removeprefix(filename).strip() for location in others)])
