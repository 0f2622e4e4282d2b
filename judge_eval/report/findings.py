"""The report's prose: comparison statements, warnings and notes."""

from collections.abc import Iterator

import numpy as np

from judge_core.formatting import format_count
from judge_eval.display import format_interval, format_number
from judge_eval.metrics.baselines import BASELINE_TITLES
from judge_eval.metrics.comparisons import MIN_EFFECT_SIZE
from judge_eval.metrics.registry import METRICS
from judge_eval.report.decision import MIN_GROUPS
from judge_eval.report.schema import JsonObject

MAX_MINORITY_FRACTION = 0.25
MAX_MINORITY_ACCURACY_GAP = 0.1
_RELATIONS = {
    "better": "is better than",
    "worse": "is worse than",
    "not_distinguishable": "is not distinguishable from",
    "unknown": "cannot be compared with",
}


def describe_comparisons(data: JsonObject) -> list[JsonObject]:
    """Describe the subject of `data` against each judge, the raters and the best baseline."""
    is_model_labelled = data["label_source"] == "model"
    rater = "a single labelling model" if is_model_labelled else "a single rater"
    suffix = " at matching a model's labels" if is_model_labelled else ""
    statements = []
    for key in (key for key, rubric in data["rubrics"].items() if rubric["leads"]):
        if describe_degenerate_judge(data, data["subject"], key):
            continue
        comparisons = [("judge", name, by_key[key]) for name, by_key in data["comparisons"].items()]
        if key in data["raters"]:
            comparisons.append(("raters", rater, data["raters"][key]["judges"][data["subject"]]))
        if baseline := _find_best_baseline(data, key):
            comparisons.append(("baseline", *baseline))
        statements += [
            {
                "rubric": key,
                "against": kind,
                "outcome": comparison["outcome"],
                "claim": f"{data['subject']} {_RELATIONS[comparison['outcome']]} {name}{suffix}.",
                "evidence": _describe_evidence(comparison, kind),
            }
            for kind, name, comparison in comparisons
        ]
    return statements


def describe_degenerate_judge(data: JsonObject, name: str, key: str) -> str | None:
    """Describe judge `name` if it gives no verdict or one label on rubric `key`, else None."""
    rubric, coverage = data["rubrics"][key], data["judges"][name][key]["coverage"]["value"]
    if coverage == 0:
        return f"{name} gave no verdict on any of the {rubric['rows']:,} rows."
    diagnostics = data["diagnostics"][key]["judges"][name] if key in data["diagnostics"] else {}
    if (label := diagnostics.get("constant_label")) is None:
        return None
    rows = "every row" if coverage == 1 else "every row that it answers"
    if rubric["kind"] != "pass_fail":
        return f"{name} gives “{label}” to {rows}."
    pass_count, failure_count = map(sum, diagnostics["confusion"]["counts"])
    if label == "pass":
        return f"{name} passes {rows} and catches no failure (0 of {failure_count:,})."
    return f"{name} fails {rows} and accepts no passing response (0 of {pass_count:,})."


def _find_best_baseline(data: JsonObject, key: str) -> tuple[str, JsonObject] | None:
    candidates = [
        (f"the {BASELINE_TITLES[name]}", by_key[key])
        for name, by_key in data["baseline_comparisons"].items()
        if key in by_key and by_key[key]["theirs"] is not None
    ]
    sign = 1 if METRICS[data["rubrics"][key]["headline"]].higher_is_better else -1
    return max(candidates, key=lambda candidate: sign * candidate[1]["theirs"], default=None)


def _describe_evidence(comparison: JsonObject, kind: str) -> str:
    title = METRICS[comparison["metric"]].title
    difference = comparison["differences"][comparison["metric"]]
    if not comparison["rows"]:
        return "There is no row that both answered and neither was trained on."
    if difference["value"] is None:
        return f"{title} is undefined: {difference['reason']}."
    text = (
        f"{title} {format_number(comparison['ours'])} against "
        f"{format_number(comparison['theirs'])}, a difference of "
        f"{format_interval(difference, '+.3f')} on {format_count(comparison['rows'], 'row')}"
        f"{', each scored against the remaining raters' if kind == 'raters' else ''}."
    )
    if difference["low"] is None:
        return f"{text} There is no interval: {difference['reason']}."
    if comparison["more_rows"] is None:
        return text
    if not comparison["more_rows"]:
        return f"{text} Any difference is negligible."
    more_rows = f"{format_count(comparison['more_rows'], 'more test row')}"
    if abs(difference["value"]) < MIN_EFFECT_SIZE:
        return f"{text} Detecting a difference of {MIN_EFFECT_SIZE} needs about {more_rows}."
    return f"{text} If the difference is real, about {more_rows} would detect it."


def collect_warnings(data: JsonObject) -> list[JsonObject]:
    """Return the warnings about the rows and judges in `data`, each with a `kind` and a `text`."""
    warnings = (*_check_rows(data), *_check_judges(data), *_check_predictions(data))
    return [{"kind": kind, "text": text} for kind, text in warnings]


def _check_rows(data: JsonObject) -> Iterator[tuple[str, str]]:
    if data["label_source"] == "model":
        yield (
            "model_labelled",
            "Every row is model-labelled. The metrics measure agreement with that model, "
            "not with people.",
        )
    if data["targeted_rows"]:
        yield (
            "targeted_rows",
            f"“judge review” selected {data['targeted_rows']:,} of the {data['rows']:,} rows for "
            "their difficulty, so the metrics understate agreement on a random sample.",
        )
    small_keys = [k for k, r in data["rubrics"].items() if r["leads"] and r["groups"] < MIN_GROUPS]
    if small_keys:
        yield (
            "few_groups",
            f"Fewer than {MIN_GROUPS} groups were scored for {', '.join(small_keys)}, so the "
            "intervals are wide and approximate. Label rows for more distinct inputs.",
        )


def _check_judges(data: JsonObject) -> Iterator[tuple[str, str]]:
    for name, judge in data["about"].items():
        of_total = f"of the {judge['verdicts']:,} rows"
        if judge["trained_rows"]:
            yield (
                "trained_rows",
                f"{name} was trained on {judge['trained_rows']:,} {of_total}, so its metrics are "
                "optimistic. The comparisons exclude those rows.",
            )
        elif judge["trained_inputs"]:
            yield (
                "trained_inputs",
                f"{name} was trained on other responses to the inputs of "
                f"{judge['trained_inputs']:,} {of_total}. It may do worse on new inputs.",
            )
        if judge["failed"]:
            yield (
                "failed_verdicts",
                f"{name} gave no verdict on {judge['failed']:,} {of_total} (most frequent error: "
                f"{next(iter(judge['errors']))}). They count as errors in classification metrics "
                "and are excluded from score metrics.",
            )
        if judge["rows_of_own_family"]:
            yield (
                "same_family",
                f"{name} and the responses in {judge['rows_of_own_family']:,} {of_total} come "
                f"from one model family ({judge['family']}), which risks self-preference bias. "
                "“judge audit” measures it.",
            )


def _check_predictions(data: JsonObject) -> Iterator[tuple[str, str]]:
    for key, diagnostics in data["diagnostics"].items():
        rubric = data["rubrics"][key]
        for name, judge in diagnostics["judges"].items():
            if description := describe_degenerate_judge(data, name, key):
                yield "degenerate_judge", f"On {key}, {description}"
            if description or rubric["kind"] == "score" or not rubric["rows"]:
                continue
            confusion = np.array(judge["confusion"]["counts"])
            support, hits = confusion.sum(1), confusion.diagonal()
            majority = support.argmax()
            minority_rows = rubric["rows"] - support[majority]
            minority_hits = hits.sum() - hits[majority]
            accuracy = hits.sum() / rubric["rows"]
            if (
                0 < minority_rows <= MAX_MINORITY_FRACTION * rubric["rows"]
                and minority_hits / minority_rows < accuracy - MAX_MINORITY_ACCURACY_GAP
            ):
                yield (
                    "rare_failures",
                    f"Class imbalance inflates the accuracy of {name} on {key}: it is "
                    f"{accuracy:.0%}, but always predicting “{rubric['labels'][majority]}” gets "
                    f"{support[majority] / rubric['rows']:.0%}, and {name} is correct on only "
                    f"{minority_hits:,} of the {minority_rows:,} other rows. Use kappa"
                    f"{', TPR and TNR' if rubric['kind'] == 'pass_fail' else ''}.",
                )


def collect_notes(data: JsonObject) -> Iterator[str]:
    """Yield notes on how the judges and rows in `data` were obtained."""
    judges = data["about"]
    tuned = [name for name, judge in judges.items() if judge["tuned"] or name == "tuned"]
    # The base judge of a fit is calibrated on the same labels, so it is not listed as untuned.
    if tuned and (untuned := [name for name in judges if name not in (*tuned, "base")]):
        yield (
            f"{', '.join(tuned)} was trained on this labelling distribution, and "
            f"{', '.join(untuned)} {'was' if len(untuned) == 1 else 'were'} not. The comparison "
            "holds for this task and these labels, not in general."
        )
    if recorded := [name for name, j in judges.items() if j["identity"].get("kind") == "recorded"]:
        yield f"Scored from recorded verdicts: {', '.join(recorded)}."
    for name, judge in judges.items():
        if judge["shortened"]:
            yield f"{name} received truncated text on {format_count(judge['shortened'], 'row')}."
    excluded_counts = {
        "used as few-shot examples": data["left_out"]["worked_examples"],
        "model-labelled": data["left_out"]["model_labelled"],
        "without a majority among their raters": sum(
            rubric["no_majority"] for rubric in data["rubrics"].values() if rubric["leads"]
        ),
    }
    if parts := [f"{count:,} {reason}" for reason, count in excluded_counts.items() if count]:
        yield f"Rows not scored: {'; '.join(parts)}."
