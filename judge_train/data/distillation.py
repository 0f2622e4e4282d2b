"""Distillation: extend a small golden set with a teacher judge's labels and critiques."""

import logging
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from judge_core.errors import EngineError, InputError
from judge_core.filesystem import hash_json
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics
from judge_serve.factory import load_judge
from judge_serve.judges.base import Judge
from judge_serve.judges.engine import EngineJudge
from judge_serve.judges.ensemble import estimate_api_cost
from judge_serve.options import JudgeOptions
from judge_train.config import FitConfig
from judge_train.data.critiques import (
    add_verdict_feedback,
    iter_critiques,
    matches_gold_label,
    needs_critique,
)
from judge_train.data.label_correction import TEACHER_LABEL_KEY
from judge_train.data.teacher import iter_teacher_labels

logger = logging.getLogger(__name__)

DEFAULT_MAX_UNLABELED = 2000


def select_pool_items(
    pool: Sequence[Item], examples: Sequence[Example], test: Sequence[Example], max_count: int
) -> list[Item]:
    """Return the distinct items of `pool` that the teacher should label.

    Args:
        pool: The unlabelled items.
        examples: The golden set. Its labels take precedence, so its rows are excluded.
        test: A separate test set. Items on its inputs or in its groups are excluded.
        max_count: The maximum length of the result. Groups are sampled by hash.
    """
    if max_count < 1:
        raise InputError(f"--max-unlabeled must be at least 1, got {max_count}.")
    rubrics = {example.item.rubric for example in examples if example.label_source == "human"}
    if not rubrics:
        raise InputError(
            "--teacher needs human labels to correct and test against, but every golden row has "
            "`label_source: model`. Label about 30 rows first; `judge review` selects them."
        )
    test_hashes = TrainingDataHashes.from_items([example.item for example in test])
    test_groups = {example.item.group for example in test}
    row_keys = {(example.item.rubric, example.item.row_hash) for example in examples}
    item_keys = {example.item.key for example in (*examples, *test)}
    items, skipped_counts = [], Counter[str]()
    for item in pool:
        if item.rubric not in rubrics:
            skipped_counts["under a rubric without human labels"] += 1
        elif (item.rubric, item.row_hash) in row_keys or item.is_few_shot_example:
            skipped_counts["already labelled or duplicated"] += 1
        elif item.group in test_groups or test_hashes.has_input(item):
            skipped_counts["on test inputs"] += 1
        else:
            row_keys.add((item.rubric, item.row_hash))
            # Two files may each number their rows from 1.
            is_id_taken = item.key in item_keys
            items.append(
                replace(item, id=f"{item.id}-{item.row_hash[:8]}") if is_id_taken else item
            )
    if len(items) > max_count:
        skipped_counts[f"over --max-unlabeled {max_count}"] = len(items) - max_count
        items = sorted(items, key=lambda item: hash_json(item.group))[:max_count]
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items())
    if not items:
        raise InputError(f"--unlabeled has no row for the teacher: {reasons or 'it is empty'}.")
    if reasons:
        logger.warning(f"Skipping rows of --unlabeled: {reasons}.")
    return items


def distill_teacher(
    teacher: str | Path | Judge,
    examples: Sequence[Example],
    items: Sequence[Item],
    rubrics: Rubrics,
    config: FitConfig,
    options: dict[str, Any],
) -> tuple[list[Example], dict[str, Any]]:
    """Load `teacher` with the fit's judge `options`, and call `add_teacher_rows`.

    Returns:
        The rows, and `options` with the teacher's cost deducted from `max_cost`.
    """
    with_critiques = bool(config.feedback_weight)
    if isinstance(teacher, Judge):
        return add_teacher_rows(examples, items, teacher, with_critiques), options
    # With the cache, a resumed fit does not pay for the teacher's replies again.
    overrides = {"cache": True, "shorten": config.shorten or None, "max_tokens": config.max_tokens}
    teacher_options = JudgeOptions.model_validate(options | overrides)
    with load_judge(str(teacher), rubrics, teacher_options) as judge:
        rows = add_teacher_rows(examples, items, judge, with_critiques)
    if teacher_options.max_cost:
        # `max_cost` must be positive. The smallest float still rejects every paid call.
        options = options | {"max_cost": max(teacher_options.budget.remaining, sys.float_info.min)}
    return rows, options


def add_teacher_rows(
    examples: Sequence[Example], items: Sequence[Item], teacher: Judge, with_critiques: bool
) -> list[Example]:
    """Return `examples` followed by the rows that `teacher` labelled.

    The teacher also judges the human-labelled rows, for `correct_teacher_labels`.

    Args:
        examples: The golden set. Its labels and existing critiques are unchanged.
        items: The result of `select_pool_items`.
        teacher: The judge that labels `items`.
        with_critiques: Whether the teacher writes a critique for every row that has none.
    """
    rows = {example.item.key: example for example in examples}
    human_items = [example.item for example in examples if example.label_source == "human"]
    if estimate := estimate_api_cost(teacher, lambda: [*human_items, *items]):
        logger.info(f"Teacher: {estimate}")
    errors = []
    for verdict, teacher_row in iter_teacher_labels(
        teacher, [*human_items, *items], "after" if with_critiques else "none"
    ):
        if teacher_row is None:
            if verdict.key not in rows:
                errors.append(verdict.error or "it could not decide")
            continue
        row = rows.get(verdict.key, teacher_row)
        if needs_critique(row) and matches_gold_label(verdict, row):
            row = add_verdict_feedback(row, verdict)
        extra = {**row.item.extra, TEACHER_LABEL_KEY: verdict.label}
        rows[verdict.key] = replace(row, item=replace(row.item, extra=extra))
    if len(errors) == len(items):
        raise EngineError(f"The teacher labelled none of the {len(items):,} items: {errors[0]}")
    if errors:
        logger.warning(
            f"The teacher failed on {len(errors):,} of {len(items):,} items: {errors[0]}"
        )
    # Where the teacher disagreed with a human label, it is asked to explain that label instead.
    if with_critiques and isinstance(teacher, EngineJudge):
        for row, _ in iter_critiques(teacher, [rows[item.key] for item in human_items]):
            rows[row.item.key] = row
    return list(rows.values())
