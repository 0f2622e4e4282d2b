"""Correction of a teacher's labels by its errors on the human-labelled rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from judge_core.schema.item import Example
from judge_core.schema.rubric import SWAPPED_LABELS
from judge_train.data.output import round_gold_label

TEACHER_LABEL_KEY = "teacher label"
"""The key in `Item.extra` under which distillation stores the teacher's label of a row."""
PRIOR_ROW_COUNT = 2
"""The weight, in rows, of the prior that the teacher is right."""
VOTE_COUNT = 20
"""A soft label is stored as this many votes."""


def correct_teacher_labels(examples: Sequence[Example]) -> list[Example]:
    """Replace each teacher label by the expected human label, given the teacher's.

    The mapping is fitted for each rubric on the human-labelled rows of `examples`, which must
    therefore contain no held-out row. Rows without `TEACHER_LABEL_KEY` are unchanged.
    """
    human_rows, teacher_indices = defaultdict(list), defaultdict(list)
    for index, example in enumerate(examples):
        if TEACHER_LABEL_KEY in example.item.extra:
            if example.label_source == "human":
                human_rows[example.item.rubric].append(example)
            else:
                teacher_indices[example.item.rubric].append(index)
    rows = list(examples)
    for rubric, indices in teacher_indices.items():
        if rubric not in human_rows:
            continue
        correct_rows = _correct_scores if rubric.kind == "score" else _correct_classes
        corrected_rows = correct_rows([rows[index] for index in indices], human_rows[rubric])
        for index, row in zip(indices, corrected_rows, strict=True):
            # The teacher's critique supports only the teacher's label.
            keeps_label = row.gold_label is not None and (
                round_gold_label(row) == round_gold_label(rows[index])
            )
            rows[index] = row if keeps_label else replace(row, feedback=None)
    return rows


def _correct_scores(teacher_rows: list[Example], human_rows: list[Example]) -> list[Example]:
    """Apply a linear regression of human on teacher scores, shrunk toward the identity."""
    teacher_scores = np.array([row.item.extra[TEACHER_LABEL_KEY] for row in human_rows], float)
    errors = np.array([row.gold_label for row in human_rows]) - teacher_scores
    mean = teacher_scores.mean()
    deviations = teacher_scores - mean
    low, high = human_rows[0].item.rubric.scale
    prior_variance = (high - low) ** 2 / 12  # Of scores that are uniform on the scale.
    offset = errors.sum() / (len(errors) + PRIOR_ROW_COUNT)
    slope = deviations @ errors / (deviations @ deviations + PRIOR_ROW_COUNT * prior_variance)
    scores = np.array([row.gold_label for row in teacher_rows])
    # A negative total slope would reverse the teacher's ranking on the evidence of few rows.
    scores = (scores + offset + max(slope, -1) * (scores - mean)).clip(low, high)
    return [
        replace(row, label=score) for row, score in zip(teacher_rows, scores.tolist(), strict=True)
    ]


def _correct_classes(teacher_rows: list[Example], human_rows: list[Example]) -> list[Example]:
    """Use the teacher's row of the smoothed confusion matrix as a soft label."""
    rubric = human_rows[0].item.rubric
    labels = rubric.labels
    counts = np.zeros((len(labels), len(labels)))
    for row in human_rows:
        counts[labels.index(row.item.extra[TEACHER_LABEL_KEY])] += row.target_probs
    if rubric.is_pairwise:  # Training uses both orders, so the correction must be symmetric.
        swapped = [labels.index(SWAPPED_LABELS[label]) for label in labels]
        counts += counts[swapped][:, swapped]
    counts += PRIOR_ROW_COUNT * np.eye(len(labels))
    cumulative_probs = counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True)
    quantiles = (np.arange(VOTE_COUNT) + 0.5) / VOTE_COUNT
    votes = {
        label: {str(vote): labels[index] for vote, index in enumerate(cdf.searchsorted(quantiles))}
        for label, cdf in zip(labels, cumulative_probs, strict=True)
    }
    return [replace(row, label=None, labels=votes[row.gold_label]) for row in teacher_rows]
