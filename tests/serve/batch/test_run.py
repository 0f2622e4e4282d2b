import csv
import datetime
import json
import resource
import tracemalloc
from contextlib import contextmanager, nullcontext
from functools import partial

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_core.modeling.hardware import resolve_precision
from judge_serve import EngineError, InputError, Judge, run
from judge_serve.batch.run_record import get_record_path
from judge_serve.batching import batch_by_group
from judge_serve.engines.base import EngineOutput
from judge_serve.judges.cascade import Cascade
from judge_serve.judges.ensemble import collect_training_hashes
from tests.fakes import RUBRICS, make_function_judge


def make_rows(count=10):
    return [
        {"id": f"r{n}", "rubric": "correct", "input": f"q{n % 3}", "response": "é" * n}
        for n in range(count)
    ]


def predict_by_length(request):
    return [0.25, 0.75] if len(request.item.response) % 2 else [0.875, 0.125]


def make_judge(answer=predict_by_length, batch_size=4, **settings):
    judge = make_function_judge(answer, **settings)
    judge.batch_size = batch_size
    return judge


def get_requested_ids(judge):
    return [request.item.id for request in judge.engine.requests]


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_record(path):
    return json.loads(path.with_name(f"{path.name}.run.json").read_text())


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def expected_bytes(tmp_path):
    run(make_judge(), make_rows(), tmp_path / "expected.jsonl")
    return (tmp_path / "expected.jsonl").read_bytes()


def test_groups_share_a_batch_and_the_output_keeps_input_order(out):
    judge = make_judge()
    summary = run(judge, iter(make_rows()), out)
    assert get_requested_ids(judge)[:4] == ["r0", "r3", "r6", "r9"]
    assert [(row["id"], row["label"]) for row in read_rows(out)] == [
        (f"r{n}", "fail" if n % 2 else "pass") for n in range(10)
    ]
    assert (summary.verdicts, summary.judged, summary.failures) == (10, 10, {})
    assert read_record(out)["finished"] and read_record(out)["judge"] == judge.identity


@given(st.lists(st.integers(0, 6), max_size=60), st.integers(1, 12), st.integers(1, 80))
def test_batches_contain_every_entry_once_and_split_only_large_groups(groups, size, window):
    batches = list(batch_by_group(range(len(groups)), size, groups.__getitem__, window))
    assert sorted(index for batch in batches for index in batch) == list(range(len(groups)))
    assert all(0 < len(batch) <= size for batch in batches)
    for group in set(groups):
        if window >= len(groups) and groups.count(group) <= size:
            assert sum(any(groups[index] == group for index in batch) for batch in batches) == 1


def test_a_file_truncated_at_any_byte_resumes_with_the_missing_rows(out, expected_bytes):
    run(make_judge(), make_rows(), out)
    for size in [
        *range(0, len(expected_bytes), 67),
        expected_bytes.index(b"\n"),
        len(expected_bytes) - 1,
        len(expected_bytes),
    ]:
        out.write_bytes(expected_bytes[:size])
        judge = make_judge()
        run(judge, make_rows(), out)
        assert out.read_bytes() == expected_bytes
        assert sorted(get_requested_ids(judge)) == [
            f"r{n}" for n in range(expected_bytes[:size].count(b"\n"), 10)
        ]


@contextmanager
def limit_file_size(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_stops_the_run_with_a_message_and_it_resumes(out, tmp_path):
    def write_long_feedback(request):
        return EngineOutput(label="pass", feedback="x" * 50_000)

    with limit_file_size(330_000), pytest.raises(InputError, match="same command"):
        run(make_judge(write_long_feedback), make_rows(), out, feedback="before")
    assert out.stat().st_size == 330_000 and not read_record(out)["finished"]
    summary = run(make_judge(write_long_feedback), make_rows(), out, feedback="before")
    assert summary.judged == 4
    assert [row["id"] for row in read_rows(out)] == [f"r{n}" for n in range(10)]


def test_a_rerun_retries_transient_failures_and_keeps_permanent_failures(out):
    failures = {
        "r2": EngineOutput(error="busy"),
        "r7": EngineOutput(error="busy"),
        "r5": EngineOutput(error="refused", details={"lasting": True}),
    }
    flaky = make_judge(lambda request: failures.get(request.item.id) or predict_by_length(request))
    assert run(flaky, make_rows(), out).failures == {"busy": 2, "refused": 1}
    before, judge = read_rows(out), make_judge()
    assert before[2]["label"] is None
    assert run(judge, make_rows(), out).failures == {"refused": 1}
    assert get_requested_ids(judge) == ["r2", "r7"]
    assert [n for n in range(10) if read_rows(out)[n] != before[n]] == [2, 7]
    assert read_rows(out)[7]["label"] == "fail" and "error" not in read_rows(out)[7]


def test_retried_and_new_rows_survive_an_engine_crash(out, expected_bytes):
    def crash_at_row_8(request):
        if request.item.id == "r8":
            raise EngineError("gone")
        return predict_by_length(request)

    run(make_judge(lambda request: EngineOutput(error="busy")), make_rows(), out)
    out.write_bytes(b"".join(out.read_bytes().splitlines(keepends=True)[:4]) + b'{"id"')
    with pytest.raises(EngineError):
        run(make_judge(crash_at_row_8), make_rows(), out)
    judge = make_judge()
    run(judge, make_rows(), out)
    assert sorted(get_requested_ids(judge)) == ["r2", "r5", "r6", "r7", "r8", "r9"]
    assert out.read_bytes() == expected_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"judge": make_judge(name="other")}, "another judge.*model"),
        ({"feedback": "before"}, "other settings.*feedback"),
        ({"rubrics": {"correct": {"kind": "pass_fail", "criteria": "New."}}}, "rubrics"),
        ({"items": [*make_rows(9), make_rows()[9] | {"response": "new"}]}, "other input"),
        ({"items": make_rows()[::-1]}, "other input"),
    ],
)
def test_another_runs_output_is_refused_unless_overwritten(out, expected_bytes, change, message):
    arguments = {"judge": make_judge(), "items": make_rows(), "out": out}
    run(**arguments)
    with pytest.raises(InputError, match=message):
        run(**arguments | change)
    assert out.read_bytes() == expected_bytes
    assert run(**arguments | change, overwrite=True).judged == len(read_rows(out)) == 10


@pytest.mark.parametrize("name", ["mine.jsonl", "mine.csv"])
def test_a_file_without_a_run_record_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("my work")
    with pytest.raises(InputError, match="--overwrite"):
        run(make_judge(), make_rows(), tmp_path / name)
    assert (tmp_path / name).read_text() == "my work"


def test_an_edited_file_is_not_overwritten(out):
    run(make_judge(), make_rows(), out)
    edited = b"".join(out.read_bytes().splitlines(keepends=True)[1:])
    out.write_bytes(edited)
    with pytest.raises(InputError, match="line 1"):
        run(make_judge(), make_rows(), out)
    assert out.read_bytes() == edited


def test_the_input_is_never_overwritten(out):
    out.write_text(json.dumps(make_rows()[0]))
    with pytest.raises(InputError, match="one of the inputs"):
        run(make_judge(), out, out, overwrite=True)
    assert read_rows(out) == make_rows(1)


def test_overwrite_keeps_the_old_result_if_the_judge_cannot_start(out, expected_bytes):
    def raise_engine_error(request):
        raise EngineError("no")

    run(make_judge(), make_rows(), out)
    with pytest.raises(EngineError):
        run(make_judge(raise_engine_error, name="other"), make_rows(), out, overwrite=True)
    assert out.read_bytes() == expected_bytes and read_record(out)["judge"]["model"] == "fake"


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_stopped_run_with_overwrite_resumes_unless_its_file_was_edited(
    out, expected_bytes, is_edited
):
    def crash_at_row_8(request):
        if request.item.id == "r8":
            raise EngineError("gone")
        return predict_by_length(request)

    run(make_judge(name="other"), make_rows(), out)
    with pytest.raises(EngineError):
        run(make_judge(crash_at_row_8), make_rows(), out, overwrite=True)
    if is_edited:
        out.write_bytes(out.read_bytes().replace(b"r1", b"mine"))
    assert run(make_judge(), make_rows(), out, overwrite=True).judged == (10 if is_edited else 8)
    assert out.read_bytes() == expected_bytes
    assert run(make_judge(), make_rows(), out, overwrite=True).judged == 10


def test_a_second_run_on_one_file_is_refused(out):
    def start_second_run(request):
        with pytest.raises(InputError, match="Another run"):
            run(make_judge(), make_rows(), out, overwrite=True)
        return "pass"

    assert run(make_judge(start_second_run), make_rows(2), out).judged == 2


def test_an_invalid_last_row_is_reported_before_judging(out):
    judge = make_judge()
    with pytest.raises(InputError, match="601"):
        run(judge, [*make_rows(600), {"id": "bad", "rubric": "correct", "input": "q"}], out)
    assert not get_requested_ids(judge) and not out.exists()


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx", ".parquet"])
def test_source_columns_are_kept_in_the_output(tmp_path, suffix):
    source_columns = {
        "label": "mine",
        "score": "s",
        "source_score": "t",
        "day": datetime.date(2020, 1, 2),
    }
    rows = [row | source_columns for row in make_rows(3)]
    rows[1]["rubric"], rows[2]["late"] = "quality", "x"
    answers = {"r0": EngineOutput(error="busy"), "r1": [0, 0, 0, 0.5, 0.5], "r2": [0.25, 0.75]}
    out = tmp_path / f"out{suffix}"
    run(make_judge(lambda request: answers[request.item.id]), rows, out)
    read_excel = partial(pandas.read_excel, engine="openpyxl")
    readers = {".csv": pandas.read_csv, ".xlsx": read_excel, ".parquet": pandas.read_parquet}
    table = readers[suffix](out) if suffix in readers else pandas.DataFrame(read_rows(out))
    assert list(table["id"]) == ["r0", "r1", "r2"]
    assert (table["error"][0], table["score"][1], table["label"][2]) == ("busy", 4.5, "fail")
    assert (table["confidence"][2], table["response"][2], table["late"][2]) == (0.75, "éé", "x")
    renamed_columns = table[["source_label", "source_source_score", "source_score"]]
    assert renamed_columns.values.tolist() == [["mine", "s", "t"]] * 3
    assert str(table["day"][0]).startswith("2020-01-02")


def test_a_rerun_rewrites_a_table_unless_it_was_edited(tmp_path):
    out = tmp_path / "out.csv"
    run(make_judge(lambda request: EngineOutput(error="busy")), make_rows(2), out)
    run(make_judge(), make_rows(2), out)
    with out.open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["pass", "fail"]
    out.write_text("my notes")
    with pytest.raises(InputError, match="changed since"):
        run(make_judge(), make_rows(2), out)
    assert out.read_text() == "my notes"


def test_the_output_serves_as_a_recorded_judge(out):
    run(make_judge(), [row | {"label": "fail", "score": 7} for row in make_rows()], out)
    assert Judge.load(out, RUBRICS).run(make_rows()) == make_judge().run(make_rows())


def test_training_hashes_propagate_through_run_records(out, tmp_path):
    judge, seen = make_judge(), TrainingDataHashes(rows={"b", "a"}, inputs={"c"})
    judge.manifest = JudgeManifest.model_construct(seen=seen)
    run(judge, make_rows(), out)
    assert read_record(out)["seen"] == {"rows": ["a", "b"], "inputs": ["c"]}
    second_path = tmp_path / "second.jsonl"
    run(Cascade(Judge.load(out, RUBRICS), make_judge(), 0.8), make_rows(), second_path)
    assert collect_training_hashes(Judge.load(second_path, RUBRICS)) == seen


def test_needs_review_is_an_output_column(tmp_path):
    cascade = Cascade(make_judge(), make_judge(lambda request: "pass"), 0.8)
    run(cascade, make_rows(2), tmp_path / "out.csv")
    assert list(pandas.read_csv(tmp_path / "out.csv")["needs_review"]) == [False, True]


def test_a_table_that_cannot_hold_a_row_loses_no_verdict(tmp_path):
    rows = [make_rows()[0] | {"note": "x" * 40_000}]
    with pytest.raises(InputError, match=r"/out\.xlsx, row 2.*out\.xlsx\.jsonl"):
        run(make_judge(), rows, tmp_path / "out.xlsx")
    assert read_rows(tmp_path / "out.xlsx.jsonl")[0]["label"] == "pass"


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr("judge_serve.batch.runner.GROUPING_WINDOW", 64)
    judge = make_judge(batch_size=64)
    judge.engine.infer = lambda requests: [EngineOutput(label="pass") for _ in requests]

    def measure_peak_memory(count):
        rows = (
            {"id": n, "rubric": "correct", "input": str(n), "response": "x" * 8000 + str(n)}
            for n in range(count)
        )
        tracemalloc.start()
        run(judge, rows, tmp_path / f"{count}.jsonl")
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(2400) < 1.3 * measure_peak_memory(800)


@pytest.mark.parametrize("is_older_record", [True, False])
def test_only_an_older_record_may_omit_parts_of_a_local_identity(out, is_older_record):
    judge = make_judge()
    judge.engine.identity = {"kind": "local", "precision": "auto"}
    run(judge, make_rows(), out)
    if is_older_record:
        record = read_record(out)
        del record["model_versions"]
        get_record_path(out).write_text(json.dumps(record))
    judge.engine.identity = {"kind": "local", "precision": resolve_precision("auto")}
    with nullcontext() if is_older_record else pytest.raises(InputError, match="precision"):
        assert run(judge, make_rows(), out).judged == 0
    assert (read_record(out)["judge"] == judge.identity) == is_older_record
