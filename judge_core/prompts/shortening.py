"""Shortens an item to the passages that BM25 ranks highest for its request and responses."""

import logging
import math
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import regex

from judge_core.schema.item import Item
from judge_core.schema.rubric import Message

SHORTENING_METHOD = "bm25"
"""Part of a judge's identity. Change it whenever the selected passages change."""
TRUNCATION_MARKER = "\n[...]\n"
MAX_SENTENCE_CHARACTERS = 400
MAX_RESPONSE_QUERIES = 32
NEIGHBOR_RANK_FACTOR = 3
"""A passage next to one of rank r gets rank 3r at worst, which keeps pronouns with referents."""

# ASCII punctuation ends a sentence only before whitespace, unlike in "3.5" or "a.py".
_SENTENCE_BOUNDARY = regex.compile(r"(?:[.!?]\s|\n|(?![.!?])\p{Sentence_Terminal})\s*\K")
_FRAGMENT = regex.compile(r".{1,60}(?:\s|$)|.{1,60}", regex.DOTALL)
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Line_Break=Complex_Context}"
_WORD = regex.compile(rf"([{_UNSPACED_SCRIPTS}]+)|([^\W_{_UNSPACED_SCRIPTS}]+)")


class ItemShortener:
    """Ranks the passages of `item` once, and shortens it to any length.

    The request is never truncated: it is the input or, in a conversation, the last user turn.
    """

    def __init__(self, item: Item) -> None:
        self._item = item
        turns = () if isinstance(item.input, str) else item.input
        user_indices = [index for index, turn in enumerate(turns) if turn.role == "user"]
        self._request_index = user_indices[-1] if user_indices else None
        request = turns[user_indices[-1]].content if user_indices else item.input_text
        history = [turn.content for index, turn in enumerate(turns) if index != self._request_index]

        # Each claim is a query of its own, so that all of them get evidence. Sorting makes the
        # result independent of the order of a pair.
        responses = sorted(item.responses)
        claims = [claim for response in responses for claim in _split_passages(response)]
        batches = batched(claims, math.ceil(len(claims) / MAX_RESPONSE_QUERIES) or 1, strict=False)
        queries = [request, " ".join([request, *responses]), *map(" ".join, batches)]
        self._history = _Section(history, queries, keep_ends=True)
        self._context = _Section(item.context, queries)
        self._reference = _Section(item.reference, queries)
        self._responses = [_Section([text], [request], keep_ends=True) for text in item.responses]

    def shorten(self, max_characters: int) -> Item:
        """Truncate the history, context, references and each response to `max_characters`."""
        item = self._item
        if not isinstance(item.input, str):
            contents = self._history.select_texts(max_characters)
            if self._request_index is not None:
                contents.insert(self._request_index, item.input[self._request_index].content)
            turns = tuple(
                Message(role=turn.role, content=content)
                for turn, content in zip(item.input, contents, strict=True)
                if content
            )
            item = replace(item, input=turns)
        item = replace(
            item,
            context=tuple(filter(None, self._context.select_texts(max_characters))),
            reference=tuple(filter(None, self._reference.select_texts(max_characters))),
        )
        responses = [section.select_texts(max_characters)[0] for section in self._responses]
        if item.rubric.is_pairwise:
            return replace(item, response_a=responses[0], response_b=responses[1])
        return replace(item, response=responses[0])


class _Section:
    """Texts that share a length budget, such as the chunks of a context."""

    def __init__(
        self, texts: Sequence[str], queries: Sequence[str], keep_ends: bool = False
    ) -> None:
        self._texts = list(texts)
        self._passages = [
            (text_index, passage)
            for text_index, text in enumerate(texts)
            for passage in _split_passages(text)
        ]
        passages = [passage for _, passage in self._passages]
        self._order = _rank_passages(passages, queries, keep_ends)
        self._cumulative_lengths = np.cumsum([len(passages[index]) for index in self._order])

    def select_texts(self, max_characters: int) -> list[str]:
        """Return each text's selected passages in their original order; "" if it has none."""
        count = max(1, int(self._cumulative_lengths.searchsorted(max_characters, side="right")))
        if count >= len(self._passages):
            return list(self._texts)
        parts: list[list[str]] = [[] for _ in self._texts]
        next_index = text_index = 0
        for index in sorted(self._order[:count]):
            text_index, passage = self._passages[index]
            parts[text_index].append(
                passage if index == next_index else TRUNCATION_MARKER + passage
            )
            next_index = index + 1
        if next_index < len(self._passages):
            parts[text_index].append(TRUNCATION_MARKER)
        return ["".join(text_parts) for text_parts in parts]


def _split_passages(text: str) -> list[str]:
    """Split `text` into sentences, and very long ones into fragments. No character is lost."""
    passages: list[str] = []
    for sentence in filter(None, _SENTENCE_BOUNDARY.split(text)):
        is_long = len(sentence) > MAX_SENTENCE_CHARACTERS
        passages += _FRAGMENT.findall(sentence) if is_long else [sentence]
    return passages


def _extract_terms(text: str) -> list[str]:
    """Return character n-grams, which need no stemmer or word segmenter in any language."""
    terms = []
    for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        source, size = (unspaced, 2) if unspaced else (f" {word} ", 4)
        terms += [source[start : start + size] for start in range(max(1, len(source) - size + 1))]
    return terms


def _rank_passages(passages: list[str], queries: Sequence[str], keep_ends: bool) -> list[int]:
    """Return the indices of `passages` by their best rank under any of `queries`.

    Ties go to passages near either end. With `keep_ends`, the first and the last come first.
    """
    count = len(passages)
    corpus = [_extract_terms(passage) for passage in passages]
    ranks = np.full(count, np.inf)
    if count > 1 and any(corpus):
        import bm25s

        logging.getLogger("bm25s").setLevel(logging.WARNING)  # It enables DEBUG on import.
        retriever = bm25s.BM25(auto_compile=False)
        retriever.index(corpus, show_progress=False)
        for query in queries:
            if terms := list(dict.fromkeys(_extract_terms(query))):
                scores = retriever.get_scores(terms)
                query_ranks = 1 + np.argsort(np.argsort(-scores, kind="stable"))
                ranks = np.minimum(ranks, np.where(scores > 0, query_ranks, np.inf))
        neighbor_ranks = np.minimum(np.r_[np.inf, ranks[:-1]], np.r_[ranks[1:], np.inf])
        ranks = np.minimum(ranks, NEIGHBOR_RANK_FACTOR * neighbor_ranks)
    end_distances = np.minimum(np.arange(count), np.arange(count)[::-1])
    if keep_ends:
        ranks[end_distances == 0] = 0
    return np.lexsort((end_distances, ranks)).tolist()
