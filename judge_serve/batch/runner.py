"""The batch runner: judges a table of any size, resuming an earlier run."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from judge_core.datasets import TableSource
from judge_core.errors import InputError, JudgeError
from judge_core.formatting import format_count
from judge_core.progress import track_progress
from judge_core.schema.rubric import RubricSource, load_rubrics
from judge_serve.batch.output import RunOutput
from judge_serve.batch.ray_executor import RayConfig, judge_on_ray
from judge_serve.batch.run_record import RunRecord
from judge_serve.batch.spool import BatchFactory, BatchResults, Spool, SpoolEntry
from judge_serve.batching import batch_by_group
from judge_serve.item_reader import ItemReader, RubricSelector
from judge_serve.judges.api import ApiJudge, CostEstimate
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import (
    collect_training_hashes,
    count_cache_hits,
    estimate_api_cost,
    iter_leaf_judges,
)
from judge_serve.options import FeedbackMode, validate_feedback_mode

logger = logging.getLogger(__name__)

MAX_REPORTED_FAILURE_REASONS = 3
GROUPING_WINDOW = 4096


@dataclass(frozen=True)
class RunSummary:
    """The result of `run`.

    Attributes:
        path: The output file.
        verdicts: The number of verdicts in the file, including failures.
        judged: How many of them this call judged, or in a dry run would judge.
        failures: The number of failed verdicts by reason, most frequent first.
        cost_estimate: The estimated cost of API calls, if the judge makes any.
        dry_run: Whether nothing was judged.
    """

    path: Path
    verdicts: int
    judged: int
    failures: Mapping[str, int] = field(default_factory=dict)
    cost_estimate: CostEstimate | None = None
    dry_run: bool = False

    @property
    def failure_count(self) -> int:
        """The number of failed verdicts."""
        return sum(self.failures.values())

    def __str__(self) -> str:
        if self.dry_run:
            plan = (
                f"The input is valid: {self.judged:,} of {format_count(self.verdicts, 'verdict')} "
                "to make."
            )
            return f"{plan} {self.cost_estimate}" if self.cost_estimate else plan
        counts = (
            f"{self.path}: {format_count(self.verdicts, 'verdict')}, {self.failure_count:,} failed"
        )
        kept_count = self.verdicts - self.judged
        lines = [counts + (f", {kept_count:,} kept from an earlier run." if kept_count else ".")]
        for reason, count in list(self.failures.items())[:MAX_REPORTED_FAILURE_REASONS]:
            lines.append(f"  {count:,} x {reason[:200]!r}")
        return "\n".join(lines)


def run(
    judge: str | Path | Judge,
    items: TableSource,
    out: str | Path,
    rubrics: RubricSource = None,
    *,
    rubric: RubricSelector = None,
    feedback: FeedbackMode = "none",
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    ray: RayConfig | None = None,
    **options: Any,
) -> RunSummary:
    """Write one verdict per item to `out`, in input order. Calling it again resumes.

    Args:
        judge: A loaded judge, or a spec for `Judge.load`.
        items: A file, a dataset id or an iterable of rows.
        out: A `.jsonl`, `.csv`, `.xlsx` or `.parquet` file.
        rubrics: A YAML file or a mapping of rubrics, in addition to those of the judge.
        rubric: The name or definition of the rubric for all rows.
        feedback: Whether to write feedback, and whether before or after the verdict.
        columns: The column of each field. The mapping of the judge's fit is the default.
        encoding: The encoding of a text file without a byte-order mark. UTF-8 by default.
        skip_invalid: Whether to write invalid rows to a file and continue.
        overwrite: Whether to replace an output that cannot be resumed.
        dry_run: Whether to stop after validating the input and estimating the cost.
        ray: Distributes the run over Ray workers.
        **options: The options of `Judge.load`, except that `cache` defaults to True.
    """
    validate_feedback_mode(feedback)
    if isinstance(judge, Judge) and (options or ray):
        raise InputError("Options and `ray` need the judge's name or path, not a loaded judge.")
    options = {"cache": True} | options
    if ray and options.get("max_cost"):
        raise InputError("Ray workers cannot share `max_cost`. Omit --ray or --max-cost.")
    spec = str(judge)
    try:
        with ExitStack() as stack:
            output = RunOutput(Path(out).expanduser(), inputs=(judge, items, rubrics))
            stack.enter_context(output.acquire_lock())
            if not overwrite:
                output.validate_existing_outputs()
            if not isinstance(judge, Judge):
                judge = stack.enter_context(Judge.load(judge, rubrics, **options))
            reader = ItemReader(
                judge.merge_rubrics(load_rubrics(rubrics)),
                rubric,
                columns=columns,
                default_columns=judge.default_columns,
                encoding=encoding,
                skip_invalid=skip_invalid,
            )
            spool_file = stack.enter_context(TemporaryFile(dir=output.path.parent))
            spool = Spool(reader.iter_items(items), spool_file)
            if not spool.item_count:
                raise InputError("There are no items to judge. Check the input.")
            judge.validate_items(entry.item for entry in spool)

            record = _build_record(judge, spool, feedback, columns)
            # Checking a model version may send a request, which a dry run never does.
            api_judges = [] if dry_run else _list_api_judges(judge)
            retry_indices = output.start_or_resume(record, spool, overwrite, api_judges)
            written_count = output.journal.line_count
            pending_count = spool.item_count - written_count + len(retry_indices)

            def iter_pending_entries() -> Iterator[SpoolEntry]:
                for entry in spool:
                    if entry.line_index >= written_count or entry.line_index in retry_indices:
                        yield entry

            estimate = None
            if pending_count:
                estimate = estimate_api_cost(
                    judge, lambda: (e.item for e in iter_pending_entries())
                )
            if dry_run:
                return RunSummary(output.path, spool.item_count, pending_count, {}, estimate, True)
            if estimate:
                logger.info("%s", estimate)
            if pending_count:
                iter_batches = _create_batch_factory(
                    judge, iter_pending_entries, pending_count, ray
                )
                results = (
                    judge_on_ray(ray, spec, judge, options, iter_batches, feedback)
                    if ray
                    else _judge_locally(judge, iter_batches, feedback)
                )
                timed_judge = None if ray else judge
                _write_results(results, output, spool.item_count, pending_count, timed_judge)
            output.finish_run(spool)
            failures = dict(Counter(output.journal.errors.values()).most_common())
            return RunSummary(output.path, spool.item_count, pending_count, failures, estimate)
    except OSError as error:
        raise InputError(
            f"Cannot write {out}: {error}. The written verdicts are kept: fix the cause, such as a "
            "full disk, and run the same command again."
        ) from error


def _list_api_judges(judge: Judge) -> list[ApiJudge]:
    return [leaf for leaf in iter_leaf_judges([judge]) if isinstance(leaf, ApiJudge)]


def _build_record(
    judge: Judge, spool: Spool, feedback: FeedbackMode, columns: Mapping[str, str] | None
) -> RunRecord:
    training_hashes = collect_training_hashes(judge)
    return RunRecord(
        judge=judge.identity,
        settings={"feedback": feedback, "rubrics": spool.rubrics_hash},
        input={"count": spool.item_count, "content": spool.content_hash},
        columns=judge.default_columns | dict(columns or {}),
        seen=training_hashes if training_hashes.rows else None,
    )


def _create_batch_factory(
    judge: Judge,
    iter_entries: Callable[[], Iterator[SpoolEntry]],
    entry_count: int,
    ray: RayConfig | None,
) -> BatchFactory:
    size = min(judge.batch_size, -(-entry_count // ray.workers)) if ray else judge.batch_size
    # Batching by group would hold paid verdicts in memory until all earlier rows are written.
    if _list_api_judges(judge):
        return lambda: batched(iter_entries(), size, strict=False)
    return lambda: batch_by_group(iter_entries(), size, lambda e: e.item.group, GROUPING_WINDOW)


def _judge_locally(
    judge: Judge, iter_batches: BatchFactory, feedback: FeedbackMode
) -> BatchResults:
    for batch in iter_batches():
        yield batch, judge.judge_batch([entry.item for entry in batch], feedback)


def _write_results(
    results: BatchResults,
    output: RunOutput,
    total_count: int,
    pending_count: int,
    timed_judge: Judge | None,
) -> None:
    """Write `results`, recording their time only if `timed_judge` computed all of them itself."""
    start_time = time.monotonic()
    try:
        with (
            closing(results),
            track_progress("Judging", total_count, total_count - pending_count) as advance_progress,
        ):
            for batch, verdicts in results:
                end_time = time.monotonic()
                is_timed = timed_judge is not None and not count_cache_hits(timed_judge)
                output.add_verdicts(batch, verdicts, end_time - start_time if is_timed else None)
                start_time = end_time
                advance_progress(len(batch))
    except JudgeError, KeyboardInterrupt:
        if line_count := output.journal.line_count:
            message = f"Wrote {line_count:,} of {total_count:,}. The same command resumes."
            logger.warning("%s", message)
        raise
    finally:
        output.journal.rewrite_failed_rows()
