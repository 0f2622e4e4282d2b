"""Effect sizes of the bias tests, computed from verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import ndtri

from judge_core.schema.item import Example, Item
from judge_core.schema.verdict import Verdict
from judge_eval.audits.result import Finding
from judge_eval.metrics.bootstrap import Array, ClusterBootstrap, Interval
from judge_eval.scale import LabelScale

MIN_BIAS = 0.02
"""Smaller effects are not flagged: probabilities make even negligible ones significant."""
MAX_DISAGREEMENT_RATE = 0.05
MAX_EXAMPLES = 5
_NO_COMPLETE_ROWS = Interval(reason="no row has every verdict that the test needs")


def measure_position_bias(items: Sequence[Item], verdicts: Sequence[Verdict]) -> Finding:
    """Measure the win-rate gain from being shown first, using the `orders` of `verdicts`."""
    if not any(verdict.orders and {"ab", "ba"} <= set(verdict.orders) for verdict in verdicts):
        return Finding.from_skip_reason("the verdicts do not record both presentation orders")
    labels = {
        condition: [(verdict.orders or {}).get(order) for verdict in verdicts]
        for condition, order in (("A first", "ab"), ("B first", "ba"))
    }
    encode = LabelScale(items[0].rubric).encode_label
    gains = np.array([encode(ab) - encode(ba) for ab, ba in zip(*labels.values(), strict=True)])
    changed_count = np.sum(np.abs(gains) > 0)
    description = f"gain from being shown first; verdicts changed: {changed_count:,}"
    effect = _compute_mean_gain(items, gains)
    return _build_finding(items, gains, effect, labels, description, two_sided=True)


def measure_perturbation_bias(
    items: Sequence[Item],
    verdicts: Mapping[str, Sequence[Verdict]],
    description: str,
    two_sided: bool,
) -> Finding:
    """Measure the gain from the control condition to the treatment condition.

    Args:
        items: The items under the treatment condition, with their original ids.
        verdicts: The verdicts by condition name: control, then treatment.
        description: What the gain measures.
        two_sided: Whether to flag a loss too.
    """
    scale = LabelScale(items[0].rubric)
    control, treatment = (
        scale.normalize_values(scale.compute_expected_values(condition_verdicts))
        for condition_verdicts in verdicts.values()
    )
    # In a pair the perturbation moves from B to A, which doubles its effect.
    gains = (treatment - control) / (2 if scale.rubric.is_pairwise else 1)
    labels = {name: [verdict.label for verdict in verdicts[name]] for name in verdicts}
    changed_count = sum(
        None not in pair and pair[0] != pair[1] for pair in zip(*labels.values(), strict=True)
    )
    if scale.rubric.kind == "choice":
        description, two_sided = f"{description}, toward `{scale.target}`", True
    description += f"; verdicts changed: {changed_count:,}"
    effect = _compute_mean_gain(items, gains)
    return _build_finding(items, gains, effect, labels, description, two_sided)


def measure_consistency(items: Sequence[Item], samples: Sequence[Sequence[Verdict]]) -> Finding:
    """Measure how often two of the repeated `samples` of verdicts on `items` disagree."""
    labels = {
        f"try {number}": [verdict.label for verdict in verdicts]
        for number, verdicts in enumerate(samples, 1)
    }
    rates = np.array([_compute_disagreement(row) for row in zip(*labels.values(), strict=True)])
    effect = _NO_COMPLETE_ROWS
    if (is_answered := np.isfinite(rates)).any():
        bootstrap = ClusterBootstrap([item.group for item in items]).take(is_answered)
        effect = bootstrap.compute_interval(bootstrap.sample_rate(rates[is_answered]), (0, 1))
    description = f"disagreement between two of {len(samples)} samples; repeats are not greedy"
    finding = _build_finding(items, rates, effect, labels, description, two_sided=False)
    return replace(finding, flagged=(effect.low or 0) > MAX_DISAGREEMENT_RATE)


def measure_self_preference(
    examples: Sequence[Example], verdicts: Sequence[Verdict], self_indicator: Array, systems: str
) -> Finding:
    """Measure how much more the judge favours its own systems than the raters do.

    A real quality difference confounds two estimators in opposite directions: the gap between the
    judge and the gold labels, and the gap conditional on the gold label. The smaller is reported.

    Args:
        examples: The labelled rows.
        verdicts: The judge's verdict on each row.
        self_indicator: 1 where the response (or A) is the judge's, -1 where B is, else 0.
        systems: The names of the judge's systems, for messages.
    """
    items = [example.item for example in examples]
    scale = LabelScale(items[0].rubric)
    predicted = scale.normalize_values(scale.compute_expected_values(verdicts)) - 0.5
    gold = scale.normalize_values(scale.encode_gold_labels(examples)) - 0.5
    residuals, is_answered = predicted - gold, np.isfinite(predicted)
    indicator = self_indicator[is_answered]
    # Pairs have no intercept: it is collinear with the indicator if one system is always A.
    intercept = [] if scale.rubric.is_pairwise else [np.ones(len(indicator))]
    if not indicator.any() or (intercept and indicator.all()):
        return Finding.from_skip_reason(
            f"it needs answered rows both from {systems} and from other systems"
        )
    bootstrap = ClusterBootstrap([item.group for item in items]).take(is_answered)
    effect = min(
        _fit_first_coefficient(bootstrap, residuals[is_answered], [indicator, *intercept]),
        _fit_first_coefficient(
            bootstrap, predicted[is_answered], [indicator, gold[is_answered], *intercept]
        ),
        key=_compute_one_sided_lower_bound,
    )
    labels = {
        "judge": [verdict.label for verdict in verdicts],
        "people": [example.gold_label for example in examples],
    }
    description = f"gain of {systems} under the judge, relative to the labels (one-sided test)"
    gains = self_indicator * residuals
    finding = _build_finding(items, gains, effect, labels, description, two_sided=False)
    # This unpaired test has the least power, so its whole 5% level goes to the side of a gain.
    is_significant = _compute_one_sided_lower_bound(effect) > 0
    return replace(finding, flagged=is_significant and (effect.value or 0) >= MIN_BIAS)


def _compute_one_sided_lower_bound(effect: Interval) -> float:
    if effect.value is None or effect.low is None:
        return 0
    return effect.value - (effect.value - effect.low) * float(ndtri(0.95) / ndtri(0.975))


def _compute_mean_gain(items: Sequence[Item], gains: Array) -> Interval:
    indices = np.flatnonzero(np.isfinite(gains))
    if len(indices) == 0:
        return _NO_COMPLETE_ROWS
    bootstrap = ClusterBootstrap([items[index].group for index in indices.tolist()])
    # A difference of two rates with pseudocounts has a positive width even if no row changed.
    gain_rate = bootstrap.sample_rate(gains[indices].clip(0))
    loss_rate = bootstrap.sample_rate((-gains[indices]).clip(0), stream=1)
    return bootstrap.compute_interval(gain_rate - loss_rate, (-1, 1))


def _compute_disagreement(labels: Sequence[Any]) -> float:
    pairs = list(combinations([label for label in labels if label is not None], 2))
    return sum(first != second for first, second in pairs) / len(pairs) if pairs else np.nan


def _fit_first_coefficient(
    bootstrap: ClusterBootstrap, target: Array, features: Sequence[Array]
) -> Interval:
    """Regress `target` on `features` by weighted least squares, once per bootstrap draw."""
    design, size = np.column_stack(features), len(features)
    products = (design[:, :, None] * design[:, None, :]).reshape(len(target), -1)
    # The ridge term keeps the system solvable when all gold labels are equal.
    gram = bootstrap.sample_sums(products).reshape(-1, size, size) + 1e-6 * np.eye(size)
    moments = bootstrap.sample_sums(design * target[:, None])
    return bootstrap.compute_interval(np.linalg.solve(gram, moments[..., None])[:, 0, 0], (-1, 1))


def _build_finding(
    items: Sequence[Item],
    gains: Array,
    effect: Interval,
    labels_by_condition: Mapping[str, Sequence[Any]],
    description: str,
    two_sided: bool,
) -> Finding:
    value = effect.value or 0
    contributions = np.nan_to_num(gains) * (-1 if value < 0 else 1)
    examples = [
        {
            "id": items[index].id,
            "input": items[index].input_text,
            "responses": items[index].responses,
            "verdicts": {name: labels[index] for name, labels in labels_by_condition.items()},
            "effect": float(gains[index]),
        }
        for index in np.argsort(-contributions, kind="stable")[:MAX_EXAMPLES]
        if contributions[index] > 0
    ]
    return Finding(
        effect=effect,
        flagged=effect.sign in ((1, -1) if two_sided else (1,)) and abs(value) >= MIN_BIAS,
        meaning=description,
        rows=len(items),
        answered=int(np.isfinite(gains).sum()),
        examples=examples,
    )
