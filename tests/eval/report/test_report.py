import json
from dataclasses import replace
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from judge_core.manifest import TrainingDataHashes
from judge_core.schema.calibration import build_verdict
from judge_core.schema.rubric import load_rubrics
from judge_core.schema.verdict import Usage
from judge_eval.display import escape_markdown, format_interval, to_single_line
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.bootstrap import Interval
from judge_eval.model_family import get_model_family
from judge_serve import InputError
from tests.eval.factories import (
    OPPOSITE_LABEL,
    make_examples,
    make_report,
    make_verdict,
    make_verdicts,
)
from tests.fakes import RUBRICS, make_example


def get_warnings(report):
    return {warning["kind"]: warning["text"] for warning in report.data["warnings"]}


def test_comparisons_are_better_worse_or_not_distinguishable():
    rows = make_examples()
    errors_by_judge = {"weak": range(70), "tuned": range(30), "near": range(10, 44), "strong": ()}
    data = make_report(
        rows, {name: make_verdicts(rows, errors) for name, errors in errors_by_judge.items()}
    ).data
    assert [statement["claim"] for statement in data["answer"][:3]] == [
        "tuned is better than weak.",
        "tuned is not distinguishable from near.",
        "tuned is worse than strong.",
    ]
    assert "more test rows would detect it" in data["answer"][1]["evidence"]


def test_estimated_additional_rows_detect_the_difference():
    def compare_with_near(copies):
        rows = make_examples(200 * copies)
        first = {row for row in range(len(rows)) if row % 200 < 30}
        second = {row for row in range(len(rows)) if 10 <= row % 200 < 46}
        report = make_report(
            rows, {"tuned": make_verdicts(rows, first), "near": make_verdicts(rows, second)}
        )
        return report.data["comparisons"]["near"]["correct"]

    copies = 1 + compare_with_near(1)["more_rows"] // 200
    assert compare_with_near(copies)["outcome"] == "better"
    assert compare_with_near(copies // 4)["outcome"] == "not_distinguishable"


def test_rater_comparison_ignores_the_adjudicated_label():
    votes = [("pass", "fail")[row % 2] for row in range(200)]
    votes_by_row = [
        {"a": v, "b": OPPOSITE_LABEL[v] if row < 40 else v} for row, v in enumerate(votes)
    ]
    rows = [replace(make_example(b, id=row), label=b["a"]) for row, b in enumerate(votes_by_row)]
    raters = make_report(rows, {"tuned": make_verdicts(rows)}).data["raters"]["correct"]
    assert raters["leave_one_out"]["accuracy"]["value"] == pytest.approx(0.8)
    # With b held out the judge matches a on every row. With a held out it equals a.
    assert raters["judges"]["tuned"]["differences"]["accuracy"]["value"] == pytest.approx(0.1)


def test_training_rows_are_flagged_and_excluded_from_comparisons():
    rows = make_examples()
    trained = [row.item for row in rows[:100]]
    hashes = TrainingDataHashes(
        rows={i.row_hash for i in trained}, inputs={i.input_hash for i in trained}
    )
    tuned = JudgeResults(make_verdicts(rows), {}, training_hashes=hashes)
    report = make_report(rows, {"tuned": tuned, "frontier": make_verdicts(rows, range(100))})
    actual = report.data["comparisons"]["frontier"]["correct"]
    assert (actual["outcome"], actual["rows"]) == ("not_distinguishable", 100)
    assert "trained on 100 of the 200 rows" in get_warnings(report)["trained_rows"]


def test_accuracy_inflated_by_class_imbalance_is_flagged():
    rows = make_examples(fail_every=20)
    lenient = make_report(rows, {"tuned": make_verdicts(rows, range(0, 160, 20))})
    assert "only 2 of the 10 other rows" in get_warnings(lenient)["rare_failures"]
    assert get_warnings(make_report(rows, {"tuned": make_verdicts(rows, [1, 2])})) == {}


@pytest.mark.parametrize(
    ("model", "system", "is_same_family"),
    [
        ("Qwen/Qwen3-4B-Instruct-2507", "qwen2.5-72b", True),
        ("openai:gpt-4o", "ChatGPT", True),
        ("gpt-3.5-turbo", "cerebras-gpt-6.7B", False),
        ("claude-x", "llama-7b", False),
    ],
)
def test_same_model_family_is_flagged(model, system, is_same_family):
    rows = make_examples(40, system=system)
    report = make_report(rows, {"j": JudgeResults(make_verdicts(rows), {"model": model})})
    assert (
        ("same_family" in get_warnings(report))
        == is_same_family
        == (get_model_family(model) == get_model_family(system))
    )


def test_model_labels_are_scored_only_without_human_labels():
    rows = [replace(row, label_source="model") for row in make_examples(60)]
    report = make_report(rows, {"tuned": make_verdicts(rows)})
    assert "model_labelled" in get_warnings(report)
    assert report.data["answer"][0]["claim"].endswith("at matching a model's labels.")
    mixed = make_report([*rows[:10], *make_examples(60)[10:]], {"tuned": make_verdicts(rows)}).data
    assert (mixed["rows"], mixed["left_out"]["model_labelled"]) == (50, 10)


def test_targeted_rows_are_flagged():
    rows = make_examples(40, extra={"picked_as": "unsure"})
    assert (
        "selected 40 of the 40"
        in get_warnings(make_report(rows, {"j": make_verdicts(rows)}))["targeted_rows"]
    )


def test_rows_without_a_majority_are_counted_and_not_scored():
    rows, split = make_examples(40), make_example({"a": "pass", "b": "fail"}, id="split")
    data = make_report(
        [*rows, split], {"j": [*make_verdicts(rows), make_verdict(split, "pass")]}
    ).data
    assert (data["judges"]["j"]["correct"]["rows"], data["rubrics"]["correct"]["no_majority"]) == (
        40,
        1,
    )
    with pytest.raises(InputError, match="No row can be scored"):
        make_report([split], {"j": []})


def test_slices_report_accuracy_by_column_value():
    rows = [
        make_example("pass", id=row, extra={"lang": "de" if row < 20 else "en", "turns": row})
        for row in range(80)
    ]
    actual = make_report(rows, {"j": make_verdicts(rows, range(10))}).data["slices"]["correct"]
    accuracy = {
        column: {part["value"]: part["judges"]["j"]["accuracy"]["value"] for part in parts}
        for column, parts in actual.items()
    }
    assert accuracy == {
        "lang": {"de": 0.5, "en": 1},
        "turns": {"0 to 19": 0.5, "20 to 39": 1, "40 to 59": 1, "60 to 79": 1},
    }


def test_cost_needs_prices_and_unknown_is_never_zero():
    rows = make_examples(40)
    verdicts = make_verdicts(rows, usage=Usage(input_tokens=100, output_tokens=20))
    priced = JudgeResults(verdicts, {"prices": {"input": 2, "output": 10}}, seconds=4)
    about = make_report(
        rows, {"priced": priced, "unpriced": verdicts, "bare": make_verdicts(rows)}
    ).data["about"]
    assert {name: list(judge["per_1000"].values()) for name, judge in about.items()} == {
        "priced": [100_000, 20_000, pytest.approx(0.4), 100],
        "unpriced": [100_000, 20_000, None, None],
        "bare": [None] * 4,
    }


def test_confidence_yields_curves_and_sorts_disagreements():
    rows = make_examples(100, fail_every=1, feedback="It invents a refund.")
    probabilities = [0.6] * 19 + [0.65] + [0.1] * 80
    first = [build_verdict(e.item, [p, 1 - p]) for e, p in zip(rows, probabilities, strict=True)]
    report = make_report(
        rows, {"tuned": first, "frontier": make_verdicts(rows, feedback="No such policy.")}
    )
    actual = report.data["diagnostics"]["correct"]
    by_coverage = {p["coverage"]: p["value"] for p in actual["judges"]["tuned"]["by_coverage"]}
    by_calls = {p["calls"]: p["value"] for p in actual["cascades"][0]["points"]}
    assert (by_coverage[0.8], by_coverage[1], by_calls[0], by_calls[0.2]) == (1, 0.8, 0.8, 1)
    assert actual["judges"]["tuned"]["confusion"]["counts"] == [[0, 0], [20, 80]]
    worst = report.data["disagreements"]["rows"][0]
    assert (worst["id"], worst["feedback"]) == ("19", "It invents a refund.")
    assert worst["judges"]["frontier"]["feedback"] == "No such policy."


def test_rubrics_are_averaged_and_small_rubrics_pooled():
    def compute_metrics(rubric_count, row_count):
        rubrics = load_rubrics(
            {f"r{n}": {"kind": "pass_fail", "criteria": "Ok."} for n in range(rubric_count)}
        )
        rows = [
            make_example(("pass", "fail")[row % 2], rubric, row)
            for rubric in rubrics.values()
            for row in range(row_count)
        ]
        return make_report(rows, {"j": make_verdicts(rows, range(row_count))}).data["judges"]["j"]

    assert compute_metrics(2, 40)["mean"]["accuracy"]["value"] == 0.5
    assert {key: actual["accuracy"]["value"] for key, actual in compute_metrics(10, 2).items()} == {
        "pooled": 0.9
    }


@st.composite
def generate_mixed_rows(draw):
    """Generate a few rows with any mixture of rubrics, raters, failures and probabilities."""
    examples, judges = [], {"tuned": [], "frontier": []}
    for row in range(draw(st.integers(0, 6))):
        rubric = draw(st.sampled_from(list(RUBRICS.values())))
        labels = st.sampled_from(rubric.labels)
        votes = draw(st.dictionaries(st.sampled_from("xyz"), labels, min_size=1))
        examples.append(make_example(votes, rubric, row, group=draw(st.sampled_from("gh"))))
        for verdicts in judges.values():
            label = draw(st.none() | labels)
            probs = {str(label): 1.0} if label and draw(st.booleans()) else None
            verdicts.append(make_verdict(examples[-1], label, probs=probs))
    return [*examples, make_example("pass", id="scorable")], judges


@settings(max_examples=30)
@given(generate_mixed_rows())
@pytest.mark.filterwarnings("error")
def test_any_small_input_yields_a_complete_report(rows):
    report = make_report(*rows)
    text = json.dumps(report.data, allow_nan=False) + report.render_markdown()
    assert "nan" not in text
    assert report.render_html().endswith("</html>")


@given(st.lists(st.sampled_from([*"\\`*_[]()<>|#~&$@!:-+=.1a ", "[1, 2]", "www.", "&lt;", "\n"])))
def test_escaped_markdown_renders_literally(parts):
    text, render = "".join(parts), MarkdownIt().enable(["table", "strikethrough"]).render
    for page in (f"- {escape_markdown(text)}", f"| x |\n| - |\n| {escape_markdown(text)} |"):
        cell = render(page).split("<li>" if page[0] == "-" else "<td>")[1].partition("<")[0]
        assert unescape(cell) == to_single_line(text)


def test_interval_is_never_formatted_as_negative_zero():
    assert format_interval(Interval(-1e-9, -1e-4, 0.5)) == "0.000 [0.000, 0.500]"
