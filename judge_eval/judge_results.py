"""A judge's verdicts on a golden set, with their provenance."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judge_core.datasets import write_table
from judge_core.filesystem import hash_json
from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict
from judge_serve.batch.run_record import RunRecord
from judge_serve.judges.api import ApiJudge
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import collect_training_hashes, count_cache_hits
from judge_serve.judges.recorded import RecordedJudge
from judge_serve.options import FeedbackMode


@dataclass
class JudgeResults:
    """One judge's verdicts.

    Attributes:
        verdicts: One verdict per item.
        identity: The judge's `identity`.
        seconds: The inference time, excluding model loading. None if unknown.
        manifest: The manifest of a fitted judge.
        training_hashes: The judge's training rows, by default from `manifest`. None if empty.
    """

    verdicts: list[Verdict]
    identity: dict[str, Any]
    seconds: float | None = None
    manifest: JudgeManifest | None = None
    training_hashes: TrainingDataHashes | None = None

    def __post_init__(self) -> None:
        hashes = self.training_hashes or (self.manifest.seen if self.manifest else None)
        self.training_hashes = hashes if hashes and (hashes.rows or hashes.inputs) else None

    @property
    def is_recorded(self) -> bool:
        """Whether the verdicts were read from a file or a column."""
        return self.identity.get("kind") == "recorded"

    @property
    def fold_count(self) -> int:
        """The number of folds if the verdicts are cross-fitted, else 0."""
        return int(self.identity.get("made_by", self.identity).get("folds", 0))

    def save(self, path: Path) -> None:
        """Write the verdicts and their run record to `path`, loadable as a recorded judge."""
        write_table(path, (verdict.to_row() for verdict in self.verdicts))
        RunRecord(
            judge=self.identity,
            input={"count": len(self.verdicts)},
            seen=self.training_hashes,
            seconds=self.seconds,
            finished=True,
        ).save(path)


def collect_results(
    judge: Judge, items: Sequence[Item], feedback: FeedbackMode = "none", preload: bool = True
) -> JudgeResults:
    """Run `judge` on `items` in `feedback` mode, then close it to free its memory.

    With `preload`, the model loads before the timing starts, even if every verdict is cached.
    """
    with judge:
        hashes = collect_training_hashes(judge)
        if isinstance(judge, RecordedJudge):
            total_seconds = judge.provenance.seconds
            seconds = total_seconds and total_seconds * len(items) / len(judge)
            verdicts = judge.judge_all(items, "after")
            return JudgeResults(verdicts, judge.identity, seconds, training_hashes=hashes)
        if preload:
            judge.start()
        cache_hits, start_time = count_cache_hits(judge), time.perf_counter()
        verdicts = judge.judge_all(items, resolve_feedback_mode(judge, items, feedback))
        # Cached and recorded verdicts invalidate the timing.
        is_timed = judge.accepts_new_items and count_cache_hits(judge) == cache_hits
        seconds = time.perf_counter() - start_time if is_timed else None
        return JudgeResults(verdicts, judge.identity, seconds, judge.manifest, hashes)


def resolve_feedback_mode(
    judge: Judge, items: Sequence[Item], feedback: FeedbackMode
) -> FeedbackMode:
    """Upgrade `feedback` from `none` where it is free: an API `judge` on non-pairwise `items`."""
    is_free = isinstance(judge, ApiJudge) and not any(item.rubric.is_pairwise for item in items)
    return "before" if is_free and feedback == "none" else feedback


def get_verdict_path(directory: Path, name: str) -> Path:
    """Return the verdict file of judge `name` in the report `directory`."""
    slug = re.sub(r"[^a-z0-9_.-]+", "-", name.lower()).strip(".-")[:60]
    stem = slug if slug == name else f"{slug}-{hash_json(name)[:6]}"
    return directory / "verdicts" / f"{stem}.jsonl"
