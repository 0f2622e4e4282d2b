"""An ensemble that aggregates the votes of several judges, or repeated samples of one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.schema.calibration import TIE_TOLERANCE
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Label, Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.judges.base import Judge
from judge_serve.judges.engine import is_permanent_error, sum_usage
from judge_serve.judges.ensemble import Ensemble, MemberLoader, MemberSpec, judge_in_batches
from judge_serve.options import FeedbackMode

Aggregation = Literal["average", "majority"]


class Panel(Ensemble):
    """Aggregates votes. A verdict needs labels from more than half of them.

    Args:
        judges: The members by name.
        combine: Whether to average the probabilities or count the labels.
        samples: The number of votes from each member.
    """

    def __init__(
        self, judges: Mapping[str, Judge], combine: Aggregation = "average", samples: int = 1
    ) -> None:
        if (vote_count := len(judges) * samples) < 2:
            raise InputError(
                f"`len(judges) * samples` must be at least 2, got {vote_count}. "
                "Add a judge to the panel, or raise `samples`."
            )
        super().__init__(list(judges.values()))
        if samples > 1 and not self.accepts_new_items:
            raise InputError("Recorded verdicts cannot be sampled again. Remove `samples`.")
        self.names = list(judges)
        self.combine = combine
        self.samples = samples

    @property
    def identity(self) -> dict[str, Any]:
        judges = {name: m.identity for name, m in zip(self.names, self.members, strict=True)}
        return {"kind": "panel", "judges": judges, "combine": self.combine, "samples": self.samples}

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        is_sampled = self.samples > 1
        # A direct verdict is deterministic: only reasoning can be sampled.
        member_feedback: FeedbackMode = "before" if is_sampled else feedback
        verdicts_by_voter = {
            f"{name}#{repeat + 1}" if is_sampled else name: judge_in_batches(
                member, items, member_feedback, sample * self.samples + repeat
            )
            for name, member in zip(self.names, self.members, strict=True)
            for repeat in range(self.samples)
        }
        return [
            self._build_verdict(item, dict(zip(verdicts_by_voter, votes, strict=True)), feedback)
            for item, *votes in zip(items, *verdicts_by_voter.values(), strict=True)
        ]

    def _build_verdict(
        self, item: Item, votes: Mapping[str, Verdict], feedback: FeedbackMode
    ) -> Verdict:
        valid_votes = [vote for vote in votes.values() if vote.label is not None]
        errors = {name: vote.error for name, vote in votes.items() if vote.label is None}
        details: dict[str, Any] = {"votes": {name: vote.label for name, vote in votes.items()}}
        if errors:
            details["errors"] = errors
        if 2 * len(valid_votes) > len(votes):
            verdict = _aggregate_votes(item, valid_votes, self.combine)
            agreeing = [vote for vote in valid_votes if vote.label == verdict.label]
            details["disagreement"] = 1 - len(agreeing) / len(valid_votes)
            if item.rubric.kind == "score":
                details["spread"] = pstdev(map(_get_score, valid_votes))
            if feedback != "none":
                verdict.feedback = next((vote.feedback for vote in agreeing if vote.feedback), None)
        else:
            message = f"{len(errors)} of {len(votes)} votes failed: {next(iter(errors.values()))}"
            verdict = Verdict.from_error(item, message)
        retryable_count = sum(not is_permanent_error(votes[name]) for name in errors)
        can_recover = retryable_count and 2 * (len(valid_votes) + retryable_count) > len(votes)
        if verdict.error and not can_recover:
            details["lasting"] = True
        verdict.details = details
        verdict.shortened = any(vote.shortened for vote in valid_votes) or None
        verdict.usage = sum_usage([vote.usage for vote in votes.values()])
        return verdict


def _aggregate_votes(item: Item, votes: Sequence[Verdict], combine: Aggregation) -> Verdict:
    rubric = item.rubric
    probs = mean_probs = _average_vectors([_get_probs(item, vote) for vote in votes])
    if combine == "majority":
        probs = _average_vectors([_encode_one_hot(item, vote) for vote in votes])
    top_indices = _find_top_indices(probs, range(len(probs)))
    label: Label
    score = None
    if rubric.kind == "score":
        score = mean_score = fmean(map(_get_score, votes))
        nearest_index = min(
            range(len(probs)) if combine == "average" else top_indices,
            key=lambda index: (abs(int(rubric.labels[index]) - mean_score), -mean_probs[index]),
        )
        label = rubric.labels[nearest_index]
        if combine == "majority" and len(top_indices) == 1:
            score = float(label)
    elif len(top_indices := _find_top_indices(mean_probs, top_indices)) == 1:
        label = rubric.labels[top_indices[0]]
    elif rubric.is_pairwise:
        label = "tie"
    else:
        return Verdict.from_error(item, "the panel is split evenly")
    label_probs = dict(zip(map(str, rubric.labels), probs, strict=True))
    return Verdict.from_item(item, label=label, probs=label_probs, score=score, calibrated=False)


def _find_top_indices(weights: Sequence[float], candidates: Sequence[int]) -> list[int]:
    max_weight = max(weights[index] for index in candidates)
    return [index for index in candidates if max_weight - weights[index] < TIE_TOLERANCE]


def _average_vectors(vectors: Sequence[Sequence[float]]) -> list[float]:
    return [fmean(column) for column in zip(*vectors, strict=True)]


def _get_score(vote: Verdict) -> float:
    return float(vote.label or 0) if vote.score is None else vote.score


def _encode_one_hot(item: Item, vote: Verdict) -> list[float]:
    if item.rubric.is_pairwise and vote.label not in item.rubric.labels:
        return [0.5, 0.5]  # A tie under `ties: false`.
    return Example(item=item, label=vote.label).target_probs


def _get_probs(item: Item, vote: Verdict) -> list[float]:
    if vote.probs:
        return [vote.probs.get(str(label), 0.0) for label in item.rubric.labels]
    return _encode_one_hot(item, vote)


class PanelConfig(BaseModel):
    """The `panel:` mapping of a YAML judge. `Panel` documents its fields."""

    model_config = ConfigDict(extra="forbid")

    judges: dict[str, MemberSpec] = Field(min_length=1)
    combine: Aggregation = "average"
    samples: int = Field(1, ge=1, le=100)

    @field_validator("judges", mode="before")
    @classmethod
    def _name_listed_judges(cls, judges: Any) -> Any:
        if not isinstance(judges, list):
            return judges
        by_name = {
            str(spec.get("url") if isinstance(spec, dict) else spec): spec for spec in judges
        }
        if len(by_name) < len(judges):
            raise ValueError("a judge is listed twice; use `samples` to repeat one")
        return by_name


def load_panel(body: Any, path: Path, rubrics: Rubrics, load_member: MemberLoader) -> Panel:
    """Create the panel that `body`, the `panel:` mapping of the file at `path`, describes."""
    config = validate_model(PanelConfig, body, f"{path}: panel")
    judges = {name: load_member(spec, rubrics) for name, spec in config.judges.items()}
    return Panel(judges, config.combine, config.samples)
