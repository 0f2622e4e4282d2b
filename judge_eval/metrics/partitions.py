"""Selection of the scorable rows, and their partitioning by rubric."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from judge_core.errors import InputError
from judge_core.filesystem import hash_json
from judge_core.schema.item import Example
from judge_core.schema.verdict import Verdict
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.bootstrap import Array, ClusterBootstrap
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.registry import Statistics, average_statistics

SMALL_RUBRIC_ROWS = 30
MAX_SMALL_RUBRICS = 8
"""With more small rubrics of one kind and scale than this, their rows are pooled."""


def select_scorable_examples(examples: Sequence[Example]) -> tuple[list[Example], dict[str, int]]:
    """Return the `examples` that a judge may be scored on, and the excluded counts by reason."""
    candidates = [example for example in examples if not example.item.is_few_shot_example]
    scorable = [example for example in candidates if example.label_source == "human"] or candidates
    if all(example.gold_label is None for example in scorable):
        raise InputError(
            "No row can be scored: each is a few-shot example of its rubric, or its raters have "
            "no majority. Add rows, or adjudicate some in a `label` column."
        )
    return scorable, {
        "worked_examples": len(examples) - len(candidates),
        "model_labelled": len(candidates) - len(scorable),
    }


def hash_examples(examples: Sequence[Example]) -> str:
    """Return an order-independent hash of the content and gold labels of `examples`."""
    return hash_json(sorted(f"{e.item.key}{e.item.content_hash}{e.gold_label}" for e in examples))


@dataclass(eq=False)
class RubricPartition:
    """The rows of one rubric, or of a pool of small rubrics. Mappings are by judge name."""

    examples: list[Example]
    evaluation_set: EvaluationSet
    verdicts: dict[str, list[Verdict]]
    predictions: dict[str, Predictions]
    comparable_masks: dict[str, Array]
    """For each fitted judge, the rows that it was not trained on."""

    def get_comparable_mask(self, *judge_names: str) -> Array:
        """Return the mask of the rows that none of `judge_names` was trained on."""
        mask = np.ones(len(self.examples), dtype=bool)
        for name in judge_names:
            mask &= self.comparable_masks.get(name, True)
        return mask

    def find_constant_label(self, judge_name: str) -> str | None:
        """Return the only label that `judge_name` predicts, unless it is always correct."""
        predictions = self.predictions[judge_name]
        rows = np.flatnonzero(self.evaluation_set.has_gold & predictions.is_answered)
        if len(rows) < 2 or np.ptp(predictions.value[rows]) > 1e-9:
            return None
        if self.evaluation_set.is_correct(predictions)[rows].all():
            return None
        return str(self.verdicts[judge_name][rows[0]].label)


class PartitionSet:
    """`examples` partitioned by rubric, joined with the verdicts in `judge_results`.

    Attributes:
        bootstrap: Weights shared by all partitions, so that their means keep groups intact.
        by_key: The partitions, by rubric name or pool key.
        means: The member keys of each mean over partitions of one kind.
    """

    def __init__(
        self, examples: Sequence[Example], judge_results: Mapping[str, JudgeResults]
    ) -> None:
        self.bootstrap = ClusterBootstrap([example.item.group for example in examples])
        verdict_indexes = {
            name: {verdict.key: verdict for verdict in results.verdicts}
            for name, results in judge_results.items()
        }
        self.by_key: dict[str, RubricPartition] = {}
        for key, rows in _partition_rows(examples).items():
            members = [examples[row] for row in rows]
            items = [example.item for example in members]
            bootstrap = self.bootstrap.take(np.array(rows))
            evaluation_set = EvaluationSet.from_examples(members, bootstrap)
            verdicts = {
                name: [
                    index.get(item.key) or Verdict.from_error(item, "no verdict") for item in items
                ]
                for name, index in verdict_indexes.items()
            }
            predictions = {
                name: evaluation_set.encode_verdicts(verdicts[name], results.fold_count)
                for name, results in judge_results.items()
            }
            masks = {
                name: np.array([not results.training_hashes.has_row(item) for item in items])
                for name, results in judge_results.items()
                if results.training_hashes
            }
            self.by_key[key] = RubricPartition(
                members, evaluation_set, verdicts, predictions, masks
            )
        self.means = _group_keys_by_kind(self.by_key)

    def sample_statistics(
        self, sample: Callable[[RubricPartition], Statistics | None]
    ) -> dict[str, Statistics]:
        """Apply `sample` to each partition, and prepend the means whose members all have one."""
        by_key = {
            key: statistics
            for key, partition in self.by_key.items()
            if (statistics := sample(partition))
        }
        means = {
            key: average_statistics([by_key[member] for member in members])
            for key, members in self.means.items()
            if all(member in by_key for member in members)
        }
        return means | by_key

    def describe_rubrics(self) -> dict[str, dict[str, Any]]:
        """Return the `rubrics` section of report.json."""
        descriptions = {}
        for key, members in (self.means | {key: [key] for key in self.by_key}).items():
            sets = [self.by_key[member].evaluation_set for member in members]
            scored = ClusterBootstrap.concatenate([s.take(s.has_gold).bootstrap for s in sets])
            metrics = {s.primary_metric for s in sets}
            descriptions[key] = {
                "kind": sets[0].kind,
                "headline": metrics.pop() if len(metrics) == 1 else sets[0].row_metric,
                "rows": scored.row_count,
                "groups": scored.group_count,
                "no_majority": sum(len(s.gold) for s in sets) - scored.row_count,
                # Comparisons are summarized for a mean instead of for each of its members.
                "leads": all(key not in keys for keys in self.means.values()),
                **(
                    {"mean_of": members}
                    if key in self.means
                    else _describe_partition(self.by_key[key])
                ),
            }
        return descriptions


def _describe_partition(partition: RubricPartition) -> dict[str, Any]:
    rubric_names = list(dict.fromkeys(example.item.rubric.name for example in partition.examples))
    labels = [str(label) for label in partition.evaluation_set.labels]
    if len(rubric_names) > 1:
        return {"labels": labels, "pool_of": rubric_names}
    return {"labels": labels, "criteria": partition.examples[0].item.rubric.criteria}


def _partition_rows(examples: Sequence[Example]) -> dict[str, list[int]]:
    rows_by_key = defaultdict(list)
    for row, example in enumerate(examples):
        rows_by_key[example.item.rubric.name].append(row)
    small_rubrics = defaultdict(list)
    for name, rows in rows_by_key.items():
        rubric = examples[rows[0]].item.rubric
        if len(rows) < SMALL_RUBRIC_ROWS:
            scale = "-{}-{}".format(*rubric.scale) if rubric.kind == "score" else ""
            small_rubrics[f"{rubric.kind}{scale}{'' if rubric.ties else '-no-ties'}"].append(name)
    pools = {kind: names for kind, names in small_rubrics.items() if len(names) > MAX_SMALL_RUBRICS}
    for kind, names in pools.items():
        rows = sorted(row for name in names for row in rows_by_key.pop(name))
        is_only_pool = len(pools) == 1 and "pooled" not in rows_by_key
        rows_by_key["pooled" if is_only_pool else f"pooled:{kind}"] = rows
    return rows_by_key


def _group_keys_by_kind(partitions: Mapping[str, RubricPartition]) -> dict[str, list[str]]:
    kinds = {key: partition.evaluation_set.kind for key, partition in partitions.items()}
    means: dict[str, list[str]] = {}
    for kind, count in Counter(kinds.values()).most_common():
        if count > 1:
            mean_key = f"mean:{kind}" if means or "mean" in partitions else "mean"
            means[mean_key] = [key for key in kinds if kinds[key] == kind]
    return means
