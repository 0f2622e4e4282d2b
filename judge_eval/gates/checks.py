"""Check intervals against thresholds: pass, fail or inconclusive."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from judge_core.errors import InputError
from judge_eval.display import format_interval
from judge_eval.gates.snapshot import RubricMetrics
from judge_eval.metrics.bootstrap import UNBOUNDED, Interval
from judge_eval.metrics.registry import DEFAULT_MINIMUMS, METRICS

Outcome = Literal["pass", "fail", "inconclusive"]
AUXILIARY_METRICS = ("coverage", "ece", "brier", "order_agreement", "frontier_calls")
"""A judge at chance can meet these, so they do not replace a rubric's default check."""


@dataclass(frozen=True)
class Check:
    """The outcome of one check on one rubric or aggregate."""

    rubric: str
    name: str
    outcome: Outcome
    measured: Interval
    detail: str

    def apply_blocker(self, blocker: str | None) -> Self:
        """Return this check, with a pass downgraded to inconclusive if `blocker` is set."""
        if blocker is None or self.outcome == "fail":
            return self
        detail = f"{self.detail}; {blocker}" if self.detail else blocker
        return replace(self, outcome="inconclusive", detail=detail)


@dataclass(frozen=True)
class Threshold:
    """A minimum or maximum of `metric`, on `rubric` or on every rubric that has the metric."""

    rubric: str | None
    metric: str
    limit: float
    is_minimum: bool

    @classmethod
    def parse(cls, key: str, limit: float | str, is_minimum: bool) -> Self:
        """Parse `key`, which is METRIC or RUBRIC.METRIC, and validate `limit` against its range."""
        prefix, separator, label = key.partition("rate:")
        rubric, _, metric = (f"{prefix}rate" if separator else key).rpartition(".")
        bounds = {name: spec.bounds for name, spec in METRICS.items()}
        bounds |= {"rate": (0, 1), "mean_score": UNBOUNDED}
        if metric not in bounds:
            raise InputError(f"There is no metric {metric!r}. Use one of: {', '.join(bounds)}.")
        low, high = bounds[metric]
        try:
            value = float(limit)
        except ValueError:
            value = math.nan
        if not (math.isfinite(value) and low <= value <= high):
            raise InputError(
                f"The threshold for {key} must be a number from {low} to {high}, got {limit!r}."
            )
        return cls(rubric or None, f"rate:{label}" if separator else metric, value, is_minimum)

    @property
    def is_rate(self) -> bool:
        """Whether it applies to a system's corrected rate rather than to a judge's agreement."""
        return self.metric not in METRICS

    def check_rubrics(self, metrics_by_rubric: Mapping[str, RubricMetrics]) -> list[Check]:
        """Check every matching entry of `metrics_by_rubric`. Raise InputError if none matches."""
        checks = [
            self.check_rubric(key, metrics)
            for key, metrics in metrics_by_rubric.items()
            if (self.metric in metrics.intervals or not metrics.intervals)
            and (key == self.rubric if self.rubric else not metrics.is_aggregate)
        ]
        if not checks:
            available = "; ".join(
                f"{key}: {', '.join(metrics.intervals)}"
                for key, metrics in metrics_by_rubric.items()
            )
            target = f"{self.rubric}.{self.metric}" if self.rubric else self.metric
            raise InputError(f"No rubric has the metric {target}. Available: {available}.")
        return checks

    def check_rubric(self, rubric: str, metrics: RubricMetrics) -> Check:
        """Pass if the whole interval in `metrics` meets the limit, and fail if none of it does."""
        interval = metrics.intervals.get(self.metric, Interval())
        # Coverage is an exact count, and a minimum of 1 must be attainable.
        ends = [interval.value] if self.metric == "coverage" else [interval.low, interval.high]
        is_met = [
            end >= self.limit if self.is_minimum else end <= self.limit
            for end in ends
            if end is not None
        ]
        outcome: Outcome = "inconclusive"
        detail = format_interval(interval)
        if len(is_met) < len(ends):
            detail += f": {interval.reason}" if interval.reason else ""
        elif any(is_met) and not all(is_met):
            detail += " spans the threshold, and more rows would narrow it"
        else:
            outcome = "pass" if all(is_met) else "fail"
        name = f"{self.metric} at {'least' if self.is_minimum else 'most'} {self.limit:g}"
        return Check(rubric, name, outcome, interval, detail).apply_blocker(metrics.blocker)


def check_remaining_rubrics(
    checks: Sequence[Check],
    agreement: Mapping[str, RubricMetrics],
    rates: Mapping[str, RubricMetrics],
) -> Iterator[Check]:
    """Yield a default check for each rubric of `agreement` or `rates` not in `checks`."""
    covered = {check.rubric for check in checks}
    covered |= {
        name for key in covered & agreement.keys() for name in agreement[key].pooled_rubrics
    }
    for key, metrics in {**rates, **agreement}.items():
        if key in covered or metrics.is_aggregate:
            continue
        if key in agreement:
            yield _check_default_threshold(key, metrics)
        else:
            detail = "no threshold applies to this rubric; add one, or select one with --rubric"
            yield Check(key, "has a threshold", "inconclusive", Interval(), detail)


def _check_default_threshold(rubric: str, metrics: RubricMetrics) -> Check:
    metric = "spearman" if metrics.kind == "score" else "kappa"
    threshold = Threshold(rubric, metric, DEFAULT_MINIMUMS[metric], is_minimum=True)
    check = threshold.check_rubric(rubric, metrics)
    if metrics.intervals and metrics.primary_metric != threshold.metric and not metrics.blocker:
        # With constant gold labels, a single error gives any judge a kappa of 0.
        detail = "every row has the same label; add rows with another label"
        return replace(check, outcome="inconclusive", detail=detail)
    return check
