"""Estimate one quantity: validate the sample, run both corrections and select one."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_eval.display import format_interval
from judge_eval.estimates.correction import BiasCorrection
from judge_eval.estimates.result import Estimate
from judge_eval.metrics.bootstrap import Array, Interval, compute_rate_interval
from judge_eval.scale import LabelScale

CorrectionMethod = Literal["auto", "ppi", "formula"]
MIN_GROUPS = 10
MIN_YOUDEN_INDEX = 0.1
"""The interval of TPR + TNR - 1 must lie above this."""
MAX_SHIFT_Z_SCORE = 3.5
"""A random sample's mean is further from its run's about once in 2,000 times."""

_ASSUMPTIONS = {
    "ppi": "By prediction-powered inference, which assumes that the labelled rows are a random "
    "sample of the run.",
    "formula": "By the formula, which assumes that the judge has the same error rates on the run "
    "as on the labelled rows.",
}
_PPI_HINT = " If they are a random sample of the same traffic, --method ppi is narrower."
_NOT_RANDOM = Interval(reason="the labelled rows are not a random sample of the run")


@dataclass
class EncodedVerdicts:
    """A judge's verdicts as numbers, one per row; NaN where it failed."""

    values: Array
    expected_values: Array
    """Expectations under the judge's probabilities, which are less noisy than `values`."""
    groups: Array

    @property
    def is_answered(self) -> Array:
        """The mask of the rows that have a verdict."""
        return np.isfinite(self.values)


def estimate_quantity(
    quantity: str,
    scale: LabelScale,
    gold: Array,
    sample: EncodedVerdicts,
    run: EncodedVerdicts,
    is_subset: bool,
    method: CorrectionMethod = "auto",
) -> Estimate:
    """Estimate the mean gold value of a run.

    Args:
        quantity: The display name of the mean.
        scale: The encoding of the values.
        gold: The gold values of the labelled sample.
        sample: The judge's verdicts on the labelled sample.
        run: The judge's verdicts on the run.
        is_subset: Whether the sample is a subset of the run.
        method: The correction to report.

    Raises:
        InputError: The data do not support an estimate.
    """
    validate_sample(scale, gold, sample)
    sample_mask, run_mask = sample.is_answered, run.is_answered
    if not run_mask.any():
        raise InputError(f"The judge answered none of the {len(run_mask):,} rows of the run.")
    label_correction = BiasCorrection(
        gold[sample_mask],
        sample.values[sample_mask],
        sample.groups[sample_mask],
        run.values[run_mask],
        run.groups[run_mask],
        scale.bounds,
    )
    # PPI is unbiased for any predictor, so failed rows can be imputed with a constant.
    fill_value = run.expected_values[run_mask].mean()
    probability_correction = BiasCorrection(
        gold,
        np.nan_to_num(sample.expected_values, nan=fill_value),
        sample.groups,
        np.nan_to_num(run.expected_values, nan=fill_value),
        run.groups,
        scale.bounds,
    )
    intervals = {
        "ppi": probability_correction.estimate_ppi(is_subset),
        "formula": _widen_for_failures(
            label_correction.estimate_rogan_gladen(), float(run_mask.mean()), scale
        ),
    }
    is_shifted = probability_correction.compute_shift_z_score() > MAX_SHIFT_Z_SCORE
    if is_shifted and is_subset and method == "auto":
        raise InputError(
            "The labelled rows come from the run, but the judge rates them too differently for a "
            "random sample. Label a sample from `judge review`. Or, if they were selected by the "
            "judge's verdicts, use --method ppi; if by their true labels, --method formula."
        )
    selected = method if method != "auto" else "ppi" if is_subset else "formula"
    if intervals[selected].value is None:
        raise InputError(
            f"The run cannot be corrected, because {intervals[selected].reason}. "
            "Label a random sample of the run with `judge review`."
        )
    if is_shifted:
        intervals["formula" if selected == "ppi" else "ppi"] = _NOT_RANDOM
    hint = _PPI_HINT if method == "auto" and not (is_subset or is_shifted) else ""
    estimate = Estimate(
        rubric=scale.rubric.name,
        kind=scale.rubric.kind,
        quantity=quantity,
        corrected=intervals[selected],
        method=selected,
        why=_ASSUMPTIONS[selected] + hint,
        ppi=intervals["ppi"],
        formula=intervals["formula"],
        labels_alone=_NOT_RANDOM if is_shifted else probability_correction.estimate_from_labels(),
        uncorrected=label_correction.estimate_uncorrected(),
        rows=len(run_mask),
        answered=int(run_mask.sum()),
        labelled=len(sample_mask),
        labelled_answered=int(sample_mask.sum()),
        labelled_groups=len(set(sample.groups)),
    )
    if scale.target == "pass" and scale.rubric.kind != "choice":
        estimate.tpr, estimate.tnr = (
            compute_rate_interval(sample.values[mask] == gold[mask], sample.groups[mask])
            for mask in (sample_mask & (gold == 0), sample_mask & (gold == 1))
        )
    return estimate


def validate_sample(scale: LabelScale, gold: Array, sample: EncodedVerdicts) -> None:
    """Raise InputError if the labelled `sample` cannot support a correction.

    It needs no verdicts on the run, so it can be called before they are paid for.
    """
    mask = sample.is_answered
    values, groups = sample.values[mask], sample.groups[mask]
    if (group_count := len(set(groups))) < MIN_GROUPS:
        raise InputError(
            f"The judge answered {mask.sum():,} of {len(gold):,} labelled rows, from "
            f"{format_count(group_count, 'group')}; at least {MIN_GROUPS} groups are required. "
            "Label more rows, or pass their recorded verdicts with --labelled-verdicts."
        )
    if np.ptp(gold[mask]) == 0:
        raise InputError(
            "The labelled rows all have the same outcome, so they cannot show whether the judge "
            "is better than chance. Label more rows."
        )
    correction = BiasCorrection(gold[mask], values, groups, values, groups, scale.bounds)
    slope = correction.estimate_slope()
    if slope.low is None or slope.low <= (0 if scale.is_score else MIN_YOUDEN_INDEX):
        name = "its slope on the labels" if scale.is_score else "TPR + TNR - 1"
        raise InputError(
            f"The judge is too near chance to be corrected: {name} is "
            f"{format_interval(slope, '.2f')}, and chance is 0. Use a better judge, or label more "
            "rows if that interval is wide."
        )


def _widen_for_failures(interval: Interval, coverage: float, scale: LabelScale) -> Interval:
    """Widen `interval` to the worst case for the rows that have no verdict."""
    if coverage == 1 or interval.low is None or interval.high is None:
        return interval
    return replace(
        interval,
        low=coverage * interval.low + (1 - coverage) * scale.bounds[0],
        high=coverage * interval.high + (1 - coverage) * scale.bounds[1],
        reason=f"widened for the {1 - coverage:.1%} of the run that has no verdict",
    )
