"""The metrics that a gate checks, and their stored form."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.schema.verdict import Verdict
from judge_eval.judge_results import get_verdict_path
from judge_eval.metrics.bootstrap import Interval
from judge_eval.metrics.registry import METRICS, MIN_COVERAGE

MIN_GROUPS = 10
MAX_NO_MAJORITY_FRACTION = 0.2
_LABEL_WARNING_KINDS = ("model_labelled", "targeted_rows", "trained_inputs")
_JSON_KEYS = {
    "primary_metric": "headline",
    "is_aggregate": "is_mean",
    "intervals": "figures",
    "blocker": "doubt",
}


class RubricMetrics(BaseModel):
    """The agreement metrics, or the corrected rates, of one rubric or aggregate."""

    model_config = ConfigDict(
        alias_generator=lambda name: _JSON_KEYS.get(name, name),
        validate_by_name=True,
        serialize_by_alias=True,
    )

    kind: str
    primary_metric: str = ""
    """The metric that is compared with a baseline."""
    is_aggregate: bool = False
    """Whether this is a mean or a pool of rubrics, which is checked only on request."""
    pooled_rubrics: list[str] = []
    """The rubrics of a pool. A check on the pool replaces their default checks."""
    intervals: dict[str, Interval] = {}
    """By metric name. Empty if the rubric could not be measured."""
    blocker: str | None = None
    """Why no check on these metrics can pass, whatever its threshold."""

    @property
    def coverage(self) -> float:
        """The fraction of rows with a verdict; 1 where it is not a metric."""
        return self.intervals.get("coverage", Interval(1)).value or 0

    @model_validator(mode="after")
    def _derive_blocker(self) -> Self:
        # Several metrics skip failed verdicts, so a judge could pass by failing on hard rows.
        if not self.blocker and self.coverage < MIN_COVERAGE:
            self.blocker = f"the judge answered only {self.coverage:.0%} of the rows"
        if not self.blocker and self.primary_metric in ("kappa", "spearman"):
            agreement = self.intervals.get(self.primary_metric, Interval()).value or 0
            if round(agreement, 9) <= 0:
                self.blocker = f"the judge is no better than chance by {self.primary_metric}"
        return self


class MetricsSnapshot(BaseModel):
    """Everything that a gate measured. A later gate can use it as its baseline."""

    agreement: dict[str, RubricMetrics] = {}
    rates: dict[str, RubricMetrics] = {}
    rows_hash: str = ""
    verdicts: list[Verdict] = []
    """Labels and scores only, for a paired comparison with a later run."""
    fold_count: int = 0
    """The number of folds if `verdicts` are cross-fitted, else 0."""
    verdict_file: Path | None = None
    notes: list[str] = []
    """A report's warnings about its labels."""

    @classmethod
    def load(cls, path: Path, subject: str | None = None) -> Self:
        """Load a gate's JSON, or the metrics of judge `subject` from a report or its directory."""
        path = path / "report.json" if path.is_dir() else path
        try:
            content = json.loads(path.read_bytes())
            if "standing" not in content:
                content = {"standing": _parse_report(content, path, subject)}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{path} is neither a report.json nor the JSON of a gate. "
                "Create one with `judge bench` or `judge gate --out`."
            ) from error
        return validate_model(cls, content["standing"], path)

    def block_all(self, blocker: str) -> None:
        """Prevent every check on this snapshot from passing, for the reason `blocker`."""
        for metrics in (*self.agreement.values(), *self.rates.values()):
            metrics.blocker = blocker


def is_snapshot_path(source: object) -> bool:
    """Return whether `source` names stored metrics rather than a judge."""
    path = Path(source) if isinstance(source, str | Path) else None
    return path is not None and (path.suffix == ".json" or (path / "report.json").is_file())


def parse_intervals(entry: Mapping[str, Any]) -> dict[str, Interval]:
    """Return the metrics in `entry`, one rubric of a report or a manifest."""
    return {name: Interval(**fields) for name, fields in entry.items() if name in METRICS}


def build_agreement_metrics(
    descriptions: Mapping[str, Mapping[str, Any]], intervals: Mapping[str, dict[str, Interval]]
) -> dict[str, RubricMetrics]:
    """Combine a report's rubric `descriptions` with one judge's `intervals`.

    A pooled rubric that has no intervals gets a blocked entry, so that its pool cannot hide it.
    """
    agreement, members_by_key = {}, {}
    for key in intervals:
        description = descriptions[key]
        members_by_key[key] = members = [
            name
            for part in description.get("mean_of", [key])
            for name in descriptions[part].get("pool_of", [part])
            if name != key
        ]
        agreement[key] = RubricMetrics(
            kind=description["kind"],
            primary_metric=description["headline"],
            is_aggregate=bool(members),
            pooled_rubrics=description.get("pool_of", []),
            intervals=intervals[key],
            blocker=_find_sample_blocker(description),
        )
    for key, members in members_by_key.items():
        aggregate = agreement[key]
        for name in members:
            if name not in intervals:
                blocker = "it was measured only in a pool of small rubrics; add rows"
                agreement[name] = RubricMetrics(kind=aggregate.kind, blocker=blocker)
            elif agreement[name].blocker and descriptions[name]["groups"] >= MIN_GROUPS:
                aggregate.blocker = f"on {name}, {agreement[name].blocker}"
    return agreement


def find_majority_blocker(no_majority_count: int, row_count: int) -> str | None:
    """Return a blocker if too many of `row_count` labelled rows have no majority label."""
    if no_majority_count <= MAX_NO_MAJORITY_FRACTION * row_count:
        return None
    return f"{no_majority_count:,} of {row_count:,} rows have no majority label; set their `label`"


def _find_sample_blocker(description: Mapping[str, Any]) -> str | None:
    no_majority_count, group_count = description["no_majority"], description["groups"]
    blocker = find_majority_blocker(no_majority_count, description["rows"] + no_majority_count)
    if blocker is None and group_count < MIN_GROUPS:
        return f"a pass needs labelled rows from at least {MIN_GROUPS} groups, got {group_count}"
    return blocker


def _parse_report(report: dict[str, Any], path: Path, subject: str | None) -> MetricsSnapshot:
    name = subject or report["subject"]
    if name not in report["judges"]:
        raise InputError(f"{path} has no judge {name!r}. It has: {', '.join(report['judges'])}.")
    intervals = {key: parse_intervals(entry) for key, entry in report["judges"][name].items()}
    verdict_path, metadata = get_verdict_path(path.parent, name), report["about"][name]
    has_verdicts = metadata["identity"].get("kind") != "recorded" and verdict_path.is_file()
    snapshot = MetricsSnapshot(
        agreement=build_agreement_metrics(report["rubrics"], intervals),
        rows_hash=report["rows_hash"],
        verdict_file=verdict_path if has_verdicts else None,
        notes=[
            warning["text"]
            for warning in report["warnings"]
            if warning["kind"] in _LABEL_WARNING_KINDS
        ],
    )
    for metrics in snapshot.agreement.values():
        if metrics.pooled_rubrics:
            metrics.blocker = "a report cannot show a bad rubric in a pool; pass JUDGE GOLDEN"
    if trained_count := metadata["trained_rows"]:
        snapshot.block_all(f"the judge was trained on {trained_count:,} of the report's rows")
    return snapshot
