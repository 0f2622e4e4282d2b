"""Calibrate and score a verdict head from cached features, without running the base model."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from judge_core.datasets.splits import select_holdout_candidates, split_groups
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.calibration import Calibration, build_verdict
from judge_core.schema.item import Example, Item
from judge_core.schema.verdict import Verdict
from judge_eval.metrics import compute_agreement
from judge_train.calibration import calibrate_verdict, fit_calibrations
from judge_train.closed_form.features import Features
from judge_train.closed_form.head import VerdictHead, fit_verdict_head
from judge_train.data.contrasts import Contrast

LEARNING_CURVE_FRACTIONS = (0.1, 0.2, 0.4, 0.75)
MIN_LEARNING_CURVE_ROWS = 10


def calibrate_head(
    head: VerdictHead,
    examples: Sequence[Example],
    seen: TrainingDataHashes,
    shortened_items: Sequence[Item] = (),
) -> dict[str, Calibration]:
    """Fit calibrations on the out-of-fold probabilities of `head`, which was fitted on `examples`.

    Rows that cannot be held out, and those that the initial judge has `seen`, are excluded.
    `shortened_items` are the items of `examples` whose prompts were shortened.
    """
    probs = dict(zip(map(id, examples), head.out_of_fold_probs, strict=True))
    rows = [row for row in select_holdout_candidates(examples) if not seen.has_input(row.item)]
    shortened_rows = {row.item for row in rows}.intersection(shortened_items)
    return fit_calibrations(rows, [probs[id(row)] for row in rows], shortened_rows)


def predict_verdicts(
    head: VerdictHead,
    features: Features,
    items: Sequence[Item],
    calibrations: Mapping[str, Calibration],
) -> list[Verdict]:
    """Return the verdicts of `head` on `items` from their `features`, with `calibrations`."""
    return [
        calibrate_verdict(item, build_verdict(item, probs), calibrations)
        for item, probs in zip(items, head.predict_probs(items, features), strict=True)
    ]


def compute_learning_curve(
    examples: Sequence[Example], features: Features, contrasts: Sequence[Contrast] = ()
) -> list[dict[str, Any]]:
    """Refit on growing fractions of the groups of `examples`, and score each fit on the others."""
    points = []
    for fraction in LEARNING_CURVE_FRACTIONS:
        train_rows, validation_rows = split_groups(examples, 1 - fraction)
        label_counts = Counter(row.item.rubric for row in select_holdout_candidates(train_rows))
        rubrics = [key for key, count in label_counts.items() if count >= MIN_LEARNING_CURVE_ROWS]
        if not rubrics:
            continue
        train_rows = [row for row in train_rows if row.item.rubric in rubrics]
        head = fit_verdict_head(train_rows, features, contrasts=contrasts)
        calibrations = calibrate_head(head, train_rows, TrainingDataHashes())
        for rubric in rubrics:
            if rows := [row for row in validation_rows if row.item.rubric == rubric]:
                verdicts = predict_verdicts(
                    head, features, [row.item for row in rows], calibrations
                )
                metric = "spearman" if rubric.kind == "score" else "kappa"
                point = {"rubric": rubric.name, "labels": label_counts[rubric], "metric": metric}
                points.append(point | compute_agreement(rows, verdicts)[metric].to_dict())
    return points
