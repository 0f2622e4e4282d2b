import re
from dataclasses import replace

import pytest

from judge_core.datasets import write_table
from judge_core.datasets.golden import read_golden
from judge_core.datasets.splits import split_groups, split_train_test
from judge_core.errors import InputError
from judge_core.manifest import TrainingDataHashes
from judge_core.schema.rubric import load_rubrics
from judge_eval import refine
from judge_train.config import FitConfig
from judge_train.data.splits import split_dataset
from tests.fake_apis import FakeApi
from tests.fakes import RUBRICS, make_example, make_function_judge

GOLDEN = [
    make_example(
        "fail" if index % 2 else "pass",
        id=index,
        response=f"{'rude' if index % 2 else 'kind'} row{index}.",
    )
    for index in range(80)
]
NON_TEST, TEST = split_train_test(GOLDEN)
TRAIN, VALIDATION = split_groups(NON_TEST, 0.5)
PROPOSAL = {"diagnosis": "Tone counts.", "criteria": "No: it is right and polite.", "levels": {}}


def get_ids(examples):
    return {example.item.id for example in examples}


def find_prompt_ids(requests):
    return {row for request in requests for row in re.findall(r"row(\d+)\.", request.prompt)}


def make_improvable_judge(examples):
    """Return a judge that the proposed rubric improves only on `examples`."""

    def compute_output(request):
        item = request.item
        is_improved = "polite" in item.rubric.criteria and item.id in get_ids(examples)
        return "fail" if is_improved and "rude" in item.response else "pass"

    return make_function_judge(compute_output)


@pytest.fixture
def api():
    with FakeApi(lambda request: PROPOSAL) as server:
        yield server


def test_improved_rubric_is_written_and_test_rows_are_not_sent(api, cli, tmp_path):
    def compute_output(request):
        if "criteria" in request.schema_properties:
            return PROPOSAL
        return "fail" if "polite" in request.prompt and "rude" in request.prompt else "pass"

    api.respond = compute_output
    write_table(tmp_path / "gold.jsonl", [example.to_row() for example in GOLDEN])
    original = "correct: {kind: pass_fail, criteria: Right.}\n"
    original += "sure: {kind: choice, criteria: Sure., levels: {yes: It is., no: It is not.}}\n"
    rubrics, new = tmp_path / "r.yaml", tmp_path / "new.yaml"
    rubrics.write_text(original)
    command = [
        "refine",
        api.write_endpoint_file(tmp_path),
        tmp_path / "gold.jsonl",
        "--rubrics",
        rubrics,
        "--out",
    ]

    assert "correct: improved" in cli(*command, new).out
    assert load_rubrics(new)["correct"].criteria == PROPOSAL["criteria"]
    assert load_rubrics(new)["sure"] == load_rubrics(rubrics)["sure"]
    assert find_prompt_ids(api.requests) == get_ids(NON_TEST)
    proposer_ids = find_prompt_ids(
        request for request in api.requests if "criteria" in request.schema_properties
    )
    assert proposer_ids and proposer_ids <= get_ids(TRAIN)
    assert cli(*command, rubrics).code == 2 and rubrics.read_text() == original


@pytest.mark.parametrize(
    "improved_examples",
    [TRAIN, [*TRAIN, next(example for example in VALIDATION if example.label == "fail")]],
)
def test_gain_without_validation_gain_is_rejected(api, tmp_path, improved_examples):
    result = refine(
        make_improvable_judge(improved_examples),
        GOLDEN,
        out=tmp_path / "new.yaml",
        proposer=api.write_endpoint_file(tmp_path),
    )
    refinement = result.rubrics["correct"]
    assert refinement.proposal and not refinement.kept and not (tmp_path / "new.yaml").exists()


def test_excluded_rows_are_fit_test_split(api, tmp_path):
    rubrics = RUBRICS | load_rubrics({"short": {"kind": "rule", "max_length": 9}})
    rule_examples = [make_example("pass", rubrics["short"], f"r{index}") for index in range(9)]
    corrected = [replace(example, label="pass") for example in GOLDEN[:20]]
    files = [tmp_path / "golden.jsonl", tmp_path / "sheet.csv"]
    for file, rows in zip(files, (GOLDEN + rule_examples, corrected), strict=True):
        write_table(file, [example.to_row() for example in rows])
    judge = make_improvable_judge(GOLDEN)
    refine(judge, files, rubrics, proposer=api.write_endpoint_file(tmp_path))
    (splits,) = split_dataset(
        read_golden(files, rubrics), None, 0, TrainingDataHashes(), FitConfig()
    )
    assert get_ids(GOLDEN) - {request.item.id for request in judge.engine.requests} == get_ids(
        splits.test
    )


def test_explicit_test_file_is_excluded(api, tmp_path):
    judge = make_improvable_judge(GOLDEN)
    result = refine(judge, GOLDEN, proposer=api.write_endpoint_file(tmp_path), test=GOLDEN[:10])
    assert result.rubrics["correct"].kept
    assert {request.item.id for request in judge.engine.requests} == get_ids(GOLDEN[10:])


@pytest.mark.parametrize(
    "reply", [{"criteria": " "}, {"criteria": ["x"]}, {"criteria": "x", "levels": "y"}]
)
def test_invalid_proposal_is_ignored(api, tmp_path, reply):
    api.respond = lambda request: reply
    result = refine(
        make_improvable_judge(GOLDEN), GOLDEN, proposer=api.write_endpoint_file(tmp_path), rounds=1
    )
    assert not result.rubrics["correct"].kept and "unusable" in result.notes[0]


def test_unsupported_judges_are_rejected(tmp_path):
    with pytest.raises(InputError, match="--proposer"):
        refine(make_improvable_judge([]), GOLDEN)
    write_table(tmp_path / "v.jsonl", [{"id": "0", "label": "pass"}])
    with pytest.raises(InputError, match="Recorded verdicts cannot"):
        refine(tmp_path / "v.jsonl", GOLDEN, RUBRICS)


def test_test_file_works_without_input_column(api, tmp_path):
    rows = [
        {"response": example.item.response, "label": example.label, "rubric": "correct"}
        for example in GOLDEN
    ]
    judge, proposer = make_improvable_judge([]), api.write_endpoint_file(tmp_path)
    result = refine(judge, rows, proposer=proposer, test=rows[:10], columns={"input": "none"})
    assert result.test_rows == 10
    judged = {request.item.response for request in judge.engine.requests}
    assert judged and judged.isdisjoint(row["response"] for row in rows[:10])
