import pytest
import yaml

from judge_serve import EngineError, Judge
from tests.fakes import RUBRICS, make_item

pytestmark = pytest.mark.real


def load_judge(server, directory, **settings):
    endpoint = {"model": server.model, "base_url": f"{server.url.removesuffix('/v1')}/v1"}
    (directory / "chat.yaml").write_text(yaml.safe_dump({"endpoint": endpoint | settings}))
    return Judge.load(directory / "chat.yaml", RUBRICS)


def test_vllm_chat_server_returns_verdicts_with_probabilities(vllm_server, tmp_path):
    items = [
        make_item(rubric, input=f"What is {n} + {n}?", response=f"It is {2 * n}.")
        for rubric in ("correct", "quality", "stance")
        for n in (1, 2, 3, 4)
    ]
    too_long = make_item(response="word " * 20_000)
    with load_judge(vllm_server, tmp_path, max_output_tokens=96, concurrency=16) as judge:
        *verdicts, rejected = judge.judge_batch([*items, too_long], "before")
    assert rejected.label is None and "HTTP 400" in rejected.error
    # A model this small may reach the token limit, which must be reported as a failure.
    assert all("cut off" in verdict.error for verdict in verdicts if verdict.label is None)
    successful = [verdict for verdict in verdicts if verdict.label is not None]
    assert any(verdict.details["method"] == "logprobs" for verdict in successful)
    for verdict in successful:
        assert verdict.label in RUBRICS[verdict.rubric].labels and verdict.usage.input_tokens > 100
        assert verdict.probs is None or sum(verdict.probs.values()) == pytest.approx(1)


def test_unknown_model_raises_engine_error(vllm_server, tmp_path):
    with (
        load_judge(vllm_server, tmp_path, model="other") as judge,
        pytest.raises(EngineError, match="404"),
    ):
        judge.judge_batch([make_item(id=n) for n in range(20)])
