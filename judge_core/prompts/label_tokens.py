"""Token ids of the model's reply: cues, labels and feedback."""

from dataclasses import dataclass
from itertools import product, takewhile
from string import ascii_uppercase
from typing import TYPE_CHECKING

from judge_core.errors import InputError
from judge_core.prompts.template import PromptTemplate, get_label_names
from judge_core.schema.rubric import Rubric

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class LabelTokens:
    """The tokens of a rubric's labels after the verdict cue.

    Attributes:
        words: The text that the model writes for each label.
        word_ids: The token ids of each word.
        prefix_ids: The tokens that start every word, such as the space before a digit.
        ids: For each label, the token after `prefix_ids`, which identifies it.
    """

    words: list[str]
    word_ids: list[list[int]]
    prefix_ids: list[int]
    ids: tuple[int, ...]


def encode_continuation(tokenizer: PreTrainedTokenizerBase, prefix: str, text: str) -> list[int]:
    """Return the token ids of `text` after `prefix`. Control tokens are encoded as text."""
    prefix_ids = _encode_plain_text(tokenizer, prefix)
    joined_ids = _encode_plain_text(tokenizer, prefix + text)
    if joined_ids[: len(prefix_ids)] == prefix_ids:
        return joined_ids[len(prefix_ids) :]
    return _encode_plain_text(tokenizer, text)


def build_label_tokens(
    tokenizer: PreTrainedTokenizerBase, template: PromptTemplate, rubric: Rubric
) -> LabelTokens:
    """Tokenize `rubric`'s labels, or letter codes if no single token distinguishes them (1, 10)."""
    words = [template.label_words.get(label, label) for label in get_label_names(rubric)]
    cue = template.verdict_cue
    tokens = _tokenize_words(tokenizer, cue, words) or _tokenize_words(
        tokenizer, cue, _select_letter_codes(tokenizer, cue, len(words))
    )
    if tokens is None or len(tokens.ids) != len(words):
        raise InputError(
            f"This model's tokenizer has no distinct token for each label of {rubric.name!r}. "
            "Use fewer labels or another model."
        )
    return tokens


def _encode_plain_text(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
    # Here `split_special_tokens` would still match added tokens such as <think>.
    text = backend.normalizer.normalize_str(text) if backend.normalizer else text
    words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, 0)]
    return [token.id for word, _ in words for token in backend.model.tokenize(word)]


def _tokenize_words(
    tokenizer: PreTrainedTokenizerBase, cue: str, words: list[str]
) -> LabelTokens | None:
    word_ids = [encode_continuation(tokenizer, cue, f" {word}") for word in words]
    common_columns = takewhile(lambda column: len(set(column)) == 1, zip(*word_ids, strict=False))
    prefix_ids = [column[0] for column in common_columns]
    ids = tuple(tokens[len(prefix_ids)] for tokens in word_ids if len(tokens) > len(prefix_ids))
    return LabelTokens(words, word_ids, prefix_ids, ids) if len(set(ids)) == len(words) else None


def _select_letter_codes(tokenizer: PreTrainedTokenizerBase, cue: str, count: int) -> list[str]:
    codes = [*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))]
    lengths = {code: len(encode_continuation(tokenizer, cue, f" {code}")) for code in codes}
    min_length = min(lengths.values())
    return [code for code in codes if lengths[code] == min_length][:count]
