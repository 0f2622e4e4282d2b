"""Inputs and outputs of label scoring and text generation. Importing this loads no torch."""

from dataclasses import dataclass
from typing import Literal

Precision = Literal["auto", "bfloat16", "float32"]

Optimizations = frozenset[str]
"""The optional implementations that a forward pass uses."""
COMPILE, CUDA_GRAPHS, FLEX_ATTENTION = "torch.compile", "CUDA graph replay", "FlexAttention"

SAMPLING_TEMPERATURE = 0.7
FREQUENCY_PENALTY = 0.3
"""Subtracted from a token's logit for each earlier occurrence. Small models loop without it."""


@dataclass(frozen=True, slots=True)
class Query:
    """A token sequence to score.

    Attributes:
        tokens: The prompt's token ids.
        label_ids: The candidates for the next token.
        target_range: Indices of the tokens that contribute to the language-modeling loss.
        pooled_positions: Indices into `tokens`. The mean of the logits of `pooled_label_ids` at
            these positions is added to the logits of `label_ids`.
        pooled_label_ids: A token id for each of `label_ids`, or empty for no pooling.
    """

    tokens: list[int]
    label_ids: tuple[int, ...] = ()
    target_range: range = range(0)
    pooled_positions: tuple[int, ...] = ()
    pooled_label_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class StopCondition:
    """Generation stops at the string `text` or at any of `token_ids`."""

    text: str
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    """A prompt to continue. `seed` 0 selects greedy decoding; any other value, sampling."""

    tokens: list[int]
    max_new_tokens: int
    seed: int = 0


@dataclass(frozen=True, slots=True)
class GenerationOutput:
    """Generated text. `is_truncated` means that generation reached `max_new_tokens`."""

    text: str
    token_count: int
    is_truncated: bool
