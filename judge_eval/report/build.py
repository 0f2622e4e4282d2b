"""Build the content of report.json from labels and verdicts."""

from collections.abc import Mapping, Sequence
from functools import partial

from judge_core.datasets.splits import is_targeted
from judge_core.schema.item import Example
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.baselines import BASELINES, predict_baseline
from judge_eval.metrics.comparisons import compare_judges, compare_with_raters
from judge_eval.metrics.evaluation_set import Predictions
from judge_eval.metrics.partitions import (
    PartitionSet,
    RubricPartition,
    hash_examples,
    select_scorable_examples,
)
from judge_eval.metrics.registry import Statistics, serialize_intervals
from judge_eval.report import findings
from judge_eval.report.costs import compute_usage_per_thousand, summarize_costs
from judge_eval.report.diagnostics import compute_diagnostics
from judge_eval.report.disagreements import collect_disagreements
from judge_eval.report.document import Report
from judge_eval.report.metadata import describe_judge
from judge_eval.report.options import ReportOptions
from judge_eval.report.recommendation import build_recommendations, describe_rule
from judge_eval.report.schema import FORMAT_VERSION, JsonObject
from judge_eval.report.slices import compute_slices


def build_report(
    examples: Sequence[Example],
    judge_results: Mapping[str, JudgeResults],
    *,
    subject: str | None = "tuned",
    curve: Sequence[JsonObject] = (),
    learning_curve: Sequence[JsonObject] = (),
    notes: Sequence[str] = (),
    specs: Mapping[str, object] | None = None,
    options: ReportOptions | None = None,
) -> Report:
    """Score each judge against the labels and compare `subject` with the others.

    Args:
        examples: The labelled rows.
        judge_results: Each judge's verdicts by name, matched to `examples` by id and rubric.
        subject: The judge under evaluation. Defaults to `tuned`, a fitted judge, or the first.
        curve: The losses by step. Defaults to those in the manifest of `subject`.
        learning_curve: The agreement by number of training labels, with the same default.
        notes: Extra notes to show.
        specs: The judges' specs by name, for the command in a cascade recommendation.
        options: The margin and the prices.
    """
    scorable, excluded_counts = select_scorable_examples(examples)
    if subject is None or subject not in judge_results:
        subject = max(
            judge_results,
            key=lambda name: (name == "tuned", bool(judge_results[name].training_hashes)),
        )
    names = [subject, *(name for name in judge_results if name != subject)]
    partitions = PartitionSet(scorable, {name: judge_results[name] for name in names})
    rubrics = partitions.describe_rubrics()
    primary_metrics = {key: rubric["headline"] for key, rubric in rubrics.items()}
    manifest = judge_results[subject].manifest
    training = manifest.training if manifest else {}
    options = options or ReportOptions()
    compare_subject = partial(compare_judges, partitions, primary_metrics, subject)

    def serialize_metrics(statistics_by_key: dict[str, Statistics]) -> JsonObject:
        return {
            key: {"rows": rubrics[key]["rows"], "groups": rubrics[key]["groups"]}
            | serialize_intervals(statistics)
            for key, statistics in statistics_by_key.items()
        }

    baselines = {
        name: serialize_metrics(statistics)
        for name in BASELINES
        if (statistics := partitions.sample_statistics(partial(_sample_baseline, name)))
    }
    data: JsonObject = {
        "subject": subject,
        "margin": options.margin,
        "label_source": scorable[0].label_source,
        "rows": len(scorable),
        "groups": partitions.bootstrap.group_count,
        "rows_hash": hash_examples(scorable),
        "left_out": excluded_counts,
        "targeted_rows": sum(is_targeted(example.item) for example in scorable),
        "rubrics": rubrics,
        "judges": {
            name: serialize_metrics(partitions.sample_statistics(partial(_sample_judge, name)))
            for name in names
        },
        "baselines": baselines,
        "comparisons": {
            name: compare_subject(name, partial(_get_predictions, name)) for name in names[1:]
        },
        "baseline_comparisons": {
            name: compare_subject(subject, partial(predict_baseline, name=name))
            for name in baselines
        },
        "raters": compare_with_raters(partitions, primary_metrics, names),
        "about": {
            name: describe_judge(name, judge_results[name], partitions)
            | {"per_1000": compute_usage_per_thousand(name, judge_results[name], options)}
            for name in names
        },
        "diagnostics": {key: compute_diagnostics(p) for key, p in partitions.by_key.items()},
        "slices": {key: compute_slices(p) for key, p in partitions.by_key.items()},
        "curve": [dict(point) for point in curve or training.get("curve", ())],
        "learning_curve": _group_learning_curve(
            learning_curve or training.get("learning_curve", ())
        ),
        "disagreements": collect_disagreements(partitions, names),
    }
    summary = {
        "format_version": FORMAT_VERSION,
        "recommendations": build_recommendations(data, partitions, specs or {}),
        "rule": describe_rule(options.margin),
        "costs": summarize_costs(data, options.hourly_price),
        "answer": findings.describe_comparisons(data),
        "warnings": findings.collect_warnings(data),
        "notes": [*notes, *findings.collect_notes(data)],
    }
    return Report(summary | data, judge_results)


def _group_learning_curve(points: Sequence[JsonObject]) -> dict[str, list[JsonObject]]:
    by_rubric: dict[str, list[JsonObject]] = {}
    for point in sorted(points, key=lambda point: point["labels"]):
        if point["value"] is not None:
            by_rubric.setdefault(point["rubric"], []).append(point)
    return by_rubric


def _get_predictions(name: str, partition: RubricPartition) -> Predictions:
    return partition.predictions[name]


def _sample_judge(name: str, partition: RubricPartition) -> Statistics:
    return partition.evaluation_set.sample_metrics(partition.predictions[name])


def _sample_baseline(name: str, partition: RubricPartition) -> Statistics | None:
    predictions = predict_baseline(partition, name)
    return None if predictions is None else partition.evaluation_set.sample_agreement(predictions)
