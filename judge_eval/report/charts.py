"""Chart layouts for the HTML report. Coordinates are percentages of the plot's size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from judge_eval.metrics.registry import METRICS
from judge_eval.report.schema import JsonObject
from judge_eval.report.tables import get_metrics_by_name

Point = tuple[float, float]


class Axis:
    """A linear axis that covers `values`, extended to round ticks formatted with `spec`."""

    def __init__(self, values: Sequence[float], title: str = "", spec: str = "g") -> None:
        low, high = min(values), max(values)
        min_step = (high - low if high - low > 1e-9 else 0.1) / 5
        unit = 10 ** math.floor(math.log10(min_step))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= min_step * 0.999)
        first = math.floor(low / step + 1e-9)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        self.low, self.high, self.title, self.spec = first * step, last * step, title, spec
        ticks = (round(index * step, 12) for index in range(first, last + 1))
        self.ticks = [(self.to_percent(tick), format(tick, spec)) for tick in ticks]

    def to_percent(self, value: float) -> float:
        """Return the position of `value` as a percentage of the axis length."""
        return round(100 * (value - self.low) / (self.high - self.low), 2)


class Chart(NamedTuple):
    """A line chart. `color_indices` holds one palette index per series."""

    title: str
    caption: str
    x: Axis
    y: Axis
    series: Mapping[str, Sequence[Point]]
    color_indices: Sequence[int]
    has_diagonal: bool = False


def build_forest_plot(data: JsonObject, key: str) -> JsonObject | None:
    """Return each judge's and baseline's interval of the primary metric of rubric `key`."""
    metric = data["rubrics"][key]["headline"]
    intervals = {
        name: metrics[metric]
        for name, metrics in get_metrics_by_name(data, key).items()
        if metrics[metric]["value"] is not None
    }
    if not intervals:
        return None
    values = [round(v, 2) for row in intervals.values() for v in row.values() if type(v) is float]
    return {"axis": Axis([0, *values], METRICS[metric].title), "rows": intervals}


def build_rubric_charts(data: JsonObject, key: str) -> Iterator[Chart]:
    """Yield the learning, reliability, selective prediction and cascade curves of rubric `key`."""
    diagnostics, names = data["diagnostics"][key], list(data["judges"])
    metric_title = METRICS[diagnostics["metric"]].title
    if points := data["learning_curve"].get(key):
        series = {data["subject"]: _to_points(points, "labels", "value")}
        yield Chart(
            "Learning curve",
            "Measured during the fit. A curve that still rises means that more labels would help.",
            Axis([0, 5, points[-1]["labels"]], "Training labels", ",.0f"),
            _build_y_axis(series, METRICS[points[0]["metric"]].title),
            series,
            [0],
        )
    with_probs = {name: j for name, j in diagnostics["judges"].items() if "reliability" in j}
    if with_probs:
        color_indices = [names.index(name) for name in with_probs]
        yield Chart(
            "Reliability",
            "A calibrated judge lies on the diagonal.",
            Axis([0, 1], "Confidence", ".0%"),
            Axis([0, 1], "Accuracy", ".0%"),
            {
                name: _to_points(judge["reliability"], "confidence", "accuracy")
                for name, judge in with_probs.items()
            },
            color_indices,
            has_diagonal=True,
        )
        series = {
            name: _to_points(judge["by_coverage"], "coverage", "value")
            for name, judge in with_probs.items()
        }
        yield Chart(
            "Agreement against coverage",
            "Selective prediction: keep only the most confident verdicts.",
            Axis([0, 1], "Rows kept", ".0%"),
            _build_y_axis(series, metric_title),
            series,
            color_indices,
        )
    for caption, prefix, curves in _iter_cascade_curves(diagnostics, data["subject"], with_probs):
        series = {
            prefix + name: _to_points(curve, "calls", "value") for name, curve in curves.items()
        }
        yield Chart(
            "Agreement against frontier calls",
            caption,
            Axis([0, 1], "Rows escalated", ".0%"),
            _build_y_axis(series, metric_title),
            series,
            [names.index(name) for name in curves],
        )


def _iter_cascade_curves(
    diagnostics: JsonObject, subject: str, with_probs: JsonObject
) -> Iterator[tuple[str, str, JsonObject]]:
    """Yield the caption, legend prefix and curves of actual cascades, then of simulated ones."""
    judges = diagnostics["judges"]
    if actual := {name: j["by_calls"] for name, j in judges.items() if j.get("by_calls")}:
        yield "From the first judge alone to the cascade as it ran.", "", actual
    simulated = [cascade for cascade in diagnostics["cascades"] if cascade["points"]]
    first_judges = dict.fromkeys(cascade["first"] for cascade in simulated)
    for first in [subject] if subject in first_judges else first_judges:
        curves = {c["second"]: c["points"] for c in simulated if c["first"] == first}
        # Prefer second judges without probabilities, which are usually the API judges.
        curves = {name: curve for name, curve in curves.items() if name not in with_probs} or curves
        yield f"Escalate the least confident rows of {first} to another judge.", "to ", curves


def build_training_chart(data: JsonObject) -> Chart | None:
    """Return the loss curves of the subject, or None if `data` has none."""
    series = {
        name: points
        for name, field in {"training": "train_loss", "validation": "held_out_loss"}.items()
        if (points := _to_points(data["curve"], "step", field))
    }
    if not series:
        return None
    steps = Axis([0, 5, *(point["step"] for point in data["curve"])], "Step", ",.0f")
    caption = "The checkpoint was selected on the validation split, which is not scored here."
    return Chart("Training curve", caption, steps, _build_y_axis(series, "Loss"), series, [1, 0])


def _to_points(rows: Sequence[JsonObject], x_field: str, y_field: str) -> list[Point]:
    return [(row[x_field], row[y_field]) for row in rows if row.get(y_field) is not None]


def _build_y_axis(series: Mapping[str, Sequence[Point]], title: str) -> Axis:
    return Axis([y for points in series.values() for _, y in points], title)
