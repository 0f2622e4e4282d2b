"""Read the labelled sample of an estimate and match it to the rows of the run."""

from collections import defaultdict
from dataclasses import replace
from typing import Unpack

from judge_core.datasets import ReadOptions
from judge_core.datasets.golden import GoldenSource, list_sources, read_labelled_source
from judge_core.errors import InputError
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics
from judge_eval.analysis import exclude_targeted_examples, get_systems, note_excluded_examples
from judge_eval.labeling.annotation_sheet import select_random_sample


def read_sample(
    labels: GoldenSource, rubrics: Rubrics, notes: list[str], **read_options: Unpack[ReadOptions]
) -> list[Example]:
    """Return the randomly sampled rows of `labels`, even those that an earlier sheet targeted."""
    examples = [
        example
        for source in list_sources(labels)
        for example in read_labelled_source(source, rubrics, **read_options)
    ]
    reason = "they are not from the random sample of `judge review`"
    examples = note_excluded_examples(examples, select_random_sample(examples), reason, notes)
    examples = exclude_targeted_examples(examples, notes)
    latest = {(example.item.key, example.item.row_hash): example for example in examples}
    return list(latest.values())


def match_sample_to_run(
    sample: list[Example], run: list[Item], require_unique_ids: bool
) -> tuple[list[Example], set[Item]]:
    """Match labelled rows to the run by id or by content.

    Args:
        sample: The labelled rows, which need not repeat the run's ids, groups or systems.
        run: The rows of the run.
        require_unique_ids: Whether an id that names different content in the two is an error.

    Returns:
        `sample` with each matched item replaced by the run's, and the matched items of the run.
    """
    items_by_id = {item.id: item for item in run}
    items_by_content: dict[str, list[Item]] = defaultdict(list)
    examples, matched_items = [], set()
    for example in sample:
        item = example.item
        match = items_by_id.get(item.id)
        if match is None or not _is_same_row(item, match):
            if not items_by_content:  # Hashing a large run is slow, so the index is built lazily.
                for run_item in run:
                    items_by_content[run_item.content_hash].append(run_item)
            candidates = items_by_content[item.content_hash]
            match = next((other for other in candidates if _has_same_systems(item, other)), None)
            if match is None and require_unique_ids and item.id in items_by_id:
                raise InputError(
                    f"The id {item.id!r} names different text in the run and in the labelled rows, "
                    "so one recorded verdict cannot serve both. Pass the verdicts on the labelled "
                    "rows with --labelled-verdicts."
                )
        if match:
            matched_items.add(match)
        examples.append(replace(example, item=match or item))
    return examples, matched_items


def select_system_sample(system: str, sample: list[Example], notes: list[str]) -> list[Example]:
    """Return the rows of `sample` from `system`, or all rows if it has none."""
    if examples := [example for example in sample if system in get_systems(example.item)]:
        return examples
    notes.append(
        f"No labelled row is from {system}, so the judge's error rates on other systems are used."
    )
    return sample


def _has_same_systems(item: Item, other: Item) -> bool:
    """Compare systems where both are known: two systems can write the same response."""
    pairs = zip(get_systems(item), get_systems(other), strict=True)
    return all(None in pair or pair[0] == pair[1] for pair in pairs)


def _is_same_row(item: Item, other: Item) -> bool:
    is_swapped = item.responses != other.responses and item.responses == other.responses[::-1]
    return item.row_hash == other.row_hash and not is_swapped
