"""A judge's output for one item."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from judge_core.schema.item import Item
from judge_core.schema.rubric import Label


class Usage(BaseModel):
    """Token counts, summed over all model calls for one verdict."""

    input_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


class Verdict(BaseModel):
    """A judge's output for one item.

    Attributes:
        id: The item's id.
        rubric: The rubric's name.
        label: The predicted label. None only together with `error`: a failure is never a tie, a
            zero or a default.
        error: Why there is no label.
        probs: The probability of each label.
        score: The expected value, for a score rubric.
        orders: For a pair, the label from each presentation order, in the item's A and B.
        feedback: The judge's explanation.
        calibrated: Whether `probs` are calibrated.
        shortened: Whether the item's text was shortened to fit the prompt.
        usage: The token counts.
        details: Judge-specific metadata, such as a cascade's stage or a panel's votes.
        item_hash: The `fingerprint` of the judged item.
        rubric_hash: The `fingerprint` of its rubric.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    id: str
    rubric: str
    label: Label | float | None = None
    error: str | None = None
    probs: dict[str, float] | None = None
    score: float | None = None
    orders: dict[str, Label | None] | None = None
    feedback: str | None = None
    calibrated: bool | None = None
    shortened: bool | None = None
    usage: Usage | None = None
    details: dict[str, Any] | None = None
    item_hash: str | None = None
    rubric_hash: str | None = None

    @classmethod
    def from_item(cls, item: Item, **fields: Any) -> Verdict:
        """Build a verdict on `item` from `fields`, with the hashes that detect a stale verdict."""
        return cls(
            id=item.id,
            rubric=item.rubric.name,
            item_hash=item.fingerprint,
            rubric_hash=item.rubric.fingerprint,
            **fields,
        )

    @classmethod
    def from_error(cls, item: Item, error: str) -> Verdict:
        """Build a failed verdict on `item` with the message `error`."""
        return cls.from_item(item, error=error)

    @property
    def key(self) -> tuple[str, str]:
        """The id and rubric name, equal to the item's `key`."""
        return self.id, self.rubric

    @property
    def confidence(self) -> float | None:
        """The probability of the predicted label."""
        return self.probs.get(str(self.label), 0.0) if self.probs else None

    def to_row(self) -> dict[str, Any]:
        """Return the verdict as a JSON Lines row. Of its None fields, only `label` is kept."""
        required_fields = {"id": self.id, "rubric": self.rubric, "label": self.label}
        return required_fields | self.model_dump(exclude_none=True)
