"""The examples and the learning rate of each optimizer step."""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence

from judge_core.schema.item import Example
from judge_train.config import FitConfig

MIN_CLUSTERS_PER_STEP = 2
TARGET_CPU_STEPS = 150
TARGET_GPU_STEPS = 400
MAX_EPOCHS = 4
WARMUP_FRACTION = 0.06
EVALUATION_FRACTIONS = (0.5, 0.75)
# The approximate length of the template text after a response, which no two rows share.
PROMPT_SUFFIX_CHARACTERS = 100


def plan_steps(examples: Sequence[Example], config: FitConfig, on_cpu: bool) -> list[list[int]]:
    """Return the example indices of every step. The plan is deterministic, so a run can resume.

    Args:
        examples: The training split.
        config: Supplies `epochs`, `rows_per_step` and `seed`.
        on_cpu: Selects `TARGET_CPU_STEPS` instead of `TARGET_GPU_STEPS` if `epochs` is None.
    """
    rng = random.Random(config.seed)
    indices_by_input: dict[str, dict[tuple[str, ...], list[int]]] = defaultdict(dict)
    for index, example in enumerate(examples):
        item = example.item
        indices_by_input[item.input_hash].setdefault(item.responses, []).append(index)

    def plan_epoch() -> list[list[int]]:
        clusters = [
            cluster
            for indices in indices_by_input.values()
            for cluster in _cluster_rows(examples, indices.values(), config.rows_per_step, rng)
        ]
        rng.shuffle(clusters)
        return _pack_steps(clusters, config.rows_per_step)

    steps = plan_epoch()
    target_steps = TARGET_CPU_STEPS if on_cpu else TARGET_GPU_STEPS
    epochs = config.epochs or min(MAX_EPOCHS, max(1, round(target_steps / len(steps))))
    for epoch in range(1, math.ceil(epochs)):
        epoch_steps = plan_epoch()
        steps += epoch_steps[: round(len(epoch_steps) * min(1, epochs - epoch))]
    return steps[: max(1, round(len(steps) * min(1, epochs)))]


def get_evaluation_steps(steps: Sequence[list[int]]) -> set[int]:
    """Return the last of `steps`, and each of `EVALUATION_FRACTIONS` after the first epoch."""
    row_count = len({index for step in steps for index in step})
    candidates = [math.ceil(len(steps) * fraction) for fraction in EVALUATION_FRACTIONS]
    return {len(steps), *(step for step in candidates if sum(map(len, steps[:step])) >= row_count)}


def get_lr_multiplier(step: int, total_steps: int) -> float:
    """Return the learning-rate multiplier at `step`: linear warmup, then linear decay to 0."""
    warmup_steps = max(1, round(total_steps * WARMUP_FRACTION))
    return min((step + 1) / warmup_steps, (total_steps - step) / max(1, total_steps - warmup_steps))


def get_default_learning_rate(hidden_size: int) -> float:
    """Return 5e-4 for a 4B model's `hidden_size` of 2,560, scaled by its inverse square root."""
    return min(2e-3, 5e-4 * math.sqrt(2560 / hidden_size))


def _cluster_rows(
    examples: Sequence[Example],
    indices_by_response: Iterable[list[int]],
    min_pair_count: int,
    rng: random.Random,
) -> list[list[int]]:
    """Split the rows of one input into clusters, each of which stays within one step.

    A cluster grows until its unshared text is as long as the shared prefix. That keeps most of
    the prefix sharing and still mixes inputs in a step. Pairs also share responses, so a cluster
    of pairs grows to at least `min_pair_count` rows.
    """
    shuffled = list(indices_by_response)
    rng.shuffle(shuffled)
    clusters: list[list[int]] = []
    character_budget = 0
    for indices in shuffled:
        item = examples[indices[0]].item
        needs_pair = item.rubric.is_pairwise and clusters and len(clusters[-1]) < min_pair_count
        if character_budget <= 0 and not needs_pair:
            clusters.append([])
            character_budget = sum(map(len, (item.input_text, *item.context, *item.reference)))
        clusters[-1] += indices
        character_budget -= sum(map(len, item.responses)) + PROMPT_SUFFIX_CHARACTERS * len(indices)
    return clusters


def _pack_steps(clusters: list[list[int]], rows_per_step: int) -> list[list[int]]:
    steps: list[list[int]] = [[]]
    cluster_count, min_cluster_count = 0, min(MIN_CLUSTERS_PER_STEP, rows_per_step)
    for cluster in clusters:
        if len(steps[-1]) >= rows_per_step and cluster_count >= min_cluster_count:
            steps.append([])
            cluster_count = 0
        steps[-1] += cluster
        cluster_count += 1
    return steps
