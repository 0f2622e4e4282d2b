"""Uncertainty sampling: rank rows by a judge's margin, inconsistency and label disagreement."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest

from judge_core.errors import InputError
from judge_core.schema.item import Example, Item
from judge_core.schema.verdict import Verdict
from judge_eval.analysis import judge_allowing_missing, note_failures
from judge_eval.scale import LabelScale
from judge_serve.judges.base import Judge

UNCERTAINTY_REASONS = ("mislabelled", "inconsistent", "unsure")
MAX_MARGIN = 0.8
"""A row is unsure if its top two label probabilities differ by less than this."""
MIN_DISAGREEMENT = 0.5
"""A label is suspect from this distance to the verdict, in probability or fraction of the scale."""
Candidates = list[tuple[float, Item]]
"""Items with their priority."""


def find_uncertain_items(
    judge: Judge, items: list[Item], notes: list[str]
) -> dict[str, Candidates]:
    """Judge `items` and return the `inconsistent` and the `unsure` candidates."""
    verdicts = judge.judge_all(items)
    note_failures(verdicts, notes)
    inconsistent, unsure, label_only = [], [], []
    for item, verdict in zip(items, verdicts, strict=True):
        if verdict.label is None:
            continue
        margin = _compute_margin(verdict)
        if _has_order_disagreement(verdict):
            inconsistent.append((-margin, item))
        if margin < MAX_MARGIN:
            unsure.append((-margin, item))
        if not (verdict.probs or verdict.orders):
            label_only.append((item, verdict.label))
    # Without probabilities or two orders, only a second sample can show uncertainty.
    if label_only and judge.accepts_new_items:
        repeats = judge.judge_all([item for item, _ in label_only], sample=1)
        inconsistent += [
            (-1.0, item)
            for (item, label), repeat in zip(label_only, repeats, strict=True)
            if repeat.label not in (None, label)
        ]
    return {"inconsistent": inconsistent, "unsure": unsure}


def find_label_errors(judge: Judge, examples: Sequence[Example], notes: list[str]) -> Candidates:
    """Return the `examples` whose gold label `judge` strongly disagrees with."""
    try:
        verdicts = judge_allowing_missing(judge, [example.item for example in examples])
    except InputError as error:
        if judge.accepts_new_items:
            raise
        # The verdicts were recorded on the pool, whose ids may collide with those of the labels.
        notes.append(f"The labels were not checked: {error}")
        return []
    note_failures(verdicts, notes)
    return [
        (disagreement, example.item)
        for example, verdict in zip(examples, verdicts, strict=True)
        if (disagreement := _compute_disagreement(example, verdict)) > 0
    ]


def select_round_robin(
    candidates: Mapping[str, Candidates], count: int, excluded_keys: set[tuple[str, str]]
) -> list[tuple[Item, str]]:
    """Return up to `count` (item, reason) pairs, alternating between the reasons.

    Within a reason, every group contributes its best item before any contributes a second.
    """
    queues = []
    for reason in UNCERTAINTY_REASONS:
        group_counts: Counter[str] = Counter()
        ranked = []
        for _, item in sorted(candidates[reason], key=lambda candidate: -candidate[0]):
            group_counts[item.group] += 1
            ranked.append((group_counts[item.group], item))
        queues.append([(item, reason) for _, item in sorted(ranked, key=lambda entry: entry[0])])
    selections: dict[tuple[str, str], tuple[Item, str]] = {}
    for item, reason in filter(None, chain.from_iterable(zip_longest(*queues))):
        if len(selections) < count and item.key not in excluded_keys:
            selections.setdefault(item.key, (item, reason))
    return list(selections.values())


def _compute_margin(verdict: Verdict) -> float:
    *_, second, first = sorted([0, *(verdict.probs or {"": 1.0}).values()])
    return first - second


def _has_order_disagreement(verdict: Verdict) -> bool:
    return len(set((verdict.orders or {}).values()) - {None}) > 1


def _compute_disagreement(example: Example, verdict: Verdict) -> float:
    """Return the priority of relabelling `example`; 0 if `verdict` does not contradict it."""
    rubric, gold_label = example.item.rubric, example.gold_label
    if verdict.label is None or gold_label in (None, verdict.label):
        return 0
    if rubric.kind == "score":
        (score,) = LabelScale(rubric).encode_verdicts([verdict])
        distance = abs(score - gold_label) / (rubric.scale[1] - rubric.scale[0])
        return distance if distance >= MIN_DISAGREEMENT else 0
    margin = (verdict.confidence or 1) - (verdict.probs or {}).get(str(gold_label), 0)
    if margin < MIN_DISAGREEMENT or _has_order_disagreement(verdict):
        return 0
    # A label with dissenting votes is more likely to be wrong than a unanimous one.
    votes = list(example.labels.values())
    return margin + (votes.count(verdict.label) / len(votes) if votes else 0)
