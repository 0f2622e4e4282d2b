"""Prompt lengths of a golden set, checked against a model's token limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from judge_core.formatting import format_count
from judge_core.prompts.renderer import (
    MAX_CHARACTERS_PER_TOKEN,
    Prompt,
    Renderer,
)
from judge_core.prompts.token_limit import DEFAULT_MAX_TOKENS, estimate_token_count
from judge_core.schema.item import Example, Item
from judge_train.base_model import resolve_base_model

SAMPLE_SIZE = 1000
"""Of a larger set, only this many longest rows and this many evenly spaced rows are tokenized."""


@dataclass
class LengthCheckResult:
    """Token count statistics, with the errors and warnings about rows over the limit."""

    statistics: dict[str, Any]
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def check_lengths(
    examples: Sequence[Example], base: str | None, max_tokens: int | None, shorten: bool
) -> LengthCheckResult:
    """Count prompt tokens with the tokenizer of `base`, or estimate them if `base` is None."""
    estimates = [_estimate_tokens(example.item) for example in examples]
    longest_first = np.argsort(-np.array(estimates), kind="stable").tolist()
    if base is None:
        limit = max_tokens or DEFAULT_MAX_TOKENS
        too_long = [examples[index] for index in longest_first if estimates[index] > limit]
        result = LengthCheckResult(
            _summarize_counts(None, estimates, estimates, limit, len(too_long))
        )
        if too_long and not shorten:
            result.warnings.append(
                f"{too_long[0].location}: this row probably has over {limit:,} tokens "
                f"({format_count(len(too_long), 'such row')}). Check them against a model with "
                "--base MODEL; a fit may need --shorten or --max-tokens."
            )
        return result

    base_model = resolve_base_model(base)
    rubrics = base_model.rubrics | {row.item.rubric.name: row.item.rubric for row in examples}
    template = base_model.get_template(pairs_alone=True)
    renderer = Renderer.for_model(
        base_model.weights, template, rubrics.values(), max_tokens, shorten
    )
    evenly_spaced = longest_first[:: math.ceil(len(examples) / SAMPLE_SIZE)]
    indices = sorted({*longest_first[:SAMPLE_SIZE], *evenly_spaced})
    items = {
        index: max(renderer.get_scored_items(examples[index].item), key=_estimate_tokens)
        for index in indices
    }
    prompts = dict(zip(indices, renderer.encode_prompts(list(items.values())), strict=True))
    counts = {index: _count_tokens(items[index], prompts[index], renderer) for index in indices}
    failed = [index for index in indices if prompts[index].error]
    statistics = _summarize_counts(
        base,
        [counts[index] for index in evenly_spaced],
        list(counts.values()),
        renderer.max_tokens,
        len(failed) + sum(prompt.shortened for prompt in prompts.values()),
    )
    result = LengthCheckResult(statistics)
    if failed:
        result.problems.append(
            f"{examples[failed[0]].location}: {prompts[failed[0]].error} "
            f"({format_count(len(failed), 'such row')} of the {len(indices):,} counted)."
        )
    return result


def _count_tokens(item: Item, prompt: Prompt, renderer: Renderer) -> int:
    """Return the length of the prompt before truncation."""
    if not (prompt.error or prompt.shortened):
        return len(prompt.tokens)
    if len(text := _join_texts(item)) > renderer.context_length * MAX_CHARACTERS_PER_TOKEN:
        return round(estimate_token_count(text))  # Exceeds any limit: skip tokenization.
    return len(renderer.build_queries([item])[0].tokens)


def _join_texts(item: Item) -> str:
    return "".join((item.input_text, *item.context, *item.reference, *item.responses))


def _estimate_tokens(item: Item) -> float:
    return estimate_token_count(_join_texts(item))


def _summarize_counts(
    base: str | None,
    representative_counts: Sequence[float],
    all_counts: Sequence[float],
    limit: int,
    over_limit_count: int,
) -> dict[str, Any]:
    return {
        "model": base,
        "rows": len(all_counts),
        "median": round(float(np.median(representative_counts))),
        "longest": round(max(all_counts)),
        "limit": limit,
        "over_limit": over_limit_count,
    }
