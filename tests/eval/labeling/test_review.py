from dataclasses import replace

import pytest

from judge_core.datasets import iter_items, read_examples, write_table
from judge_core.datasets.golden import read_golden
from judge_core.datasets.splits import is_targeted, split_train_test
from judge_core.errors import InputError
from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_core.schema.rubric import Message, Rubric
from judge_eval import estimate, review
from judge_serve import run
from judge_train.config import FitConfig
from judge_train.data.splits import split_dataset
from tests.fakes import RUBRICS, make_example, make_function_judge, make_item

PASS_PROBS = {"good": 0.97, "bad": 0.03, "ambiguous": 0.55}
POOL = [
    make_item(
        id=index, response="ambiguous" if index % 20 == 0 else "bad" if index % 3 == 0 else "good"
    )
    for index in range(400)
]


def make_judge():
    return make_function_judge(
        lambda request: [PASS_PROBS[request.item.response], 1 - PASS_PROBS[request.item.response]]
    )


def read_selected_items(path, reason):
    return [item for item, row in iter_items(path, RUBRICS) if row["picked_as"] == reason]


def test_random_sample_is_independent_of_judge(tmp_path):
    review(make_judge(), POOL, tmp_path / "a.jsonl")
    review(make_function_judge(lambda request: [0.5, 0.5]), POOL, tmp_path / "b.jsonl")
    sample = read_selected_items(tmp_path / "a.jsonl", "random")
    assert len(sample) == 100 and sample == read_selected_items(tmp_path / "b.jsonl", "random")
    assert {item.response for item in sample} == set(PASS_PROBS)
    unsure = read_selected_items(tmp_path / "a.jsonl", "unsure")
    assert set(unsure) == {item for item in POOL if item.response == "ambiguous"} - set(sample)


@pytest.mark.parametrize("suffix", [".xlsx", ".csv", ".jsonl"])
def test_partially_labelled_sheet_round_trips(tmp_path, suffix):
    turns = (Message(role="user", content="=1+1"), Message(role="user", content="again"))
    pool = [replace(item, input=turns, context=("one", f"two {item.id}")) for item in POOL]
    sheet, filled = tmp_path / f"sheet{suffix}", tmp_path / f"filled{suffix}"
    review(make_judge(), pool, sheet)
    rows = [row for _, row in iter_items(sheet, RUBRICS)]
    assert not any(row.get("label") or row.get("feedback") for row in rows)
    for row in rows[:70] + rows[100:]:
        row["label"] = "pass" if row["response"] == "good" else "fail"
    write_table(filled, rows)

    examples = read_examples(filled, RUBRICS)
    assert len(examples) == len(rows) - 30 and {example.item for example in examples} <= set(pool)
    estimated = estimate(make_judge(), pool, filled).estimates[0]
    assert (estimated.labelled, estimated.method) == (70, "ppi")


def fill_labels(sheet, get_label=lambda row: "pass" if row["response"] == "good" else "fail"):
    write_table(sheet, [row | {"label": get_label(row)} for _, row in iter_items(sheet, RUBRICS)])


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
def test_fit_applies_corrections_and_trains_on_targeted_rows(tmp_path, suffix):
    golden, sheet = tmp_path / "golden.jsonl", tmp_path / f"sheet{suffix}"
    earlier_examples = [
        make_example("fail" if index < 4 else "pass", id=f"g{index}", response="good")
        for index in range(40)
    ]
    write_table(golden, [example.to_row() for example in earlier_examples])
    counts = review(make_judge(), POOL, sheet, labels=golden).picked
    fill_labels(sheet)

    merged = read_golden([golden, sheet], RUBRICS)
    assert len(merged) == 40 + counts["random"] + counts["unsure"]
    assert {example.gold_label for example in merged if example.item.id.startswith("g")} == {"pass"}
    (splits,) = split_dataset(merged, None, 0, TrainingDataHashes(), FitConfig())
    unsure = set(read_selected_items(sheet, "unsure"))
    assert unsure and unsure <= {example.item for example in splits.train}


def test_second_sheet_continues_random_sample(tmp_path):
    first, second, combined = (tmp_path / f"{name}.csv" for name in "abc")
    review(make_judge(), POOL, first)
    fill_labels(first)
    review(make_judge(), POOL, second, labels=[first])
    review(make_judge(), POOL, combined, random_rows=200, targeted_rows=0)
    assert read_selected_items(first, "random") + read_selected_items(
        second, "random"
    ) == read_selected_items(combined, "random")
    assert not read_selected_items(second, "unsure")
    assert set(read_selected_items(first, "unsure")) & set(read_selected_items(second, "random"))
    fill_labels(second)
    assert estimate(make_judge(), POOL, [first, second]).estimates[0].labelled == 200


def test_sheet_is_read_alongside_files_with_column_mapping(tmp_path):
    pool, sheet = tmp_path / "pool.csv", tmp_path / "sheet.csv"
    write_table(
        pool, [{"Asked": item.input, "Said": item.response, "rubric": "correct"} for item in POOL]
    )
    columns = {"input": "Asked", "response": "Said"}
    counts = review(make_judge(), pool, sheet, columns=columns).picked
    fill_labels(sheet)
    sheet.write_bytes(sheet.read_bytes().replace(b"picked_as", b"Picked As"))
    estimated = estimate(make_judge(), pool, sheet, columns=columns).estimates[0]
    assert (estimated.labelled, estimated.method) == (100, "ppi")
    rows = read_golden([sheet], RUBRICS, columns=columns)
    assert sum(is_targeted(row.item) for row in rows) == counts["unsure"] > 0


def test_sheet_shows_rubric_and_omits_rule_rows(tmp_path):
    rule = Rubric(name="short", kind="rule", max_length=9)
    pool = [make_item(rubric) for rubric in ("stance", rule)]
    review(make_judge(), pool, tmp_path / "s.csv", targeted_rows=0)
    ((_, row),) = iter_items(tmp_path / "s.csv", RUBRICS)
    assert "What it does." in row["how_to_label"] and "refuses: Declines." in row["how_to_label"]


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
def test_sheet_holds_pairs_and_single_responses(tmp_path, suffix):
    pool = [make_item("better" if index % 2 else "correct", index) for index in range(6)]
    sheet = tmp_path / f"s{suffix}"
    review(make_judge(), pool, sheet, targeted_rows=0)
    rows_by_item = dict(iter_items(sheet, RUBRICS))
    assert set(rows_by_item) == set(pool)
    for columns in map(list, rows_by_item.values()):
        assert max(map(columns.index, ("response", "response_b"))) < columns.index("label")


def test_unsupported_suffix_is_rejected_before_judging(tmp_path):
    judge = make_judge()
    with pytest.raises(InputError, match="format"):
        review(judge, POOL, tmp_path / "sheet.doc")
    assert not judge.engine.requests


def test_suspect_labels_are_selected_without_their_label(tmp_path):
    golden = [
        make_example("fail" if index < 4 else "pass", id=f"g{index}", response="good")
        for index in range(40)
    ]
    result = review(make_judge(), POOL, tmp_path / "s.jsonl", labels=golden, targeted_rows=10)
    assert result.picked == {"random": 100, "mislabelled": 4, "inconsistent": 0, "unsure": 6}
    assert {item.id for item in read_selected_items(tmp_path / "s.jsonl", "mislabelled")} == {
        "g0",
        "g1",
        "g2",
        "g3",
    }
    assert all(row.get("label") is None for _, row in iter_items(tmp_path / "s.jsonl", RUBRICS))


def test_fitted_judge_does_not_check_its_test_rows(tmp_path):
    golden = [make_example("fail", id=f"g{index}", response="good") for index in range(40)]
    train_items = {example.item for example in split_train_test(golden)[0]}
    fitted = make_judge()
    fitted.manifest = JudgeManifest.model_construct(
        seen=TrainingDataHashes(inputs={item.input_hash for item in train_items})
    )
    review(fitted, golden, tmp_path / "s.jsonl", random_rows=0)
    assert set(read_selected_items(tmp_path / "s.jsonl", "mislabelled")) == train_items


def test_inconsistency_is_detected_from_orders_or_repeat(tmp_path):
    def compute_output(request):
        is_inconsistent = request.item.id in ("3", "13")
        if request.item.rubric.is_pairwise:
            return "A" if is_inconsistent or request.item.response_a == "a" else "B"
        return "fail" if is_inconsistent and request.sample else "pass"

    pool = [make_item("better" if index < 10 else "correct", index) for index in range(20)]
    review(make_function_judge(compute_output), pool, tmp_path / "s.jsonl", random_rows=0)
    assert {item.id for item in read_selected_items(tmp_path / "s.jsonl", "inconsistent")} == {
        "3",
        "13",
    }


def test_command_never_overwrites_sheet(cli, tmp_path):
    write_table(tmp_path / "pool.jsonl", [item.to_row() for item in POOL])
    write_table(
        tmp_path / "v.jsonl", [verdict.to_row() for verdict in make_judge().judge_all(POOL)]
    )
    (tmp_path / "r.yaml").write_text("correct: {kind: pass_fail, criteria: It is right.}")
    command = ["review", tmp_path / "v.jsonl", tmp_path / "pool.jsonl", "--random", 30]
    command += ["--targeted", 5, "--rubrics", tmp_path / "r.yaml", "--out", tmp_path / "s.csv"]
    assert "Wrote 35 rows" in cli(*command).out
    (tmp_path / "s.csv").write_text("manual labels")
    assert cli(*command).code == 2 and (tmp_path / "s.csv").read_text() == "manual labels"


def test_estimate_rejects_only_targeted_rows():
    item = replace(POOL[0], extra={"picked_as": "unsure"})
    with pytest.raises(InputError, match="picked_as is `random`"):
        estimate(make_judge(), POOL, [replace(make_example("pass"), item=item)])


def test_verdicts_on_other_content_do_not_flag_labels(tmp_path):
    run(make_judge(), POOL, tmp_path / "v.jsonl")
    labels = [make_example("fail", id=index, response="elsewhere") for index in range(10)]
    result = review(tmp_path / "v.jsonl", POOL, tmp_path / "s.csv", RUBRICS, labels=labels)
    assert result.picked["mislabelled"] == 0
    assert any("is stale" in note for note in result.notes)


def test_sheet_without_judge_covers_rare_topics(cli, tmp_path):
    rare_inputs = ["退货需要多少天。", "Где моя посылка сейчас", "def parse(x): return x[::-1]"]
    inputs = [f"What time does shop number {index} open?" for index in range(500)] + rare_inputs
    pool, sheet = tmp_path / "pool.jsonl", tmp_path / "sheet.csv"
    write_table(pool, [{"input": text, "response": "good"} for text in inputs])
    (tmp_path / "r.yaml").write_text("correct: {kind: pass_fail, criteria: Right.}")
    options = ["--rubrics", tmp_path / "r.yaml", "--random", 10, "--targeted", 5, "--out", sheet]
    assert "Wrote 15 rows" in cli("review", pool, *options).out
    items = [item for item, _ in iter_items(sheet, RUBRICS)]
    assert set(rare_inputs) <= {item.input for item in items[:6]}
    assert sum(map(is_targeted, items)) == len(read_selected_items(sheet, "diverse")) == 5


def test_sheet_without_judge_selects_no_duplicate_as_diverse(tmp_path):
    pool = [make_item(id=index, input="same", response="ab"[index % 2] * 9) for index in range(50)]
    result = review(None, pool, tmp_path / "s.jsonl", RUBRICS, random_rows=1)
    assert result.picked == {"random": 1, "diverse": 1}
