"""Tokenize examples into training samples, stored in an Arrow dataset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from datasets import Dataset, Features, List, Value, concatenate_datasets

from judge_core.errors import InputError
from judge_core.modeling.types import Query
from judge_core.prompts.renderer import Prompt, Renderer
from judge_core.schema.item import Example
from judge_core.schema.rubric import SWAPPED_LABELS, Label
from judge_train.data.critique_text import TrainingCritique, get_training_critiques
from judge_train.data.output import round_gold_label

TOKENIZER_BATCH_SIZE = 512
# The columns of `Query`, then the fields of `TrainingSample` in order.
_FEATURES = Features(
    {
        "tokens": List(Value("int32")),
        "label_ids": List(Value("int32")),
        "text_start": Value("int32"),
        "text_stop": Value("int32"),
        "pooled_positions": List(Value("int32")),
        "pooled_label_ids": List(Value("int32")),
        "target": List(Value("float64")),
        "is_ordinal": Value("bool"),
        "verdict_weight": Value("float64"),
        "text_weight": Value("float64"),
        "is_direct": Value("bool"),
        "pair_offset": Value("int8"),
    }
)


@dataclass(frozen=True, slots=True)
class TrainingSample:
    """A token sequence with its training targets and loss weights."""

    query: Query
    target: list[float]
    """The target distribution over `query.label_ids`."""
    is_ordinal: bool
    verdict_weight: float
    text_weight: float
    is_direct: bool
    """Whether the verdict follows the prompt with no feedback in between."""
    pair_offset: int
    """For a pair scored pointwise, the other response's `row_index` minus this one's; else 0."""
    example_index: int
    row_index: int


class TokenizedDataset:
    """The training samples of a list of examples.

    Args:
        examples: The labelled rows.
        renderer: Builds the same prompts as at inference.
        feedback_weight: The total loss weight of an example's critique. Its verdict has weight 1.
    """

    def __init__(
        self, examples: Sequence[Example], renderer: Renderer, feedback_weight: float
    ) -> None:
        self.examples = examples
        self._row_offsets = [0]
        self.max_sequence_length = 0
        shards = []
        for batch in batched(examples, TOKENIZER_BATCH_SIZE, strict=False):
            rows = []
            for example_rows in _tokenize_examples(batch, renderer, feedback_weight):
                rows += example_rows
                self._row_offsets.append(self._row_offsets[-1] + len(example_rows))
            for index, row in enumerate(rows):
                length = len(row["tokens"])
                if row["pair_offset"]:  # Both responses must be in the same forward pass.
                    length += len(rows[index + row["pair_offset"]]["tokens"])
                self.max_sequence_length = max(self.max_sequence_length, length)
            shards.append(Dataset.from_list(rows, _FEATURES))
        self.dataset = concatenate_datasets(shards)

    def get_samples(self, indices: Sequence[int]) -> list[TrainingSample]:
        """Return all samples of the examples at `indices`, in order."""
        spans = [range(self._row_offsets[index], self._row_offsets[index + 1]) for index in indices]
        example_indices = [index for index, span in zip(indices, spans, strict=True) for _ in span]
        row_indices = [row_index for span in spans for row_index in span]
        columns = self.dataset[row_indices]
        return [
            TrainingSample(
                Query(tokens, tuple(ids), range(start, stop), tuple(positions), tuple(pooled_ids)),
                *fields,
            )
            for tokens, ids, start, stop, positions, pooled_ids, *fields in zip(
                *(columns[name] for name in _FEATURES), example_indices, row_indices, strict=True
            )
        ]


def validate_prompt_lengths(examples: Sequence[Example], renderer: Renderer) -> None:
    """Raise one `InputError` that lists all `examples` whose prompts exceed `renderer`'s limit."""
    messages = []
    for batch in batched(examples, TOKENIZER_BATCH_SIZE, strict=False):
        scored = [(row, item) for row in batch for item in renderer.get_scored_items(row.item)]
        prompts = renderer.encode_prompts([item for _, item in scored])
        messages += [
            _format_prompt_error(example, prompt)
            for (example, _), prompt in zip(scored, prompts, strict=True)
            if prompt.error
        ]
    if messages:
        raise InputError.from_messages(list(dict.fromkeys(messages)))


def _format_prompt_error(example: Example, prompt: Prompt) -> str:
    return f"{example.location or example.item.id}: {prompt.error}"


def _tokenize_examples(
    examples: Sequence[Example], renderer: Renderer, feedback_weight: float
) -> Iterator[list[dict[str, Any]]]:
    """Yield each example's rows: a direct verdict per response order, then its critique rows."""
    all_orders = [
        [example, example.swap_responses()] if example.item.rubric.is_pairwise else [example]
        for example in examples
    ]
    # For a pointwise pair, the first scored item of the swapped order holds response B.
    items = [renderer.get_scored_items(order.item)[0] for orders in all_orders for order in orders]
    prompts = renderer.encode_prompts(items)
    encoded = zip(prompts, renderer.build_verdict_queries(prompts), strict=True)
    for example, orders in zip(examples, all_orders, strict=True):
        verdict_rows, critique_rows = [], []
        is_pointwise = renderer.is_pointwise(example.item.rubric)
        critiques = get_training_critiques(example)
        for order, critique, offset in zip(orders, critiques, (1, -1), strict=False):
            prompt, query = next(encoded)
            if prompt.error:
                raise InputError(_format_prompt_error(example, prompt))
            verdict_rows.append(
                _build_row(query.tokens, 0, 0)
                | _build_verdict_columns(query.label_ids, order)
                | {"pooled_positions": query.pooled_positions}
                | {"pooled_label_ids": query.pooled_label_ids}
                | {"verdict_weight": 1 / len(orders), "is_direct": True}
                | {"pair_offset": offset if is_pointwise else 0}
            )
            if critique and feedback_weight:
                label = round_gold_label(example)
                label = label if order is example else SWAPPED_LABELS[label]
                (prompt,) = renderer.encode_prompts([order.item]) if is_pointwise else [prompt]
                if not prompt.error:
                    critique_rows += _build_critique_rows(renderer, prompt, order, label, critique)
        for row in critique_rows:
            row["text_weight"] = feedback_weight / len(critique_rows)
            row["verdict_weight"] = row["text_weight"] if row["label_ids"] else 0.0
        yield verdict_rows + critique_rows


def _build_verdict_columns(label_ids: Sequence[int], example: Example) -> dict[str, Any]:
    return {
        "label_ids": label_ids,
        "target": example.target_probs,
        "is_ordinal": example.item.rubric.kind == "score",
    }


def _build_critique_rows(
    renderer: Renderer, prompt: Prompt, example: Example, label: Label, critique: TrainingCritique
) -> list[dict[str, Any]]:
    """Return a verdict-first and a feedback-first row, omitting any that exceeds the context."""
    rubric = prompt.item.rubric
    prefix = renderer.build_explanation_prompt(prompt, label)
    tokens = [*prefix, *renderer.encode_feedback(critique.after), renderer.end_of_turn_id]
    verdict_first = _build_row(tokens, len(prefix), len(tokens))

    (prefix,) = renderer.build_reasoning_prompts([prompt])
    tokens = (
        prefix
        + renderer.encode_feedback(critique.before)
        + renderer.encode_reasoning_suffix(rubric)
    )
    text_stop = len(tokens) - len(renderer.get_label_tokens(rubric).prefix_ids)
    feedback_first = _build_row(tokens, len(prefix), text_stop)
    feedback_first |= _build_verdict_columns(renderer.get_label_tokens(rubric).ids, example)
    rows = [verdict_first, feedback_first] if critique.before else [verdict_first]
    return [row for row in rows if len(row["tokens"]) <= renderer.context_length]


def _build_row(tokens: list[int], text_start: int, text_stop: int) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "label_ids": (),
        "text_start": text_start,
        "text_stop": text_stop,
        "pooled_positions": (),
        "pooled_label_ids": (),
        "target": [],
        "is_ordinal": False,
        "verdict_weight": 0.0,
        "text_weight": 0.0,
        "is_direct": False,
        "pair_offset": 0,
    }
