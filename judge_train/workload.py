"""Count the tokens and the parameters that determine the duration of a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from judge_core.datasets.splits import select_holdout_candidates
from judge_core.modeling.loader import build_empty_model
from judge_core.modeling.prefix_tree import get_common_prefix_length
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.schema.item import Example
from judge_train.config import FitConfig
from judge_train.data.contrasts import Contrast, build_contrasts
from judge_train.data.tokenization import TokenizedDataset
from judge_train.gradient.sampler import plan_steps

MAX_SAMPLED_ROWS = 2000
MAX_SAMPLED_STEPS = 20


@dataclass(frozen=True)
class ModelSize:
    """The parameter counts of the model named `base`."""

    base: str
    decoder_parameters: float
    total_parameters: float


@dataclass(frozen=True)
class Workload:
    """The size of a fit's data. Token counts include a shared prefix only once."""

    row_count: int
    holdout_row_count: int
    """The rows that may be held out: those with human labels, if there are any."""
    holdout_group_count: int
    golden_tokens: float
    test_tokens: float
    """0 without a separate test set."""
    gradient_tokens: float
    """Over all steps of a gradient run on the whole golden set, critiques included."""
    has_critiques: bool = False
    """Whether gradient steps would train on critiques, which needs all layers."""
    contrast_tokens: float = 0
    """The further tokens of the contrasts of a closed-form fit."""


def get_model_size(base: str, weights: Weights) -> ModelSize:
    """Count the parameters of `weights`, named `base`, without loading them."""
    model = build_empty_model(weights)
    return ModelSize(base, model.num_parameters(exclude_embeddings=True), model.num_parameters())


def measure_workload(
    examples: Sequence[Example],
    test_examples: Sequence[Example],
    holdout_pool: Sequence[Example],
    renderer: Renderer,
    config: FitConfig,
    on_cpu: bool,
) -> Workload:
    """Estimate a fit's token counts from a sample of its rows.

    Args:
        examples: The golden set.
        test_examples: The separate test set, which may be empty.
        holdout_pool: The `examples` that the base model was not trained on.
        renderer: Tokenizes the prompts.
        config: Determines the gradient steps.
        on_cpu: Determines the default number of epochs.
    """
    steps = plan_steps(examples, config, on_cpu)
    sampled_steps = steps[:MAX_SAMPLED_STEPS]
    step_tokens = 0
    for step in sampled_steps:
        dataset = TokenizedDataset([examples[i] for i in step], renderer, config.feedback_weight)
        step_tokens += _count_unshared_tokens(dataset.dataset["tokens"])
    holdout_rows = select_holdout_candidates(holdout_pool)
    return Workload(
        row_count=len(examples),
        holdout_row_count=len(holdout_rows),
        holdout_group_count=len({example.item.group for example in holdout_rows}),
        golden_tokens=_estimate_prompt_tokens(examples, renderer),
        test_tokens=_estimate_prompt_tokens(test_examples, renderer) if test_examples else 0,
        gradient_tokens=step_tokens * len(steps) / len(sampled_steps),
        has_critiques=config.learns_from_critiques(examples),
        contrast_tokens=_count_contrast_tokens(build_contrasts(examples, config), renderer),
    )


def _estimate_prompt_tokens(examples: Sequence[Example], renderer: Renderer) -> float:
    # Sampling by input hash keeps the rows that share a prefix together.
    sample = sorted(examples, key=lambda example: example.item.input_hash)[:MAX_SAMPLED_ROWS]
    dataset = TokenizedDataset(sample, renderer, feedback_weight=0)
    return _count_unshared_tokens(dataset.dataset["tokens"]) * len(examples) / len(sample)


def _count_contrast_tokens(contrasts: Sequence[Contrast], renderer: Renderer) -> int:
    """Return an upper bound, which also counts the unedited rows."""
    items = [item for _, *versions in contrasts for item in versions]
    scored_items = [scored for item in items for scored in renderer.get_verdict_items(item)]
    return _count_unshared_tokens(prompt.tokens for prompt in renderer.encode_prompts(scored_items))


def _count_unshared_tokens(sequences: Iterable[list[int]]) -> int:
    arrays = [np.array(tokens) for tokens in sorted(sequences)]
    shared_count = sum(get_common_prefix_length(*pair) for pair in pairwise(arrays))
    return sum(map(len, arrays)) - shared_count
