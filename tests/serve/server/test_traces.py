from judge_core.schema.rubric import load_rubrics
from tests.core.datasets.test_conversations import CALL, DONE, RESULT, TRANSCRIPT, USER
from tests.fakes import make_function_judge
from tests.serving import run_server


def test_service_judges_a_whole_trace():
    items = []

    def record_item(request):
        items.append(request.item)
        return "pass"

    rubrics = load_rubrics(
        {"done": {"kind": "pass_fail", "criteria": "?", "scope": "conversation"}}
    )
    body = {"input": [USER, CALL, RESULT, DONE], "tools": [{"name": "refund"}]}
    with run_server(make_function_judge(record_item, rubrics)) as client:
        assert client.post("/v1/judge", json=body).json()["label"] == "pass"
    assert items[-1].response == TRANSCRIPT and "- refund" in items[-1].input_text
