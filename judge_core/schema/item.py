"""Items to be judged, and labelled examples."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

from judge_core.filesystem import hash_json
from judge_core.schema.rubric import SWAPPED_LABELS, FewShotExample, Label, Message, Rubric

AnnotationSource = Literal["human", "model"]
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


@dataclass(frozen=True, slots=True, kw_only=True)
class Item:
    """One response, or one pair of responses, under one rubric. It has no label to leak.

    Attributes:
        id: The row's id, unique for each rubric.
        rubric: The rubric to apply.
        input: The request, as text or as a conversation.
        response: The response, unless the rubric is pairwise.
        response_a: The first response of a pair.
        response_b: The second response of a pair.
        context: Passages that the response should be based on.
        reference: Reference answers.
        variables: The name and value of each `{{ NAME }}` placeholder of the rubric.
        group: Items of one group share a split and a bootstrap cluster. Defaults to `input_hash`.
        system: The name of the system that produced `response`.
        system_a: The name of the system that produced `response_a`.
        system_b: The name of the system that produced `response_b`.
        extra: The row's other columns.
    """

    id: str
    rubric: Rubric
    input: str | tuple[Message, ...] = ""
    response: str | None = None
    response_a: str | None = None
    response_b: str | None = None
    context: tuple[str, ...] = ()
    reference: tuple[str, ...] = ()
    variables: tuple[tuple[str, str], ...] = ()
    # No judge is shown the fields below.
    group: str = ""
    system: str | None = None
    system_a: str | None = None
    system_b: str | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if not self.group:
            object.__setattr__(self, "group", self.input_hash)

    @property
    def key(self) -> tuple[str, str]:
        """The id and rubric name, which match an item with its verdict."""
        return self.id, self.rubric.name

    @property
    def responses(self) -> tuple[str, ...]:
        """The response, or both responses of a pair."""
        return _get_responses(self)

    @property
    def input_text(self) -> str:
        """The input, with a conversation flattened to `role: content` lines."""
        return _flatten_input(self)

    @property
    def input_hash(self) -> str:
        """The hash of the input and context, ignoring case and whitespace."""
        return hash_json([normalize_text(text) for text in (self.input_text, *self.context)])

    @property
    def content_hash(self) -> str:
        """The hash of the exact texts that a judge is shown, apart from the rubric."""
        return hash_json(
            [self.input_text, self.context, self.reference, self.responses, *self.variables]
        )

    @property
    def fingerprint(self) -> str:
        """The hash of all judged texts and their roles, which ties a verdict to this item.

        It ignores what saving a table can change: line endings, leading and trailing whitespace,
        and Unicode composition.
        """
        if isinstance(self.input, str):
            turns = ["user", self.input]
        else:
            turns = [text for turn in self.input for text in (turn.role, turn.content)]
        sections = (turns, self.context, self.reference, self.responses, *self.variables)
        content = "\x01".join(["\0".join(map(str.strip, texts)) for texts in sections])
        content = unicodedata.normalize("NFC", content.replace("\r\n", "\n"))
        return hashlib.sha256(content.encode(errors="surrogatepass")).hexdigest()[:16]

    @property
    def row_hash(self) -> str:
        """A hash that is independent of the id, reference, rubric and order of responses."""
        return hash_json(
            [self.input_hash, sorted(map(normalize_text, self.responses)), *self.variables]
        )

    @property
    def is_few_shot_example(self) -> bool:
        """Whether this item is one of the labelled `examples` in its rubric's prompt."""
        return any(_matches_example(self, example) for example in self.rubric.examples)

    def is_swap_of(self, other: Item) -> bool:
        """Return whether `other` has the same two responses in the opposite order."""
        responses, other_responses = (
            list(map(normalize_text, item.responses)) for item in (self, other)
        )
        return responses != other_responses and responses[::-1] == other_responses

    def swap_responses(self) -> Item:
        """Return a copy with responses A and B exchanged."""
        return replace(
            self,
            response_a=self.response_b,
            response_b=self.response_a,
            system_a=self.system_b,
            system_b=self.system_a,
        )

    def to_row(self, *, inline_rubric: bool = False) -> dict[str, Any]:
        """Return the canonical JSON Lines row, with the whole rubric if `inline_rubric` is set."""
        turns = self.input if isinstance(self.input, str) else [m.model_dump() for m in self.input]
        row = {
            "id": self.id,
            "group": self.group,
            "rubric": self.rubric.to_dict() if inline_rubric else self.rubric.name,
            "input": turns,
            "context": _unwrap_texts(self.context),
            "reference": _unwrap_texts(self.reference),
            "response": self.response,
            "response_a": self.response_a,
            "response_b": self.response_b,
            "variables": dict(self.variables) or None,
            "system": self.system,
            "system_a": self.system_a,
            "system_b": self.system_b,
        }
        return {**self.extra, **{name: value for name, value in row.items() if value is not None}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Example:
    """An item with its labels. Each is a label of the rubric, or a fractional score.

    Attributes:
        item: The labelled item.
        labels: The label from each rater.
        label: The adjudicated label, which takes precedence over `labels`.
        feedback: A critique that explains the label.
        label_source: Whether people or a model produced the labels.
        feedback_source: Whether people or a model wrote `feedback`.
        location: The file and row, for error messages.
    """

    item: Item
    labels: Mapping[str, Label | float] = field(default_factory=dict)
    label: Label | float | None = None
    feedback: str | None = None
    label_source: AnnotationSource = "human"
    feedback_source: AnnotationSource = "human"
    location: str = field(default="", compare=False)

    @property
    def votes(self) -> list[Any]:
        """The adjudicated label alone, or else the raters' labels."""
        return list(self.labels.values()) if self.label is None else [self.label]

    @property
    def gold_label(self) -> Any:
        """The mean score or the majority label of `votes`. None if there is no majority."""
        votes = self.votes
        if len(votes) == 1:
            return votes[0]
        if self.item.rubric.kind == "score":
            return fmean(votes)
        label, count = Counter(votes).most_common(1)[0]
        return label if 2 * count > len(votes) else None

    @property
    def target_probs(self) -> list[float]:
        """The fraction of `votes` for each label. A fractional score is split linearly."""
        labels, votes = self.item.rubric.labels, self.votes
        if self.item.rubric.kind == "score":
            return [fmean(max(0, 1 - abs(vote - level)) for vote in votes) for level in labels]
        return [votes.count(label) / len(votes) for label in labels]

    def swap_responses(self) -> Example:
        """Return the pair in the other order, without `feedback`, which names the old order."""
        return replace(
            self,
            item=self.item.swap_responses(),
            labels={rater: SWAPPED_LABELS[vote] for rater, vote in self.labels.items()},
            label=SWAPPED_LABELS[self.label],
            feedback=None,
        )

    def to_row(self, *, inline_rubric: bool = False) -> dict[str, Any]:
        """Return the canonical JSON Lines row, with the whole rubric if `inline_rubric` is set."""
        annotations = {
            "labels": dict(self.labels) or None,
            "label": self.label,
            "feedback": self.feedback,
            "label_source": "model" if self.label_source == "model" else None,
            "feedback_source": "model" if self.feedback_source == "model" else None,
        }
        row = self.item.to_row(inline_rubric=inline_rubric)
        return row | {name: value for name, value in annotations.items() if value is not None}


def normalize_text(text: str) -> str:
    """Return `text` with case, whitespace, quote style and Unicode form normalised."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_STRAIGHT_QUOTES)
    return " ".join(text.casefold().split())


def _unwrap_texts(texts: tuple[str, ...]) -> str | list[str] | None:
    return texts[0] if len(texts) == 1 else list(texts) or None


def _flatten_input(row: Item | FewShotExample) -> str:
    if isinstance(row.input, str):
        return row.input
    return "\n".join(f"{turn.role}: {turn.content}" for turn in row.input)


def _get_responses(row: Item | FewShotExample) -> tuple[str, ...]:
    if row.response_a is not None and row.response_b is not None:
        return row.response_a, row.response_b
    return (row.response or "",)


def _matches_example(item: Item, example: FewShotExample) -> bool:
    example_texts, item_texts = (
        (normalize_text(_flatten_input(row)), sorted(map(normalize_text, _get_responses(row))))
        for row in (example, item)
    )
    return example_texts == item_texts
