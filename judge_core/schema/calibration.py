"""Calibration, and the conversion of label probabilities to a verdict."""

import math
from collections import Counter
from collections.abc import Sequence
from operator import not_

from pydantic import BaseModel, Field

from judge_core.schema.item import Item
from judge_core.schema.rubric import Label, Rubric
from judge_core.schema.verdict import Verdict

MIN_CALIBRATION_ROWS = 5
MIN_PROBABILITY = 1e-12
TIE_TOLERANCE = 1e-9
# Unrelated texts of one language share many trigrams, so only a high overlap may count.
SIMILARITY_EXPONENT = 4


class Calibration(BaseModel):
    """Calibrated probabilities are softmax(slope * log(p) + bias), with a further term for ties.

    Attributes:
        slope: The inverse temperature.
        bias: One logit offset per label.
        rows: The number of rows that the parameters were fitted on.
        shortened_rows: How many of those were shortened by `SHORTENING_METHOD`.
        tie_similarity_weight: The factor of `compute_tie_evidence` in a pair's tie logit.
            A judge that scores each response alone cannot see that two are nearly the same.
    """

    slope: float
    bias: list[float]
    rows: int
    # These are omitted when 0, so that stored judge identities stay valid.
    shortened_rows: int = Field(default=0, exclude_if=not_)
    tie_similarity_weight: float = Field(default=0, exclude_if=not_)

    def is_valid_for(self, shortened: bool) -> bool:
        """Return whether it was fitted on enough rows that were, or were not, `shortened`."""
        if not self.shortened_rows:
            return not shortened
        row_count = self.shortened_rows if shortened else self.rows - self.shortened_rows
        return row_count >= MIN_CALIBRATION_ROWS

    def calibrate_probs(self, item: Item, probs: Sequence[float]) -> list[float]:
        """Return the calibrated form of `probs`, the label probabilities of `item`."""
        log_probs = [math.log(max(p, MIN_PROBABILITY)) for p in probs]
        logits = [self.slope * x + b for x, b in zip(log_probs, self.bias, strict=True)]
        if self.tie_similarity_weight:
            logits[-1] += self.tie_similarity_weight * compute_tie_evidence(item, probs)
        return softmax(logits)


def compute_tie_evidence(pair: Item, probs: Sequence[float]) -> float:
    """Return a value in [0, 1] that is high if the responses are alike and `probs` are undecided.

    The similarity is a power of the Dice coefficient of character trigrams. A confident preference
    suppresses it, because one digit can decide a pair. Stored calibrations need this definition.
    """
    texts = [f" {response.strip()} " for response in pair.responses]
    first, second = (Counter(zip(text, text[1:], text[2:], strict=False)) for text in texts)
    trigram_count = first.total() + second.total()
    overlap = 2 * (first & second).total() / trigram_count if trigram_count else 1.0
    a, b = (max(p, MIN_PROBABILITY) for p in probs[:2])
    return overlap**SIMILARITY_EXPONENT * (1 - ((a - b) / (a + b)) ** 2)


def softmax(logits: Sequence[float]) -> list[float]:
    """Convert `logits` to probabilities."""
    max_logit = max(logits)
    weights = [math.exp(logit - max_logit) for logit in logits]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def average_orders(probs_by_order: Sequence[Sequence[float]]) -> list[float]:
    """Average the probabilities of a pair's two presentation orders, in the first order's labels.

    If `probs_by_order` has a single entry, it is returned unchanged.
    """
    if len(probs_by_order) == 1:
        return list(probs_by_order[0])
    first_probs, (b, a, *tie) = probs_by_order
    return [(p + q) / 2 for p, q in zip(first_probs, [a, b, *tie], strict=True)]


def select_top_label(rubric: Rubric, probs: Sequence[float]) -> Label:
    """Return the label of `rubric` with the highest of `probs`. Equal A and B give a tie."""
    if rubric.is_pairwise and abs(probs[0] - probs[1]) < TIE_TOLERANCE:
        return "tie"
    return rubric.labels[max(range(len(probs)), key=probs.__getitem__)]


def build_verdict(item: Item, probs: Sequence[float]) -> Verdict:
    """Build the verdict on `item` from `probs`, which follow the order of the rubric's labels."""
    rubric = item.rubric
    label_probs = list(zip(rubric.labels, probs, strict=True))
    return Verdict.from_item(
        item,
        label=select_top_label(rubric, probs),
        probs={str(label): p for label, p in label_probs},
        score=sum(int(label) * p for label, p in label_probs) if rubric.kind == "score" else None,
    )
