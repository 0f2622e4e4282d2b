import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest

from judge_core.manifest import JudgeManifest, find_required_fields, select_text_columns
from judge_serve import EngineError, InputError, run
from tests.fakes import RUBRICS, make_function_judge, make_item


def predict_by_length(request):
    probs = [0.0] * len(request.item.rubric.labels)
    probs[len(request.item.response) % 2] = 1.0
    return probs


def record_batch_sizes(judge):
    batch_sizes, infer = [], judge.engine.infer
    judge.engine.infer = lambda requests: batch_sizes.append(len(requests)) or infer(requests)
    return batch_sizes


def make_rows(count):
    return [{"rubric": "correct", "input": f"q{n}", "response": "r" * n} for n in range(count)]


def test_the_rubric_argument_overrides_a_rubric_column():
    judge = make_function_judge(predict_by_length)
    rows = [row | {"quality": 5} for row in make_rows(2)]
    assert [(v.rubric, v.label) for v in judge.run(rows, rubric="quality")] == [
        ("quality", 1),
        ("quality", 2),
    ]
    assert judge.run(rows, rubric={"kind": "rule", "min_length": 1})[0].label == "fail"
    with pytest.raises(InputError, match=r"no rubric 'other'. Use one of: quality"):
        judge.run(rows, rubric="other")
    with pytest.raises(InputError, match="has rubric 'correct'"):
        judge.run([make_item("correct")], rubric="quality")


@pytest.mark.parametrize("index", [[9, 3, 9], pandas.MultiIndex.from_arrays([[2, 1, 2], [*"abc"]])])
def test_a_dataframe_gives_a_dataframe_with_its_index(index):
    frame = pandas.DataFrame({"question": "q", "answer": ["a", "bb", "a"]}, index=index)
    judge = make_function_judge(predict_by_length)
    result = judge.run(frame, rubric="correct")
    assert result.index.equals(frame.index) and list(frame.columns) == ["question", "answer"]
    assert list(result["label"]) == ["fail", "pass", "fail"] and result["error"].isna().all()
    assert asyncio.run(judge.arun(frame, rubric="correct")).equals(result)
    assert judge.run(frame).index.equals(frame.index.repeat(3))
    assert judge.run(frame[:0]).empty


def test_concurrent_async_calls_share_a_batch_and_equal_the_serial_verdicts():
    judge, rows = make_function_judge(predict_by_length), make_rows(64)
    expected = [judge.grade(**row) for row in rows]
    batch_sizes = record_batch_sizes(judge)

    async def grade_concurrently():
        return await asyncio.gather(*(judge.agrade(**row) for row in rows))

    assert asyncio.run(grade_concurrently()) == expected
    assert batch_sizes == [64]
    judge.batch_size = 50
    assert asyncio.run(judge.arun(rows)) == expected
    assert batch_sizes == [64, 50, 14]


def test_threads_share_batches_and_never_call_the_engine_concurrently():
    lock, rows = threading.Lock(), make_rows(16)

    def wait_for_all_requests(request):
        assert lock.acquire(blocking=False)
        deadline = time.monotonic() + 30
        while len(batch_sizes) == 1 and judge._queue.item_count < 16:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        lock.release()
        return predict_by_length(request)

    judge = make_function_judge(wait_for_all_requests)
    batch_sizes = record_batch_sizes(judge)
    with ThreadPoolExecutor(16) as pool:
        verdicts = list(pool.map(lambda row: judge.grade(**row), rows))
    assert verdicts == make_function_judge(predict_by_length).run(rows)
    assert len(batch_sizes) <= 2


@pytest.mark.parametrize(("error", "failure_count"), [(InputError, 1), (EngineError, 4)])
def test_only_an_engine_error_reaches_the_other_callers(error, failure_count):
    def fail_on_one_item(request):
        if request.item.input == "q2":
            raise error("failed")
        return "pass"

    judge = make_function_judge(fail_on_one_item)

    async def grade_concurrently():
        calls = (judge.agrade(**row) for row in make_rows(4))
        return await asyncio.gather(*calls, return_exceptions=True)

    results = asyncio.run(grade_concurrently())
    assert sum(isinstance(result, error) for result in results) == failure_count
    assert judge.grade(**make_rows(1)[0]).label == "pass"


def test_cancelling_a_task_drops_its_remaining_items():
    is_started, is_released = threading.Event(), threading.Event()
    judge = make_function_judge(lambda _: is_started.set() or (is_released.wait(30) and "pass"))
    judge.batch_size = 1

    async def cancel_and_grade():
        task = asyncio.create_task(judge.arun(make_rows(5)))
        await asyncio.to_thread(is_started.wait, 30)
        task.cancel()
        await asyncio.wait([task])
        is_released.set()
        return await judge.agrade(**make_rows(1)[0])

    assert asyncio.run(cancel_and_grade()).label == "pass"
    assert len(judge.engine.requests) == 2


@pytest.fixture
def judge_fitted_with_context():
    training_items = [make_item(context=("c",), reference=("r",)), make_item(context=("d",))]
    judge = make_function_judge(lambda request: "pass" if request.item.context else "fail")
    judge.manifest = JudgeManifest.model_construct(
        rubrics=RUBRICS,
        columns=select_text_columns({"context": "policy", "label": "grade"}),
        required_fields=find_required_fields(training_items),
    )
    return judge


@pytest.mark.parametrize("column", ["policy", "context"])
def test_the_column_mapping_of_the_fit_is_the_default(judge_fitted_with_context, column, tmp_path):
    row = make_rows(1)[0] | {column: "30 days"}
    assert judge_fitted_with_context.grade(**row).label == "pass"
    assert run(judge_fitted_with_context, [row], tmp_path / "out.jsonl").failures == {}


def test_a_field_that_every_training_row_had_is_required(judge_fitted_with_context, tmp_path):
    judge, rows = judge_fitted_with_context, make_rows(2)
    with pytest.raises(InputError, match=r"No row has `context`.*'policy'"):
        run(judge, rows, tmp_path / "out.jsonl")
    with pytest.raises(InputError, match="No row has `context`"):
        judge.grade(**rows[0])
    complete, incomplete = judge.run([rows[0] | {"context": "c"}, rows[1]])
    assert (complete.label, incomplete.label) == ("pass", None) and "no context" in incomplete.error
    assert judge.run(rows, rubric={"name": "correct", "kind": "pass_fail", "criteria": "New."})


@pytest.mark.parametrize(
    ("fields", "reason_first"),
    [
        ({"reasoning_rubrics": ["correct"]}, True),
        ({"reasoning_rubrics": ["quality"]}, False),
        ({"training": {"kept": "solve"}}, False),
        ({"training": {"kept": "gradient"}}, True),
    ],
)
def test_a_fitted_judge_reasons_first_only_if_it_was_trained_to(fields, reason_first):
    judge = make_function_judge(lambda _: "pass")
    judge.manifest = JudgeManifest.model_construct(rubrics=RUBRICS, **fields)
    judge.grade("before", **make_rows(1)[0])
    assert judge.engine.requests[0].reason_first is reason_first
