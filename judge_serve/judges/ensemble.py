"""The base class of panels and cascades, and functions that traverse their members."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import batched

from pydantic import BaseModel, ConfigDict, Field

from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.engines.cache import CachedEngine
from judge_serve.judges.api import ApiJudge, CostEstimate
from judge_serve.judges.base import Judge
from judge_serve.judges.engine import EngineJudge
from judge_serve.judges.recorded import RecordedJudge
from judge_serve.options import FeedbackMode

logger = logging.getLogger(__name__)


class RemoteMember(BaseModel):
    """A member that is served by `judge serve`.

    Attributes:
        url: The service's URL.
        key_env: The environment variable that holds its API key. None sends no key.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    url: str = Field(pattern=r"^https?://")
    key_env: str | None = Field(None, pattern=r"^\w+$")

    def __str__(self) -> str:
        return self.url


MemberSpec = str | RemoteMember
MemberLoader = Callable[[MemberSpec, Rubrics], Judge]


class Ensemble(Judge):
    """A judge that is composed of `members`.

    Attributes:
        samples: The maximum number of verdicts that each member gives on an item.
    """

    samples = 1

    def __init__(self, members: Sequence[Judge]) -> None:
        self.members = list(members)
        self.rubrics = {
            name: rubric for member in reversed(members) for name, rubric in member.rubrics.items()
        }
        # The batch size of recorded verdicts is arbitrarily large, so it is ignored.
        live_members = [member for member in members if member.accepts_new_items] or members
        self.batch_size = max(member.batch_size for member in live_members)
        self.accepts_new_items = all(member.accepts_new_items for member in members)
        self.source_paths = tuple(path for member in members for path in member.source_paths)
        # A training row of any member must be excluded from the evaluation of the ensemble.
        if manifests := [member.manifest for member in members if member.manifest]:
            self.manifest = manifests[0].model_copy(
                update={"seen": collect_training_hashes(self), "metrics": {}}
            )

    @property
    def is_alive(self) -> bool:
        return all(member.is_alive for member in self.members)

    def judge_all(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        if items and (cost_estimate := estimate_api_cost(self, lambda: items)):
            logger.info("%s", cost_estimate)
        return super().judge_all(items, feedback, sample)

    def start(self) -> None:
        for member in self.members:
            member.start()

    def close(self) -> None:
        close_judges(self.members)


def judge_in_batches(
    member: Judge, items: Sequence[Item], feedback: FeedbackMode, sample: int
) -> list[Verdict]:
    """Judge `items` in batches of `member.batch_size`, which bounds the member's memory use."""
    batches = batched(items, member.batch_size, strict=False)
    return [verdict for batch in batches for verdict in member.judge_batch(batch, feedback, sample)]


def collect_training_hashes(judge: Judge) -> TrainingDataHashes:
    """Return the training data hashes of `judge`, its members and the judges of recorded files."""
    hashes = TrainingDataHashes()
    for leaf in iter_leaf_judges([judge]):
        if isinstance(leaf, RecordedJudge):
            hashes |= leaf.provenance.seen or TrainingDataHashes()
        elif leaf.manifest:
            hashes |= leaf.manifest.seen
    return hashes


def estimate_api_cost(judge: Judge, get_items: Callable[[], Iterable[Item]]) -> CostEstimate | None:
    """Estimate the cost of judging `get_items()`, assuming that a cascade escalates every row.

    Returns None if `judge` calls no API.
    """
    if isinstance(judge, ApiJudge):
        return judge.estimate_cost(get_items())
    if not isinstance(judge, Ensemble):
        return None
    member_estimates = (estimate_api_cost(member, get_items) for member in judge.members)
    estimates = [estimate for estimate in member_estimates if estimate] * judge.samples
    return sum(estimates[1:], estimates[0]) if estimates else None


def count_cache_hits(judge: Judge) -> int:
    """Return the number of engine outputs that `judge` has read from the cache."""
    engines = (leaf.engine for leaf in iter_leaf_judges([judge]) if isinstance(leaf, EngineJudge))
    return sum(engine.hit_count for engine in engines if isinstance(engine, CachedEngine))


def iter_leaf_judges(judges: Iterable[Judge]) -> Iterator[Judge]:
    """Yield `judges`, with each panel or cascade replaced recursively by its members."""
    for judge in judges:
        yield from iter_leaf_judges(judge.members) if isinstance(judge, Ensemble) else [judge]


def close_judges(judges: Iterable[Judge]) -> None:
    """Close all `judges`, even if closing one of them fails."""
    with ExitStack() as stack:
        for judge in judges:
            stack.callback(judge.close)
