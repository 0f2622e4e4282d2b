import shlex
from dataclasses import replace

import numpy as np
import pytest

from judge_core.manifest import TrainingDataHashes
from judge_core.schema.calibration import build_verdict
from judge_core.schema.verdict import Usage
from judge_eval.judge_results import JudgeResults
from judge_eval.report import ReportOptions
from judge_eval.report.decision import decide_rubric
from judge_eval.report.options import DEFAULT_MARGIN
from judge_serve import Judge
from tests.eval.factories import (
    make_examples,
    make_report,
    make_verdict,
    make_verdicts,
    write_golden,
    write_rows,
)
from tests.eval.report.simulation import Scenario
from tests.fakes import RUBRICS, make_example

ROWS = make_examples(400)
FRONTIER = make_verdicts(ROWS, range(380, 400))


def get_recommendation(judges, rows=ROWS, **options):
    return make_report(rows, judges, **options).data["recommendations"]["correct"]


def make_probabilistic_verdicts(wrong_rows, uncertain_rows):
    """Verdicts that are wrong on `wrong_rows` and have low confidence on `uncertain_rows`."""
    verdicts = []
    for row, example in enumerate(ROWS):
        confidence = (0.6 if row in uncertain_rows else 0.9) + row / 10_000
        predicts_pass = (example.gold_label == "pass") != (row in wrong_rows)
        pass_probability = confidence if predicts_pass else 1 - confidence
        verdicts.append(build_verdict(example.item, [pass_probability, 1 - pass_probability]))
    return verdicts


@pytest.mark.parametrize(
    ("deficit", "min_count", "max_count"), [(0, 32, 40), (DEFAULT_MARGIN, 0, 2), (None, 0, 0)]
)
def test_recommendation_rate_of_equal_worse_and_constant_judges(deficit, min_count, max_count):
    """The full-size run is scripts/benchmarks/recommendation_rates.py."""
    rng, scenario = np.random.default_rng(0), Scenario(0.6, 0.3)
    partitions = (scenario.sample_partition(rng, 500, deficit) for _ in range(40))
    outcomes = [decide_rubric(p, "tuned", DEFAULT_MARGIN).outcome for p in partitions]
    assert min_count <= outcomes.count("use") <= max_count


def test_equal_judge_is_recommended_with_its_error_counts():
    actual = get_recommendation({"tuned": make_verdicts(ROWS, range(21)), "gpt": FRONTIER})
    assert actual["claim"] == "Use tuned."
    assert "tuned is within 0.2 of gpt: Kappa 0.895 against 0.900" in " ".join(actual["evidence"])
    assert actual["details"] == [
        "tuned: 189 of 200 failures caught, 10 false alarms on 200 passing rows.",
        "gpt: 190 of 200 failures caught, 10 false alarms on 200 passing rows.",
    ]


@pytest.mark.parametrize(
    ("verdicts", "evidence"),
    [
        (make_verdicts(ROWS, range(120)), "is more than 0.2 below gpt"),
        ([make_verdict(row, "pass") for row in ROWS], "catches no failure"),
        (make_verdicts(ROWS)[50:], "answered 87.5% of the rows"),
        ([], "gave no verdict"),
        (make_probabilistic_verdicts(range(120), range(200, 320)), "is more than 0.2 below gpt"),
    ],
    ids=["worse", "constant", "low-coverage", "no-verdicts", "uninformative-confidence"],
)
def test_frontier_judge_is_kept(verdicts, evidence):
    actual = get_recommendation({"tuned": verdicts, "gpt": FRONTIER})
    assert actual["claim"] == "Keep gpt."
    assert evidence in " ".join(actual["evidence"])


def test_judge_that_does_not_beat_the_length_baseline_is_not_recommended():
    rows = [
        replace(row, item=replace(row.item, response="long" * (1 + (row.gold_label == "pass"))))
        for row in ROWS
    ]
    actual = get_recommendation({"tuned": make_verdicts(rows, range(20)), "gpt": FRONTIER}, rows)
    assert actual["claim"] == "Do not use tuned."
    assert "is below the length baseline" in " ".join(actual["evidence"])


@pytest.mark.parametrize("name", ["base", "broken", "random"])
def test_unusable_judge_is_not_the_alternative(name):
    others = {"base": FRONTIER, "broken": [], "random": make_verdicts(ROWS, range(198))}
    actual = get_recommendation({"tuned": make_verdicts(ROWS, range(130)), name: others[name]})
    assert (actual["claim"], actual["alternative"]) == ("Do not use tuned.", None)
    assert "below the default minimum: Kappa 0.350 against 0.600" in " ".join(actual["evidence"])


def test_single_rater_is_the_alternative_without_another_judge():
    rows = [
        make_example(dict.fromkeys("ab", example.gold_label), id=row)
        for row, example in enumerate(ROWS)
    ]
    actual = get_recommendation({"tuned": make_verdicts(rows, range(60))}, rows)
    assert "is more than 0.2 below a single rater" in " ".join(actual["evidence"])


@pytest.mark.parametrize(
    ("raters", "wrong_count", "evidence"),
    [("ab", 100, "more than 0.2 below a single rater"), ("a", 150, "Kappa 0.250 against 0.400")],
)
def test_inadequate_judge_is_not_the_alternative(raters, wrong_count, evidence):
    rows = [
        make_example(dict.fromkeys(raters, example.gold_label), id=row)
        for row, example in enumerate(ROWS)
    ]
    weak = make_verdicts(rows, range(wrong_count))
    actual = get_recommendation({"tuned": weak, "gpt": weak}, rows)
    assert actual["claim"] == "Do not use tuned or gpt: neither is adequate."
    assert evidence in actual["evidence"][0]
    actual = get_recommendation({"tuned": make_verdicts(rows, range(10)), "gpt": weak}, rows)
    assert (actual["claim"], actual["alternative"]) == ("Use tuned.", "gpt")
    assert "gpt sets a low standard" in actual["evidence"][0]


def test_training_rows_are_no_evidence():
    hashes = TrainingDataHashes.from_items([row.item for row in ROWS])
    tuned = JudgeResults(make_verdicts(ROWS), {}, training_hashes=hashes)
    assert get_recommendation({"tuned": tuned, "gpt": FRONTIER})["outcome"] == "too_few_labels"


@pytest.mark.parametrize(("error_count", "is_extrapolated"), [(6, True), (3, False)])
def test_far_extrapolated_label_count_has_a_caveat(error_count, is_extrapolated):
    rows = make_examples(40)
    tuned, gpt = make_verdicts(rows, range(error_count)), make_verdicts(rows, range(38, 40))
    actual = get_recommendation({"tuned": tuned, "gpt": gpt}, rows)
    assert actual["outcome"] == "too_few_labels"
    assert ("far fewer may suffice" in " ".join(actual["evidence"])) == is_extrapolated


def test_estimated_additional_labels_decide_the_recommendation():
    def recommend_with_copies(copy_count):
        rows = make_examples(40 * copy_count)
        first, second = (
            make_verdicts(rows, {row for row in range(len(rows)) if row % 40 in errors})
            for errors in (range(6), range(6, 12))
        )
        return get_recommendation({"tuned": first, "gpt": second}, rows)

    undecided = recommend_with_copies(1)
    assert undecided["claim"].startswith(f"Too few labels to tell: about {undecided['more_rows']}")
    assert recommend_with_copies(1 + undecided["more_rows"] // 40)["outcome"] == "use"


@pytest.mark.parametrize("wrong_count", [45, 120])
def test_cascade_command_reproduces_the_saved_calls(cli, tmp_path, monkeypatch, wrong_count):
    monkeypatch.chdir(tmp_path)
    judges = {"tuned": make_probabilistic_verdicts(range(wrong_count), range(140)), "gpt": FRONTIER}
    specs = {name: write_rows(tmp_path / f"{name} 1.jsonl", judges[name]) for name in judges}
    actual = get_recommendation(judges, specs=specs)
    assert actual["claim"] == "Use tuned in a cascade with gpt."
    assert cli(*shlex.split(actual["cascade"]["command"])[1:]).code == 0
    verdicts = Judge.load("cascade.yaml", RUBRICS).judge_all([row.item for row in ROWS])
    saved = np.mean([verdict.details["stage"] == "first" for verdict in verdicts])
    assert 0.5 <= saved == pytest.approx(actual["cascade"]["calls_saved"])


def test_cost_and_break_even_volume():
    api_verdicts = make_verdicts(ROWS, usage=Usage(input_tokens=600, output_tokens=100))
    judges = {"tuned": JudgeResults(FRONTIER, {"kind": "local"}, 36), "gpt": api_verdicts}
    options = ReportOptions(hourly_price=2, token_prices={"gpt": (2.5, 10)})
    data = make_report(ROWS, judges, options=options).data
    costs = [data["about"][name]["per_1000"]["cost"] for name in judges]
    assert costs == pytest.approx([0.05, 2.5])
    assert data["costs"]["break_even_per_hour"] == pytest.approx({"gpt": 800})
    assert data["costs"]["summary"][1].endswith("throughput is 40,000 an hour.")
    [hint] = make_report(ROWS, judges).data["costs"]["summary"]
    assert "tuned needs --hourly-price; gpt needs --token-prices" in hint


def test_learning_curve_is_shown():
    points = [
        {"rubric": "correct", "labels": count, "metric": "kappa", "value": value}
        for count, value in ((300, 0.7), (30, 0.4))
    ]
    report = make_report(ROWS, {"tuned": FRONTIER}, learning_curve=points)
    assert "by number of training labels: 0.40 at 30, 0.70 at 300." in report.render_markdown()
    assert "Learning curve" in report.render_html()


@pytest.mark.parametrize("width", [50, 80, 120])
def test_terminal_opens_with_the_recommendation_and_tables_fit(cli, tmp_path, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    recorded = write_rows(tmp_path / "j.jsonl", make_probabilistic_verdicts(range(20), range(40)))
    arguments = [*write_golden(tmp_path, ROWS), "--judge", f"j={recorded}", "--margin", "0.1"]
    result = cli("bench", *arguments, "--out", tmp_path / "out")
    assert result.out.startswith("correct: Use j.\n")
    assert "at most 0.1 (--margin)" in result.out
    tables = result.out.partition("400 groups\n")[2].partition("j is better")[0]
    assert max(map(len, tables.splitlines())) <= width
    assert all(title in tables for title in ("Kappa", "Precision", "AUROC", "Coverage"))
    assert tables.count("[") == sum(line.count("]") for line in tables.splitlines() if "[" in line)
