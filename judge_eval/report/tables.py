"""The report's tables, shared by the terminal, Markdown and HTML renderers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from judge_core.formatting import format_count
from judge_eval.display import format_interval
from judge_eval.metrics.baselines import BASELINE_TITLES
from judge_eval.metrics.registry import METRICS, OPTIONAL_METRICS
from judge_eval.report.schema import JsonObject

_CLASSIFICATION_METRICS = ("kappa", "accuracy", "macro_f1", "tpr", "tnr", "precision", "alpha")
_SCORE_METRICS = ("spearman", "pearson", "kendall", "mae", "weighted_kappa", "alpha")
OUTCOME_TITLES = {
    "better": "Better",
    "worse": "Worse",
    "not_distinguishable": "Not significant",
    "unknown": "Unknown",
}


class Table(NamedTuple):
    """A table whose cells are text, JSON intervals (formatted with `spec`) or None."""

    title: str
    header: list[str]
    rows: list[list[str | JsonObject | None]]
    spec: str = ".3f"
    caption: str = ""

    @property
    def text_rows(self) -> list[list[str]]:
        """`rows` with every cell formatted as text."""
        return [
            [format_interval(c, self.spec) if isinstance(c, dict) else c or "" for c in row]
            for row in self.rows
        ]


def format_rubric_title(data: JsonObject, key: str) -> str:
    """Return the rubric name `key`, or a description of a mean or pool."""
    rubric = data["rubrics"][key]
    if members := rubric.get("mean_of") or rubric.get("pool_of"):
        kind = rubric["kind"].replace("_", "/")
        return f"{'Mean' if 'mean_of' in rubric else 'Pool'} of {len(members):,} {kind} rubrics"
    return key


def get_metrics_by_name(data: JsonObject, key: str) -> dict[str, JsonObject]:
    """Return the metrics of each judge and baseline on rubric `key`."""
    baselines = {BASELINE_TITLES[name]: by_key for name, by_key in data["baselines"].items()}
    entries = data["judges"] | baselines
    return {name: by_key[key] for name, by_key in entries.items() if key in by_key}


def build_summary_table(data: JsonObject, key: str) -> Table:
    """Return the main metrics of rubric `key`, for the terminal."""
    rubric = data["rubrics"][key]
    is_score = rubric["kind"] == "score"
    metrics = ("spearman", "mae") if is_score else ("kappa", "accuracy", "tpr", "tnr", "precision")
    rows = get_metrics_by_name(data, key)
    if key in data["raters"]:
        rows["raters (leave-one-out)"] = data["raters"][key]["leave_one_out"]
    sizes = f"{format_count(rubric['rows'], 'row')} in {format_count(rubric['groups'], 'group')}"
    return _build_metric_table(
        f"{format_rubric_title(data, key)}: {sizes}",
        "Judge",
        rows,
        (*metrics, "auroc", "coverage", "order_agreement", "frontier_calls"),
    )


def build_rubric_tables(data: JsonObject, key: str) -> Iterator[Table]:
    """Yield the agreement, difference, calibration and rater tables of rubric `key`."""
    is_score = data["rubrics"][key]["kind"] == "score"
    metrics = _SCORE_METRICS if is_score else _CLASSIFICATION_METRICS
    source = "the labels" if data["label_source"] == "human" else "the model's labels"
    yield _build_metric_table(
        f"Agreement with {source}", "Judge", get_metrics_by_name(data, key), metrics
    )
    if comparisons := {name: by_key[key] for name, by_key in data["comparisons"].items()}:
        title = f"{data['subject']} minus each other judge"
        yield _build_difference_table(title, "Against", comparisons, metrics)
    judges = {name: by_key[key] for name, by_key in data["judges"].items()}
    yield _build_metric_table(
        "Coverage and confidence", "Judge", judges, ("coverage", *OPTIONAL_METRICS)
    )
    if raters := data["raters"].get(key):
        rows = {"Leave-one-out": raters["leave_one_out"] | {"alpha": None}}
        rows[f"All {len(raters['raters']):,} raters"] = {"alpha": raters["alpha"]}
        rows |= {" and ".join(pair["raters"]): pair for pair in raters["pairs"]}
        symmetric = [metric for metric in metrics if metric not in ("tpr", "tnr", "precision")]
        yield _build_metric_table("Inter-rater agreement", "Raters", rows, symmetric)._replace(
            caption=f"On the {format_count(raters['rows'], 'row')} with two or more votes."
        )
        table = _build_difference_table(
            "Each judge minus a rater", "Judge", raters["judges"], symmetric
        )
        yield table._replace(
            caption="Each rater is held out in turn. That rater and the judge are both scored "
            "against the remaining raters."
        )


def build_slice_tables(data: JsonObject, key: str) -> Iterator[Table]:
    """Yield one table per metadata column of rubric `key`."""
    for column, slices in data["slices"].get(key, {}).items():
        metric = data["diagnostics"][key]["metric"]
        rows = [
            [entry["value"], f"{entry['rows']:,}", *(m[metric] for m in entry["judges"].values())]
            for entry in slices
        ]
        is_partial = sum(entry["rows"] for entry in slices) < data["rubrics"][key]["rows"]
        yield Table(
            f"{METRICS[metric].title} by {column}",
            [column, "Rows", *data["judges"]],
            rows,
            caption="Rows with a rare or blank value are not shown." if is_partial else "",
        )


def build_cost_table(data: JsonObject) -> Table:
    """Return each judge's tokens, cost and time per 1,000 verdicts."""
    specs = {"input_tokens": ",.0f", "output_tokens": ",.0f", "cost": ",.4f", "seconds": ",.1f"}
    rows: list[list[str | JsonObject | None]] = []
    for name, judge in data["about"].items():
        source = judge["model"] or judge["identity"].get("file") or judge["identity"].get("kind")
        usage = judge["per_1000"]
        cells = ["unknown" if usage[k] is None else format(usage[k], specs[k]) for k in specs]
        rows.append([name, str(source), *cells])
    header = ["Judge", "Source", "Input tokens", "Output tokens", "Cost", "Seconds"]
    caption = (
        "Cost is in the currency of your prices. For a local judge it assumes full utilization."
    )
    return Table("Per 1,000 verdicts", header, rows, caption=caption)


def _build_metric_table(
    title: str, name_header: str, rows: dict[str, JsonObject], metrics: Sequence[str]
) -> Table:
    columns = [metric for metric in metrics if any(metric in row for row in rows.values())]
    header = [name_header, *(METRICS[metric].title for metric in columns)]
    return Table(title, header, [[name, *map(row.get, columns)] for name, row in rows.items()])


def _build_difference_table(
    title: str, name_header: str, comparisons: dict[str, JsonObject], metrics: Sequence[str]
) -> Table:
    differences = {name: comparison["differences"] for name, comparison in comparisons.items()}
    columns = [metric for metric in metrics if metric != "alpha"]
    table = _build_metric_table(title, name_header, differences, columns)
    rows = [
        [row[0], OUTCOME_TITLES[comparison["outcome"]], f"{comparison['rows']:,}", *row[1:]]
        for row, comparison in zip(table.rows, comparisons.values(), strict=True)
    ]
    return Table(title, [name_header, "Outcome", "Rows", *table.header[1:]], rows, "+.3f")
