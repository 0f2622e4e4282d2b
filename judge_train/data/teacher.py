"""Labelling of an unlabelled pool by a teacher judge."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from judge_core.datasets import TableSource, read_items
from judge_core.errors import EngineError
from judge_core.filesystem import hash_json
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import RubricSource, load_rubrics
from judge_core.schema.verdict import Verdict
from judge_eval.analysis.filters import TEACHER_COLUMN
from judge_serve.batching import iter_index_batches
from judge_serve.engines.cache import get_verdict_identity
from judge_serve.judges.base import Judge
from judge_serve.options import FeedbackMode
from judge_train.data.critiques import add_verdict_feedback, log_api_cost, open_cached_judge
from judge_train.data.output import WriteSummary, read_previous_output, write_examples


def label_pool(
    pool: TableSource,
    judge: str | Path | Judge,
    out: str | Path,
    rubrics: RubricSource = None,
    *,
    feedback: FeedbackMode = "none",
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> WriteSummary:
    """Write the items of `pool` to `out` as golden rows with `label_source: model`.

    Args:
        pool: The unlabelled rows, or their file.
        judge: The teacher.
        out: The .jsonl file to write. A rerun keeps the rows in it.
        rubrics: The rubrics that the rows name.
        feedback: Whether the teacher writes a critique, before or after its verdict.
        columns: See `ReadOptions`, also for `encoding` and `skip_invalid`.
        overwrite: Whether to replace `out` instead of resuming it.
        **options: Passed to `Judge.load`. The cache is on unless `cache=False`.
    """
    out = Path(out)
    # An existing output is resumed, not rejected.
    validate_output_paths([out], [pool, judge, rubrics], overwrite=True)
    with open_cached_judge(judge, rubrics, options) as teacher:
        all_rubrics = teacher.rubrics | load_rubrics(rubrics)
        pool_items = read_items(
            pool,
            all_rubrics,
            columns=columns,
            encoding=encoding,
            skip_invalid=skip_invalid,
            default_columns=teacher.default_columns,
        )
        identity = get_verdict_identity(teacher.identity)
        name = identity.get("model", identity["kind"])
        tags = {
            rubric: f"{name} {hash_json([identity, rubric.fingerprint, feedback])[:8]}"
            for rubric in {item.rubric for item in pool_items}
        }
        items = {
            item.key: replace(item, extra={**item.extra, TEACHER_COLUMN: tags[item.rubric]})
            for item in pool_items
        }

        def is_from_this_run(example: Example) -> bool:
            item = example.item
            return item == items.get(item.key) and (
                item.extra.get(TEACHER_COLUMN) == tags[item.rubric]
            )

        rows = read_previous_output(out, all_rubrics, is_from_this_run, overwrite)
        summary, errors = WriteSummary(out), []
        summary.outcomes["labelled earlier"] = len(rows)
        pending = [item for key, item in items.items() if key not in rows]
        log_api_cost(teacher, pending)
        try:
            for verdict, example in iter_teacher_labels(teacher, pending, feedback):
                if example:
                    rows[example.item.key] = example
                    summary.outcomes["labelled by the teacher"] += 1
                elif verdict.error:
                    errors.append(verdict.error)
                    summary.outcomes["left out: the teacher failed; a rerun tries again"] += 1
                else:
                    summary.outcomes["left out: the teacher could not decide"] += 1
        finally:
            if rows:
                write_examples(out, [rows[key] for key in items if key in rows], all_rubrics)
    if not rows:
        reason = errors[0] if errors else "it could not decide"
        raise EngineError(f"The teacher labelled none of the {len(items):,} items: {reason}")
    summary.rows = len(rows)
    return summary


def iter_teacher_labels(
    teacher: Judge, items: Sequence[Item], feedback: FeedbackMode
) -> Iterator[tuple[Verdict, Example | None]]:
    """Yield the verdict on each of `items`, in any order, with the model-labelled row.

    The row is None if the verdict is an error, or a tie under a rubric without ties.
    """
    teacher.validate_items(items)
    for indices in iter_index_batches(items, teacher.batch_size, "Labelling"):
        batch = [items[index] for index in indices]
        for item, verdict in zip(batch, teacher.judge_batch(batch, feedback), strict=True):
            if verdict.label is None or (
                verdict.label == "tie" and "tie" not in item.rubric.labels
            ):
                yield verdict, None
            else:
                example = Example(item=item, label=verdict.label, label_source="model")
                yield verdict, add_verdict_feedback(example, verdict)
