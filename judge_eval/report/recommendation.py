"""The `recommendations` section of report.json: each rubric's decision, with its evidence."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from judge_core.formatting import format_count
from judge_eval.display import format_interval, format_number
from judge_eval.metrics.partitions import PartitionSet
from judge_eval.metrics.registry import DEFAULT_MINIMUMS, METRICS, MIN_COVERAGE
from judge_eval.report.decision import MIN_GROUPS, Decision, Requirement, decide_rubric
from judge_eval.report.findings import describe_degenerate_judge
from judge_eval.report.schema import JsonObject

MAX_EXTRAPOLATION_FACTOR = 20
"""An estimate of more than this multiple of the current rows is mostly sampling noise."""


def describe_rule(margin: float) -> str:
    """Return the statement of the decision rule with `margin`."""
    return (
        "A judge is recommended only if its 95% intervals show that it beats every trivial "
        f"baseline and is at most {margin:g} (--margin) below the best other judge, in kappa or, "
        "for scores, Spearman. Without another adequate judge it is compared with a single rater, "
        f"or else must exceed kappa {DEFAULT_MINIMUMS['kappa']} or Spearman "
        f"{DEFAULT_MINIMUMS['spearman']}. If it is worse or undecided, a cascade that meets the "
        "margin and saves at least half of the calls is preferred."
    )


def build_recommendations(
    data: JsonObject, partitions: PartitionSet, specs: Mapping[str, object]
) -> dict[str, JsonObject]:
    """Return the recommendation for the subject of `data`, by key of `partitions`.

    `specs` holds the judges' command-line specs by name, for the cascade command.
    """
    subject, decisions = data["subject"], {}
    for key, partition in partitions.by_key.items():
        rater_comparisons = data["raters"][key]["judges"] if key in data["raters"] else None
        decisions[key] = decide_rubric(partition, subject, data["margin"], rater_comparisons)
    recommendations = {}
    for key, decision in decisions.items():
        names = [subject, *filter(None, [decision.alternative])]
        error_counts = {name: _count_errors(data, key, name) for name in names}
        recommendations[key] = {
            "outcome": decision.outcome,
            "alternative": decision.alternative,
            "claim": _format_claim(data, decision),
            "evidence": list(_describe_evidence(data, key, decision)),
            "details": [*_describe_errors(error_counts), *_describe_learning_curve(data, key)],
            "error_counts": {name: counts for name, counts in error_counts.items() if counts},
            "more_rows": decision.additional_rows,
            "cascade": decision.cascade
            and {
                "threshold": decision.cascade.threshold,
                "calls_saved": decision.cascade.saved_call_fraction,
                "command": _format_cascade_command(data, decisions, names, specs),
            },
        }
    return recommendations


def _format_claim(data: JsonObject, decision: Decision) -> str:
    subject, alternative = data["subject"], decision.alternative
    claim = {
        "use": f"Use {subject}",
        "cascade": f"Use {subject} in a cascade with {alternative}",
        "keep": f"Keep {alternative}" if alternative else f"Do not use {subject}",
        "too_few_labels": "Too few labels to tell",
    }[decision.outcome]
    if decision.outcome == "keep" and decision.inadequate_judge:
        claim += f" or {decision.inadequate_judge[0]}: neither is adequate"
    if decision.outcome == "too_few_labels" and decision.additional_rows:
        claim += f": about {decision.additional_rows:,} more test labels are needed"
    is_model_labelled = data["label_source"] == "model"
    return f"{claim} (by a model's labels, not human labels)." if is_model_labelled else f"{claim}."


def _describe_evidence(data: JsonObject, key: str, decision: Decision) -> Iterator[str]:
    subject, metric = data["subject"], METRICS[data["rubrics"][key]["headline"]].title
    if decision.inadequate_judge:
        name, adequacy = decision.inadequate_judge
        role = "sets a low standard" if decision.alternative else "is not an adequate alternative"
        yield _describe_requirement(adequacy, f"{name} {role}. It", metric)
    if not decision.requirements:
        coverage = data["judges"][subject][key]["coverage"]["value"]
        if decision.outcome == "too_few_labels":
            yield "The gold labels do not vary. Label some rows with a different label."
        else:
            yield describe_degenerate_judge(data, subject, key) or (
                f"{subject} answered {coverage:.1%} of the rows; {MIN_COVERAGE:.0%} is required."
            )
        return
    primary, *baselines = decision.requirements
    if cascade := decision.cascade:
        yield (
            f"Escalating verdicts with confidence below {cascade.threshold:g} saves "
            f"{cascade.saved_call_fraction:.0%} of the calls to {decision.alternative}."
        )
        yield _describe_requirement(cascade.requirement, "The cascade", metric)
    yield _describe_requirement(primary, f"{subject} alone" if cascade else subject, metric)
    if cascade and decision.additional_rows:
        yield f"About {decision.additional_rows:,} more test labels would decide that."
    if (decision.additional_rows or 0) > MAX_EXTRAPOLATION_FACTOR * primary.row_count > 0:
        yield (
            "The number of labels is extrapolated from a difference that is close to its limit, "
            "and far fewer may suffice. Double the labels and measure again."
        )
    if primary.group_count < MIN_GROUPS:
        yield f"A recommendation needs {MIN_GROUPS} groups, got {primary.group_count:,}."
    if unproven := [baseline for baseline in baselines if baseline.slack.sign <= 0]:
        yield _describe_requirement(unproven[0], "It", metric)
    else:
        yield "It beats every baseline."


def _describe_requirement(requirement: Requirement, name: str, metric: str) -> str:
    reference, sign = requirement.reference, requirement.slack.sign
    if requirement.value is None or requirement.reference_value is None:
        return f"{name} cannot be compared with {reference}: {requirement.difference.reason}."
    if requirement.bound and requirement.difference.sign <= 0:
        margin = f"{-requirement.bound:g}"
        relation = {
            1: f"is {'worse than, but ' * (requirement.difference.sign < 0)}within {margin} of",
            0: f"is not shown to be within {margin} of",
            -1: f"is more than {margin} below",
        }[sign]
    else:
        relation = {1: "beats", 0: "is not shown to beat", -1: "is below"}[sign]
    return (
        f"{name} {relation} {reference}: {metric} {format_number(requirement.value)} against "
        f"{format_number(requirement.reference_value)}, a difference of "
        f"{format_interval(requirement.difference, '+.3f')} on "
        f"{format_count(requirement.row_count, 'row')}."
    )


def _count_errors(data: JsonObject, key: str, name: str) -> dict[str, int]:
    if data["rubrics"][key]["kind"] != "pass_fail":
        return {}
    passes, failures = data["diagnostics"][key]["judges"][name]["confusion"]["counts"]
    return {
        "failures": sum(failures),
        "failures_caught": failures[1],
        "passes": sum(passes),
        "false_alarms": passes[1],
    }


def _describe_errors(error_counts: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    for name, counts in error_counts.items():
        if counts:
            yield (
                f"{name}: {counts['failures_caught']:,} of "
                f"{format_count(counts['failures'], 'failure')} caught, "
                f"{format_count(counts['false_alarms'], 'false alarm')} on "
                f"{format_count(counts['passes'], 'passing row')}."
            )


def _describe_learning_curve(data: JsonObject, key: str) -> Iterator[str]:
    if points := data["learning_curve"].get(key):
        values = ", ".join(f"{format_number(p['value'], '.2f')} at {p['labels']:,}" for p in points)
        yield f"{METRICS[points[0]['metric']].title} by number of training labels: {values}."


def _format_cascade_command(
    data: JsonObject,
    decisions: Mapping[str, Decision],
    names: list[str],
    specs: Mapping[str, object],
) -> str:
    """Return one command for all rubrics. The second judge answers those without a threshold."""
    arguments = ["judge", "cascade"]
    for flag, name in zip(("--first", "--second"), names, strict=True):
        # Recorded verdicts cannot judge new rows, so the user must fill in the judge behind them.
        is_recorded = data["about"][name]["identity"].get("kind") == "recorded"
        spec = None if is_recorded else specs.get(name)
        arguments += [flag, str(spec) if isinstance(spec, str | Path) else "JUDGE"]
    for key, decision in decisions.items():
        if decision.outcome == "use" or (decision.cascade and decision.alternative == names[1]):
            threshold = decision.cascade.threshold if decision.cascade else 0
            for rubric_name in data["rubrics"][key].get("pool_of", [key]):
                arguments += ["--threshold", f"{rubric_name}={threshold:g}"]
    return shlex.join([*arguments, "--out", "cascade.yaml"])
