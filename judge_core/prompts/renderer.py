"""Converts items to token ids, identically for training and inference."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from judge_core.modeling.prefix_tree import get_common_prefix_length
from judge_core.modeling.types import Query
from judge_core.modeling.weights import Weights
from judge_core.prompts.chat import OPEN_THINKING_TAG, ChatEncoder
from judge_core.prompts.label_tokens import LabelTokens, build_label_tokens, encode_continuation
from judge_core.prompts.pointwise import build_pointwise_rubric, split_pair
from judge_core.prompts.shortening import ItemShortener
from judge_core.prompts.template import PromptTemplate
from judge_core.prompts.token_limit import DEFAULT_MAX_TOKENS, get_default_max_tokens
from judge_core.schema.item import Item
from judge_core.schema.rubric import Label, Rubric

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_LISTED_RUBRICS = 6
MAX_POOLED_POSITIONS = 128
# No real text averages more, so a longer prompt is rejected without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 24


@dataclass(slots=True)
class Prompt:
    """The `tokens` of `item` up to and including the verdict cue. Empty if `error` is set."""

    item: Item
    tokens: list[int]
    shortened: bool = False
    error: str | None = None


class Renderer:
    """Builds the prompts of a judge.

    Args:
        tokenizer: The model's tokenizer.
        template: The prompt format.
        rubrics: The judge's rubrics. A prompt lists all those of its kind, so that the prompts
            of an item under several rubrics share a prefix.
        context_length: The model's maximum sequence length.
        max_tokens: The maximum prompt length, by default `DEFAULT_MAX_TOKENS`.
        shorten: Keep the most relevant passages of a longer prompt instead of failing it.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        template: PromptTemplate,
        rubrics: Iterable[Rubric],
        context_length: int,
        max_tokens: int | None = None,
        shorten: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.template = template
        self._rubrics = list(rubrics)
        self.context_length = context_length
        # Part of the context is reserved for feedback.
        self._max_tokens_limit = context_length - min(512, context_length // 4)
        self.max_tokens = min(max_tokens or DEFAULT_MAX_TOKENS, self._max_tokens_limit)
        self.shorten = shorten
        self._chat = ChatEncoder(tokenizer, template.system, template.use_generation_prompt)
        prompted = sorted((r for r in self._rubrics if r.kind != "rule"), key=lambda r: r.name)
        self._rubric_groups = [
            [rubric for rubric in prompted if not rubric.is_pairwise],
            [rubric for rubric in prompted if rubric.is_pairwise],
            [build_pointwise_rubric(rubric) for rubric in prompted if self.is_pointwise(rubric)],
        ]
        self.get_label_tokens = lru_cache(1024)(self._build_label_tokens)
        self._get_listed_rubrics = lru_cache(1024)(self._find_listed_rubrics)

    @classmethod
    def for_model(
        cls,
        weights: Weights,
        template: PromptTemplate,
        rubrics: Iterable[Rubric],
        max_tokens: int | None = None,
        shorten: bool = False,
    ) -> Renderer:
        """Create a renderer with the tokenizer and context length of `weights`.

        `max_tokens` defaults to what this machine's memory allows.
        """
        max_tokens = max_tokens or get_default_max_tokens(weights)
        tokenizer = weights.load_pretrained("AutoTokenizer")
        return cls(tokenizer, template, rubrics, weights.get_context_length(), max_tokens, shorten)

    def with_template(self, template: PromptTemplate) -> Renderer:
        """Return a renderer that differs from this one only in `template`."""
        limits = self.context_length, self.max_tokens, self.shorten
        return Renderer(self.tokenizer, template, self._rubrics, *limits)

    @property
    def end_of_turn_id(self) -> int:
        """The control token that ends a reply."""
        return self._chat.end_of_turn_id

    def is_pointwise(self, rubric: Rubric) -> bool:
        """Return whether `rubric` is pairwise and each response is scored separately."""
        return self.template.pairs_alone and rubric.is_pairwise

    def get_scored_items(self, item: Item) -> list[Item]:
        """Return the items that a direct verdict scores: `item`, or an item per response."""
        return split_pair(item) if self.is_pointwise(item.rubric) else [item]

    def get_verdict_items(self, item: Item) -> list[Item]:
        """Return an item for each prompt of a direct verdict. A joint pair has both orders."""
        if item.rubric.is_pairwise and not self.is_pointwise(item.rubric):
            return [item, item.swap_responses()]
        return self.get_scored_items(item)

    def encode_prompts(self, items: Sequence[Item]) -> list[Prompt]:
        """Encode `items`. A prompt over `max_tokens` is shortened or gets an error."""
        return [
            self._shorten_prompt(prompt) if prompt.error and self.shorten else prompt
            for prompt in self._encode_within_limit(items)
        ]

    def build_queries(self, items: Sequence[Item]) -> list[Query]:
        """Return the direct-verdict queries of `items`, without checking their length."""
        encoded = self._encode_items(items, self.template.verdict_cue)
        return self.build_verdict_queries(list(map(Prompt, items, encoded, strict=True)))

    def build_verdict_queries(self, prompts: Sequence[Prompt], pool: bool = False) -> list[Query]:
        """Return the direct-verdict query of each of `prompts`.

        A query pools over the response if `pool` is true, or if the template has
        `pooled_label_ids` for its rubric.
        """
        label_ids, pooled_ids = self.template.label_ids, self.template.pooled_label_ids
        indices = [i for i, p in enumerate(prompts) if pool or p.item.rubric.name in pooled_ids]
        spans = self.get_response_spans([prompts[index] for index in indices])
        positions = dict(zip(indices, map(_subsample_positions, spans), strict=True))
        queries = []
        for index, prompt in enumerate(prompts):
            rubric = prompt.item.rubric
            queries.append(
                Query(
                    self.build_verdict_prompt(prompt),
                    label_ids.get(rubric.name) or self.get_label_tokens(rubric).ids,
                    pooled_positions=positions.get(index, ()),
                    pooled_label_ids=pooled_ids.get(rubric.name, ()),
                )
            )
        return queries

    def get_response_spans(self, prompts: Sequence[Prompt]) -> list[range]:
        """Return the token indices of each prompt's response and of the token after it.

        The range is empty for a prompt that has an error or contains both responses of a pair.
        """
        indices = [i for i, p in enumerate(prompts) if p.tokens and not p.item.rubric.is_pairwise]
        masked_items = [replace(prompts[index].item, response="\0") for index in indices]
        masked_prompts = self._encode_items(masked_items, self.template.verdict_cue)
        spans = [range(0)] * len(prompts)
        for index, masked_prompt in zip(indices, masked_prompts, strict=True):
            tokens, masked = np.array(prompts[index].tokens), np.array(masked_prompt)
            start = min(get_common_prefix_length(tokens, masked), len(tokens) - 1)
            stop = len(tokens) - get_common_prefix_length(tokens[::-1], masked[::-1])
            spans[index] = range(start, min(max(start, stop) + 1, len(tokens)))
        return spans

    def build_verdict_prompt(self, prompt: Prompt) -> list[int]:
        """Extend `prompt` so that the next token identifies the label, minus `omitted_tokens`."""
        rubric = prompt.item.rubric
        tokens = prompt.tokens + self.get_label_tokens(rubric).prefix_ids
        return tokens[: len(tokens) - self.template.omitted_tokens.get(rubric.name, 0)]

    def count_tokens_from_thinking_block(self, item: Item) -> int:
        """Return the length of the empty thinking block and the cue that end `item`'s prompt.

        0 if the chat template has no such block, or if `item` is a pair.
        """
        prompt = Prompt(item, self._encode_items([item], self.template.verdict_cue)[0])
        (span,), tokens = self.get_response_spans([prompt]), self.build_verdict_prompt(prompt)
        for index in range(span.stop, len(tokens)) if span else ():
            if OPEN_THINKING_TAG.fullmatch(self.tokenizer.convert_ids_to_tokens(tokens[index])):
                return len(tokens) - index
        return 0

    def build_explanation_prompt(self, prompt: Prompt, label: Label) -> list[int]:
        """Extend `prompt` with `label` and the feedback cue."""
        rubric = prompt.item.rubric
        word_ids = self.get_label_tokens(rubric).word_ids[rubric.labels.index(label)]
        return prompt.tokens + word_ids + self._encode_new_line(self.template.feedback_cue)

    def build_reasoning_prompts(self, prompts: Sequence[Prompt]) -> list[list[int]]:
        """Re-encode `prompts` with replies that start with the feedback cue."""
        return self._encode_items([prompt.item for prompt in prompts], self.template.feedback_cue)

    def encode_feedback(self, text: str) -> list[int]:
        """Encode the feedback `text`, without any verdict cue, which would stop generation."""
        text = text.replace(self.template.verdict_cue, "").strip()
        return encode_continuation(self.tokenizer, self.template.feedback_cue, f" {text}")

    def encode_reasoning_suffix(self, rubric: Rubric) -> list[int]:
        """Return the tokens between the feedback and the token that identifies the label."""
        prefix_ids = self.get_label_tokens(rubric).prefix_ids
        return self._encode_new_line(self.template.verdict_cue) + prefix_ids

    def _build_label_tokens(self, rubric: Rubric) -> LabelTokens:
        return build_label_tokens(self.tokenizer, self.template, rubric)

    def _find_listed_rubrics(self, rubric: Rubric) -> list[Rubric]:
        group = next((group for group in self._rubric_groups if rubric in group), [rubric])
        return group if len(group) <= MAX_LISTED_RUBRICS else [rubric]

    def _render_text(self, item: Item) -> str:
        rubrics = self._get_listed_rubrics(item.rubric)
        text = self.template.render(item, rubrics, lambda r: self.get_label_tokens(r).words)
        if self.template.rubric_in_cue and not self.tokenizer.chat_template:
            text += "\n\n### Task"  # Marks the end of the response, as no end-of-turn token does.
        # The tokenizer rejects a lone surrogate. An `Item` built in Python bypasses the readers.
        return text.encode(errors="replace").decode()

    def _format_cue(self, item: Item, cue: str) -> str:
        if self.template.rubric_in_cue and len(self._get_listed_rubrics(item.rubric)) > 1:
            return f"{cue.removesuffix(':')} on {item.rubric.name}:"
        return cue

    def _encode_new_line(self, cue: str) -> list[int]:
        return encode_continuation(self.tokenizer, "x", f"\n{cue}")

    def _encode_items(self, items: Sequence[Item], cue: str) -> list[list[int]]:
        return self._chat.encode([(self._render_text(i), self._format_cue(i, cue)) for i in items])

    def _encode_within_limit(self, items: Sequence[Item]) -> list[Prompt]:
        texts = [self._render_text(item) for item in items]
        max_characters = self.max_tokens * MAX_CHARACTERS_PER_TOKEN
        exchanges = [
            (text, self._format_cue(item, self.template.verdict_cue))
            for item, text in zip(items, texts, strict=True)
            if len(text) <= max_characters
        ]
        encoded = iter(self._chat.encode(exchanges))
        prompts = []
        for item, text in zip(items, texts, strict=True):
            tokens = next(encoded) if len(text) <= max_characters else []
            if 0 < len(tokens) <= self.max_tokens:
                prompts.append(Prompt(item, tokens))
            else:
                size = f"{len(tokens):,} tokens" if tokens else f"{len(text):,} characters"
                prompts.append(Prompt(item, [], error=self._format_length_error(size)))
        return prompts

    def _format_length_error(self, size: str) -> str:
        shorten_hint = "the rubric and request are never cut" if self.shorten else "use --shorten"
        can_raise = self.max_tokens < self._max_tokens_limit
        limit_hint = "raise --max-tokens" if can_raise else "use a model with a longer context"
        return (
            f"too long: the prompt has {size} and the limit is {self.max_tokens:,} tokens; "
            f"{shorten_hint}, or {limit_hint}"
        )

    def _shorten_prompt(self, prompt: Prompt) -> Prompt:
        """Bisect for the largest length per section at which `prompt` fits `max_tokens`."""
        shortener = ItemShortener(prompt.item)
        low, high = 0, self.max_tokens * MAX_CHARACTERS_PER_TOKEN
        while high - low > max(8, low // 50):
            max_length = (low + high) // 2
            (candidate,) = self._encode_within_limit([shortener.shorten(max_length)])
            if candidate.error:
                high = max_length
            else:
                low, prompt = max_length, replace(candidate, shortened=True)
        return prompt


def _subsample_positions(span: range) -> tuple[int, ...]:
    count = min(len(span), MAX_POOLED_POSITIONS)
    return tuple(np.linspace(span.start, span.stop - 1, count).round().astype(int).tolist())
