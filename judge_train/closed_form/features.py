"""Hidden states of a frozen base model, from one forward pass through its lower layers."""

import time
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from judge_core.errors import EngineError, InputError
from judge_core.filesystem import hash_json
from judge_core.modeling.architecture import get_valid_layer_counts
from judge_core.modeling.device import (
    get_default_device,
    release_memory,
    translate_out_of_memory,
)
from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.loader import load_base_model, load_config
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import Query
from judge_core.modeling.weights import Weights
from judge_core.progress import track_progress
from judge_core.prompts.renderer import Renderer
from judge_core.schema.item import Item
from judge_train.closed_form.feature_cache import FeatureCache
from judge_train.config import FitConfig

# Candidate depths as fractions of the layer count. Upper layers specialise in the next token.
DEPTH_FRACTIONS = (0.4, 0.45, 0.5, 0.55, 0.6, 0.65)
CACHE_FLUSH_SECONDS = 30


@dataclass(frozen=True)
class Features:
    """The hidden states of a set of items.

    Attributes:
        renderer: The renderer that built their prompts.
        layer_counts: The depths at which the states were taken.
        states: For each item, one float16 array per prompt, of shape (layer_counts, 2, hidden
            size): the state of the last token, and the mean state of the response.
    """

    renderer: Renderer
    layer_counts: Sequence[int]
    states: dict[Item, list[np.ndarray]]

    def stack_states(self, items: Sequence[Item], layer_count: int, pooled: bool) -> np.ndarray:
        """Return the states of one rubric's `items`, of shape (items, prompts, sources, hidden)."""
        layer_index = self.layer_counts.index(layer_count)
        return np.array(
            [[state[layer_index, : 1 + pooled] for state in self.states[item]] for item in items]
        )


def get_candidate_layers(weights: Weights) -> list[int]:
    """Return the depths at which a closed-form fit may truncate `weights`, in ascending order."""
    if weights.layer_count is not None:
        return [weights.layer_count]
    valid_counts = get_valid_layer_counts(load_config(weights))
    targets = [round(fraction * valid_counts[-1]) for fraction in DEPTH_FRACTIONS]
    return sorted({valid_counts[bisect_left(valid_counts, target)] for target in targets})


def extract_features(
    weights: Weights,
    renderer: Renderer,
    items: Sequence[Item],
    config: FitConfig,
) -> Features:
    """Return the hidden states of `items`. The model loads only if the cache lacks some.

    Args:
        weights: The base model. A `layer_count` fixes the depth; an adapter is ignored.
        renderer: Builds the prompts.
        items: The items. A pair takes two prompts: one per response, or one per order.
        config: Supplies `precision`, `batch_tokens` and `autotune`.
    """
    layer_counts = get_candidate_layers(weights)
    weights = replace(weights.without_adapter(), layer_count=layer_counts[-1])
    scored_items = {item: renderer.get_verdict_items(item) for item in items}
    prompts = renderer.encode_prompts([item for group in scored_items.values() for item in group])
    if failed := next((prompt for prompt in prompts if prompt.error), None):
        raise InputError(f"Item {failed.item.id}: {failed.error}.")
    queries = renderer.build_verdict_queries(prompts, pool=True)
    keys = [hash_json([query.tokens, query.pooled_positions]) for query in queries]

    precision = resolve_precision(config.precision)
    cache = FeatureCache(hash_json([weights.name, layer_counts, precision]))
    states = cache.load(set(keys))
    missing = {key: query for key, query in zip(keys, queries, strict=True) if key not in states}
    if missing:
        with track_progress(
            "Extracting features", len(states) + len(missing), len(states)
        ) as advance_progress:
            unsaved: dict[str, np.ndarray] = {}
            flush_time = time.monotonic()
            for batch in _iter_states(weights, missing, layer_counts, config):
                states |= batch
                unsaved |= batch
                if time.monotonic() - flush_time > CACHE_FLUSH_SECONDS:
                    cache.save(unsaved)
                    unsaved, flush_time = {}, time.monotonic()
                advance_progress(len(batch))
            if unsaved:
                cache.save(unsaved)
        release_memory()
    key_iterator = iter(keys)
    by_item = {
        item: [states[next(key_iterator)] for _ in group] for item, group in scored_items.items()
    }
    return Features(renderer, layer_counts, by_item)


def _iter_states(
    weights: Weights,
    queries: dict[str, Query],
    layer_counts: Sequence[int],
    config: FitConfig,
) -> Iterator[dict[str, np.ndarray]]:
    """Run the model on `queries`, and yield each batch's float16 states by key."""
    keys = list(queries)
    with translate_out_of_memory("Lower `batch_tokens` or `max_tokens`, or use a smaller `base`."):
        model = load_base_model(weights, config.precision, get_default_device()).eval()
        runner = ModelRunner(model, config.batch_tokens)
        if config.autotune:
            runner.executor.enable_autotuning(for_training=False)
        for indices, states in runner.iter_hidden_states(list(queries.values()), layer_counts):
            states = states.half().cpu()
            if not states.isfinite().all():
                raise EngineError(f"The hidden states of {weights.base} are not finite in float16.")
            yield {keys[index]: state for index, state in zip(indices, states.numpy(), strict=True)}
