"""One record in each tool's export layout: input "q", response "a", and a failed `ok`."""

TEXTS = {"question": "q", "answer": "a"}
EXPORTS = {
    "langfuse-api": {
        "id": "t0",
        "input": {"args": ["q"], "kwargs": {}},
        "output": "a",
        "scores": [{"name": "ok", "value": 0, "source": "ANNOTATION", "comment": "Wrong."}],
    },
    "langfuse-ui": {
        "id": "t0",
        "bookmarked": False,
        "tags": ["x"],
        "input": '{"messages": [{"role": "user", "content": "q"}]}',
        "output": '{"role": "assistant", "content": "a"}',
        "comments": [],
        "ok": ["fail"],
    },
    "langsmith-runs": {
        "id": "r0",
        "run_type": "chain",
        "inputs": {"question": "q"},
        "outputs": {"answer": "a"},
        "feedback_stats": {"ok": {"n": 1, "avg": 0.0}},
    },
    "langsmith-dataset": {"inputs": TEXTS, "outputs": {"label": "fail"}, "metadata": {}},
    "phoenix": {
        "context.span_id": "s0",
        "attributes.input.value": "q",
        "attributes.output.value": "a",
        "annotation_name": "ok",
        "annotator_kind": "HUMAN",
        "result.label": "fail",
        "result.score": 0,
        "result.explanation": "Wrong.",
    },
    "label-studio": {
        "id": 0,
        "data": TEXTS,
        "annotations": [
            {"completed_by": 1, "result": [{"from_name": "ok", "value": {"choices": ["Fail"]}}]}
        ],
    },
    "label-studio-min": TEXTS
    | {"id": 0, "ok": "Fail", "annotator": 1, "annotation_id": 0, "lead_time": 3.2},
    "argilla": {
        "id": "a0",
        "fields": TEXTS,
        "suggestions": {"ok": {"value": "pass"}},
        "responses": {"ok": [{"value": "fail", "user_id": "u1"}]},
    },
    "argilla-flat": TEXTS | {"id": "a0", "ok.responses": ["fail"], "ok.responses.users": ["u1"]},
    "promptfoo": {
        "id": "p0",
        "prompt": {"raw": "q", "label": "{{question}}"},
        "provider": {"id": "echo"},
        "vars": {"question": "q"},
        "response": {"output": "a"},
        "success": False,
        "score": 0,
        "gradingResult": {"pass": False, "componentResults": [{"assertion": {"type": "contains"}}]},
    },
}
PROMPTFOO_CSV = (
    "city,[a] Open {{city}}?,Status,Score,Grader Reason,Comment,"
    "[b] short,Status,Score,Grader Reason,Comment\n"
    "Oslo,Yes,PASS,1.00,All assertions passed,,"
    "No,FAIL,0.00,Manual result (overrides all other grading results),Rude.\n"
)
