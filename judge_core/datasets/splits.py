"""Stratified splits by group, so that rows with the same prompt stay in one split."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from judge_core.filesystem import hash_json
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Example, Item

Split = tuple[list[Example], list[Example]]
"""The training examples and the held-out examples."""

TEST_FRACTION = 0.25
SELECTION_REASON_COLUMN = "picked_as"
"""The column of an annotation sheet that records why each row was selected."""
TARGETED_REASONS = ("mislabelled", "inconsistent", "unsure", "diverse")


def is_targeted(item: Item) -> bool:
    """Return whether `item` was selected other than at random, which would bias an estimate."""
    return str(item.extra.get(SELECTION_REASON_COLUMN)).strip().lower() in TARGETED_REASONS


def select_holdout_candidates(examples: Sequence[Example]) -> list[Example]:
    """Return the untargeted `examples`: the human-labelled ones if there are any, else all."""
    untargeted = [example for example in examples if not is_targeted(example.item)]
    return [example for example in untargeted if example.label_source == "human"] or untargeted


def split_groups(
    examples: Sequence[Example], holdout_fraction: float, seed: int = 0, min_holdout_groups: int = 1
) -> Split:
    """Hold out about `holdout_fraction` of the groups, and `min_holdout_groups` if possible."""
    strata = _stratify_groups(examples, seed)
    min_fraction = min_holdout_groups / max(min_holdout_groups + 1, sum(map(len, strata)))
    fraction = max(holdout_fraction, min_fraction)
    holdout_groups: list[str] = []
    cumulative_count = 0
    for groups in strata:
        cumulative_count += len(groups)
        holdout_groups += groups[: round(cumulative_count * fraction) - len(holdout_groups)]
    return _hold_out_groups(examples, set(holdout_groups))


def split_train_test(examples: Sequence[Example]) -> Split:
    """Return the split that `fit` makes without a test file. No setting affects it."""
    return split_groups(examples, TEST_FRACTION)


def split_k_folds(examples: Sequence[Example], count: int, seed: int = 0) -> list[Split]:
    """Return `count` splits in which every group is held out exactly once."""
    groups = [group for stratum in _stratify_groups(examples, seed) for group in stratum]
    return [_hold_out_groups(examples, set(groups[index::count])) for index in range(count)]


def split_with_test_set(examples: Sequence[Example], test: Sequence[Example]) -> Split:
    """Return `examples` without those that leak `test`, and the usable rows of `test`."""
    holdout = select_holdout_candidates(test)
    return _remove_leaks(examples, holdout), holdout


def _hold_out_groups(examples: Sequence[Example], groups: set[str]) -> Split:
    holdout = [e for e in select_holdout_candidates(examples) if e.item.group in groups]
    return [e for e in _remove_leaks(examples, holdout) if e.item.group not in groups], holdout


def _remove_leaks(examples: Sequence[Example], holdout: Sequence[Example]) -> list[Example]:
    """Drop copies of `holdout` rows, and model-labelled or targeted rows with their inputs."""
    hashes = TrainingDataHashes.from_items([example.item for example in holdout])
    candidate_ids = set(map(id, select_holdout_candidates(examples)))
    return [
        example
        for example in examples
        if not (hashes.has_row if id(example) in candidate_ids else hashes.has_input)(example.item)
    ]


def _stratify_groups(examples: Sequence[Example], seed: int) -> list[list[str]]:
    """Partition the groups by their rarest class, so that rare failures reach every split.

    A hash orders the groups within a stratum, so adding rows moves few groups across a split.
    """
    classes = [(e.item.group, _get_class_name(e)) for e in select_holdout_candidates(examples)]
    class_counts = Counter(name for _, name in classes)
    rarest_class: dict[str, tuple[int, str]] = {}
    for group, name in classes:
        rank = (class_counts[name], name)
        rarest_class[group] = min(rank, rarest_class.get(group, rank))
    strata = defaultdict(list)
    for group in sorted(rarest_class, key=lambda group: hash_json([seed, group])):
        strata[rarest_class[group]].append(group)
    return [strata[rank] for rank in sorted(strata)]


def _get_class_name(example: Example) -> str:
    label = example.gold_label
    return f"{example.item.rubric.name}/{round(label) if isinstance(label, float) else label}"
