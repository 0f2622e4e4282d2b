"""Factories and fake judges for tests."""

from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import load_rubrics
from judge_serve.engines.base import EngineOutput
from judge_serve.judges.engine import EngineJudge

RUBRICS = load_rubrics(
    {
        "quality": {"kind": "score", "scale": [1, 5], "criteria": "It helps."},
        "correct": {"kind": "pass_fail", "criteria": "It is right."},
        "stance": {
            "kind": "choice",
            "criteria": "What it does.",
            "levels": {"complies": "Helps.", "refuses": "Declines.", "partial": "Both."},
        },
        "better": {"kind": "pairwise", "criteria": "Which helps more."},
    }
)


def make_item(rubric="correct", id="1", **fields):
    rubric = RUBRICS[rubric] if isinstance(rubric, str) else rubric
    responses = {"response_a": "a", "response_b": "b"} if rubric.is_pairwise else {"response": "r"}
    return Item(id=str(id), rubric=rubric, **{"input": f"question {id}", **responses, **fields})


def make_example(label, rubric="correct", id="1", feedback=None, **fields):
    """`label` is an adjudicated label, or a dict of labels by rater."""
    annotations = {"labels": label} if isinstance(label, dict) else {"label": label}
    return Example(item=make_item(rubric, id, **fields), feedback=feedback, **annotations)


class FunctionEngine:
    """A fake engine. `answer(request)` returns an `EngineOutput`, a list of probs or a label."""

    batch_size = 256

    def __init__(self, answer, name="fake"):
        self.answer = answer
        self.identity = {"kind": "fake", "model": name}
        self.requests = []

    def infer(self, requests):
        self.requests += requests
        return [_to_engine_output(self.answer(request)) for request in requests]

    def start(self):
        pass

    def close(self):
        pass


def _to_engine_output(result):
    if isinstance(result, EngineOutput):
        return result
    return EngineOutput(probs=result) if isinstance(result, list) else EngineOutput(label=result)


def make_function_judge(answer, rubrics=RUBRICS, name="fake"):
    return EngineJudge(FunctionEngine(answer, name), rubrics)
