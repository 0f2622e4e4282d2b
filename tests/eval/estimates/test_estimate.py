import json
import random
from dataclasses import replace

import pytest

from judge_core.datasets import write_table
from judge_core.errors import InputError
from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_eval import estimate
from judge_eval.estimates import corrected_rate
from judge_serve.engines.base import EngineOutput
from tests.eval.estimates.simulation import simulate_estimates
from tests.fakes import make_example, make_function_judge

ECHO_JUDGE = make_function_judge(lambda request: request.item.response)


def make_shuffled_examples(prefix, counts, rubric="correct", **fields):
    """`counts` maps (gold label, predicted label) to a number of rows, which are shuffled."""
    pairs = [pair for pair, count in counts.items() for _ in range(count)]
    random.Random(0).shuffle(pairs)
    return [
        make_example(label, rubric, f"{prefix}{index}", response=str(predicted), **fields)
        for index, (label, predicted) in enumerate(pairs)
    ]


def make_confusion_counts(tp, fn, fp, tn):
    return {("fail", "fail"): tp, ("fail", "pass"): fn, ("pass", "fail"): fp, ("pass", "pass"): tn}


def get_items(examples):
    return [example.item for example in examples]


RUN = make_shuffled_examples("run", make_confusion_counts(160, 40, 90, 1710))
BALANCED = make_shuffled_examples("gold", make_confusion_counts(80, 20, 5, 95))


def contains_value(interval, truth):
    return interval.low <= truth <= interval.high


def test_command_reproduces_documented_example(cli, tmp_path):
    assert corrected_rate(0.087, tpr=0.8, tnr=0.95) == pytest.approx(0.0493, abs=1e-4)
    run = make_shuffled_examples("run", make_confusion_counts(87, 0, 0, 913))
    write_table(tmp_path / "run.jsonl", [item.to_row() for item in get_items(run)])
    write_table(tmp_path / "gold.jsonl", [example.to_row() for example in BALANCED])
    for name, examples in (("verdicts", run), ("on_gold", BALANCED)):
        verdict_rows = [{"id": item.id, "label": item.response} for item in get_items(examples)]
        write_table(tmp_path / f"{name}.jsonl", verdict_rows)
    (tmp_path / "r.yaml").write_text("correct: {kind: pass_fail, criteria: Right.}")
    command = ["estimate", tmp_path / "verdicts.jsonl", tmp_path / "run.jsonl"]
    command += ["--labels", tmp_path / "gold.jsonl", "--rubrics", tmp_path / "r.yaml"]
    assert "--labelled-verdicts" in cli(*command).err
    command += ["--labelled-verdicts", tmp_path / "on_gold.jsonl", "--out"]

    result = cli(*command, tmp_path / "out.json")
    assert "so 4.9% fail" in result.out
    estimated = json.loads((tmp_path / "out.json").read_text())["estimates"][0]
    assert (estimated["method"], estimated["tpr"]["value"], estimated["tnr"]["value"]) == (
        "formula",
        0.8,
        0.95,
    )
    assert estimated["ppi"]["value"] is None, "half of these labels are failures, unlike the run"
    assert cli(*command, tmp_path / "out.json").code == 2
    assert cli(*command, tmp_path / "gold.jsonl", "--overwrite").code == 2


def test_intervals_cover_truth_and_ppi_is_narrower():
    statistics = simulate_estimates(200)
    assert 0.9 <= statistics["ppi coverage"] <= 0.99
    assert 0.9 <= statistics["formula coverage"] <= 0.99
    assert statistics["ppi width"] < 0.9 * statistics["labels_alone width"]
    assert (
        0.9
        <= simulate_estimates(150, run_rows=600, sample_failure_rate=0.5)["formula coverage"]
        <= 0.99
    )


def test_subset_sample_uses_ppi_and_is_judged_once():
    judge = make_function_judge(ECHO_JUDGE.engine.answer)
    estimated = estimate(judge, get_items(RUN), RUN[:300]).estimates[0]
    assert estimated.method == "ppi" and contains_value(estimated.corrected, 0.9)
    assert len(judge.engine.requests) == len(RUN)


def test_interval_width_depends_on_run_size():
    gold = make_shuffled_examples("gold", make_confusion_counts(800, 200, 50, 950))
    small, large = (
        estimate(ECHO_JUDGE, get_items(run), gold).estimates[0] for run in (RUN[:100], RUN)
    )
    assert small.formula.high - small.formula.low > 2 * (large.formula.high - large.formula.low)


def test_verdict_selected_sample_requires_explicit_method():
    selected = [
        row for index, row in enumerate(RUN) if row.item.response == "fail" or index % 8 == 0
    ]
    with pytest.raises(InputError, match="too differently for a random sample"):
        estimate(ECHO_JUDGE, get_items(RUN), selected)
    assert contains_value(
        estimate(ECHO_JUDGE, get_items(RUN), selected, method="ppi").estimates[0].corrected, 0.9
    )


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (make_confusion_counts(53, 47, 48, 52), "near chance"),
        (make_confusion_counts(20, 80, 80, 20), "near chance"),
        (make_confusion_counts(0, 100, 0, 100), "near chance"),
        (make_confusion_counts(0, 0, 10, 90), "same outcome"),
        (make_confusion_counts(3, 0, 0, 3), "10 groups"),
    ],
)
def test_invalid_sample_is_rejected_before_judging_run(counts, message):
    judge = make_function_judge(ECHO_JUDGE.engine.answer)
    with pytest.raises(InputError, match=message):
        estimate(judge, get_items(RUN), make_shuffled_examples("gold", counts))
    assert len(judge.engine.requests) == sum(counts.values()), "the run must not be judged"


def test_sample_matches_run_by_content():
    run = [
        replace(row, item=replace(row.item, group=f"g{index // 4}", system="ab"[index % 2]))
        for index, row in enumerate(RUN)
    ]
    minimal_rows = [
        {"input": row.item.input, "response": row.item.response, "rubric": "correct"}
        | {"label": row.label}
        for row in run[:600]
    ]
    assert estimate(ECHO_JUDGE, get_items(run), minimal_rows) == estimate(
        ECHO_JUDGE, get_items(run), run[:600]
    )
    estimated = estimate(ECHO_JUDGE, get_items(run), minimal_rows, system="a").estimates[0]
    assert (estimated.method, estimated.labelled, estimated.rows) == ("ppi", 300, 1000)


def test_model_labels_are_excluded_when_human_labels_exist():
    echoed = [replace(row, label=row.item.response, label_source="model") for row in RUN[300:]]
    mixed = estimate(ECHO_JUDGE, get_items(RUN), RUN[:300] + echoed)
    assert mixed.estimates == estimate(ECHO_JUDGE, get_items(RUN), RUN[:300]).estimates


def test_failed_verdicts_are_counted_and_interval_still_covers():
    failing_ids = {row.item.id for row in RUN if row.label == "fail"} & {
        f"run{index}" for index in range(1500)
    }
    judge = make_function_judge(
        lambda request: (
            EngineOutput(error="too long")
            if request.item.id in failing_ids
            else request.item.response
        )
    )
    for labels in (BALANCED, RUN[1000:]):
        result = estimate(judge, get_items(RUN), labels, method="formula")
        assert result.estimates[0].answered == len(RUN) - len(failing_ids)
        assert contains_value(result.estimates[0].corrected, 0.9) and "too long" in result.notes[0]
    assert contains_value(estimate(judge, get_items(RUN), RUN[::3]).estimates[0].ppi, 0.9)


def test_training_and_targeted_rows_are_excluded():
    def mark_targeted(example):
        return replace(example, item=replace(example.item, extra={"picked_as": "unsure"}))

    judge = make_function_judge(ECHO_JUDGE.engine.answer)
    training_hashes = TrainingDataHashes(inputs={row.item.input_hash for row in RUN[:50]})
    judge.manifest = JudgeManifest.model_construct(seen=training_hashes)
    result = estimate(judge, get_items(RUN), [*RUN[:350], *map(mark_targeted, RUN[350:400])])
    assert result.estimates == estimate(ECHO_JUDGE, get_items(RUN), RUN[50:350]).estimates
    assert len(result.notes) == 2


def test_mean_score_corrects_judge_offset():
    counts = {(1, 2): 200, (2, 3): 300, (2, 4): 100, (3, 4): 300, (4, 4): 100}
    run = make_shuffled_examples("run", counts, "quality")
    judge = make_function_judge(lambda request: int(request.item.response))
    estimated = estimate(judge, get_items(run), run[:150]).estimates[0]
    assert contains_value(estimated.corrected, 2.3) and not contains_value(
        estimated.uncorrected, 2.3
    )


def test_each_choice_label_has_estimate_or_refusal():
    counts = {
        ("complies", "complies"): 600,
        ("refuses", "refuses"): 300,
        ("partial", "refuses"): 99,
    }
    run = make_shuffled_examples("run", counts, "stance")
    result = estimate(ECHO_JUDGE, get_items(run), run[:200])
    assert [estimated.quantity for estimated in result.estimates] == [
        "rate of complies",
        "rate of refuses",
    ]
    assert list(result.refused) == ["stance: rate of partial"]


def test_win_rate_follows_system_across_positions():
    def make_pair(index):
        response_a, response_b = ("good", "bad") if index % 5 else ("bad", "good")
        example = make_example(
            "A" if index % 5 else "B",
            "better",
            index,
            response_a=response_a,
            response_b=response_b,
            system_a="new",
            system_b="old",
        )
        return example.swap_responses() if index % 2 else example

    run = [make_pair(index) for index in range(500)]
    judge = make_function_judge(lambda request: "A" if request.item.response_a == "good" else "B")
    for system, name, rate in ((None, "new", 0.8), ("old", "old", 0.2)):
        estimated = estimate(judge, get_items(run), run[:100], system=system).estimates[0]
        assert estimated.quantity == f"win rate of {name}"
        assert estimated.corrected.value == pytest.approx(rate)


def test_recorded_judge_rejects_conflicting_ids(tmp_path):
    write_table(
        tmp_path / "v.jsonl", [{"id": item.id, "label": item.response} for item in get_items(RUN)]
    )
    conflicting = make_shuffled_examples(
        "run", make_confusion_counts(80, 20, 5, 95), input="another question"
    )
    with pytest.raises(InputError, match="names different text"):
        estimate(tmp_path / "v.jsonl", get_items(RUN), conflicting, ECHO_JUDGE.rubrics)


@pytest.mark.parametrize("run_rows", [1, 3, 10, 30, 100])
def test_intervals_cover_truth_for_small_runs(run_rows):
    statistics = simulate_estimates(
        60, run_rows, group_size=1, failure_rate=0.1, sample_failure_rate=0.5
    )
    assert statistics["formula coverage"] >= 0.93 and statistics["refused"] < 0.05


@pytest.mark.parametrize("run_rows", [1, 10, 1000, 10_000])
def test_interval_has_positive_width_when_run_has_no_failures(run_rows):
    run = make_shuffled_examples("run", make_confusion_counts(0, 0, 0, run_rows))
    gold = make_shuffled_examples("gold", make_confusion_counts(70, 30, 0, 100))
    interval = estimate(ECHO_JUDGE, get_items(run), gold).estimates[0].corrected
    assert interval.value == interval.high == 1 and interval.low < 1 - 2 / (run_rows + 3)


def test_run_that_contradicts_error_rates_is_rejected():
    run = make_shuffled_examples("run", make_confusion_counts(0, 0, 0, 500))
    gold = make_shuffled_examples("gold", make_confusion_counts(160, 40, 40, 160))
    with pytest.raises(InputError, match="contradict its error rates"):
        estimate(ECHO_JUDGE, get_items(run), gold)
