"""Metrics per slice: the rows that share a value of a metadata column."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from judge_eval.metrics.bootstrap import Array
from judge_eval.metrics.evaluation_set import EvaluationSet, Predictions
from judge_eval.metrics.partitions import RubricPartition
from judge_eval.metrics.registry import BootstrapStatistic, serialize_intervals
from judge_eval.report.schema import JsonObject

MAX_SLICES = 20
MIN_SLICE_ROWS = 5
MAX_VALUE_LENGTH = 80


def compute_slices(partition: RubricPartition) -> dict[str, list[JsonObject]]:
    """Return, by column of `partition`, each judge's row metric on its most frequent values."""
    return {
        column: [_evaluate_slice(partition, value, rows) for value, rows in slices.items()]
        for column, cells in _collect_columns(partition).items()
        if len(slices := _group_rows_by_value(cells)) > 1
    }


def _collect_columns(partition: RubricPartition) -> dict[str, dict[int, object]]:
    columns: dict[str, dict[int, object]] = defaultdict(dict)
    for row in np.flatnonzero(partition.evaluation_set.has_gold).tolist():
        item = partition.examples[row].item
        if item.system:
            columns["system"][row] = item.system
        for column, value in item.extra.items():
            if isinstance(value, dict):
                for key, nested_value in value.items():
                    columns[f"{column}.{key}"][row] = nested_value
            else:
                columns[str(column)][row] = value
    return columns


def _group_rows_by_value(cells: Mapping[int, object]) -> dict[str, Array]:
    """Group a continuous column by quartile, and a list-valued cell under each of its entries."""
    cells = {row: value for row, value in cells.items() if value is not None and value != ""}
    numbers = [_parse_float(value) for value in cells.values()]
    if all(map(math.isfinite, numbers)) and len(set(numbers)) > MAX_SLICES:
        values, rows = np.array(numbers), np.array(list(cells))
        quartiles = np.searchsorted(np.quantile(values, [0.25, 0.5, 0.75]), values)
        masks = [quartiles == index for index in np.unique(quartiles)]
        return {f"{values[m].min():.8g} to {values[m].max():.8g}": rows[m] for m in masks}
    rows_by_value = defaultdict(list)
    for row, value in cells.items():
        for entry in dict.fromkeys(map(str, value if isinstance(value, list) else [value])):
            rows_by_value[entry].append(row)
    sizes = Counter({v: len(r) for v, r in rows_by_value.items() if len(v) <= MAX_VALUE_LENGTH})
    frequent = [value for value, size in sizes.most_common(MAX_SLICES) if size >= MIN_SLICE_ROWS]
    return {value: np.array(rows_by_value[value]) for value in sorted(frequent)}


def _parse_float(value: object) -> float:
    try:
        return float(value)  # type: ignore[arg-type]
    except TypeError, ValueError, OverflowError:
        return math.nan


def _evaluate_slice(partition: RubricPartition, value: str, rows: Array) -> JsonObject:
    subset = partition.evaluation_set.take(rows)
    return {
        "value": value,
        "rows": len(rows),
        "groups": subset.bootstrap.group_count,
        "judges": {
            name: _compute_row_metric_interval(subset, predictions.take(rows))
            for name, predictions in partition.predictions.items()
        },
    }


def _compute_row_metric_interval(subset: EvaluationSet, predictions: Predictions) -> JsonObject:
    values = subset.compute_row_metric(predictions)
    mask = ~np.isnan(values)
    bootstrap = subset.take(mask).bootstrap
    draws = (bootstrap.sample_mean if subset.is_score else bootstrap.sample_rate)(values[mask])
    return serialize_intervals({subset.row_metric: BootstrapStatistic(draws, bootstrap)})
