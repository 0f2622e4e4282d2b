from threading import Event, Timer

import pytest

from judge_core.manifest import JudgeManifest, TrainingDataHashes
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import Message
from judge_serve import EngineError, InputError, Judge, load_rubrics
from judge_serve.judges import remote
from tests.fakes import RUBRICS, make_function_judge, make_item
from tests.serving import run_server, score_by_keyword

CLIENT_RUBRICS = load_rubrics(
    {
        "correct": {"kind": "choice", "criteria": "Mine.", "levels": {"yes": "Y", "no": "N"}},
        "digits": {"kind": "rule", "pattern": r"\d"},
    }
)


@pytest.fixture(autouse=True)
def short_retry_interval(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_INTERVAL_SECONDS", 0.01)


def test_remote_verdicts_equal_local_verdicts():
    served = make_function_judge(score_by_keyword)
    served.manifest = JudgeManifest(
        base="base",
        rubrics=RUBRICS,
        template=PromptTemplate(),
        max_tokens=64,
        seen=TrainingDataHashes(rows={"r"}, inputs={"i"}),
    )
    turns = (Message(role="user", content="hi"), Message(role="assistant", content="hello"))
    items = [
        make_item(rubric, response="good")
        for rubric in ("quality", "stance", *CLIENT_RUBRICS.values())
    ]
    items += [make_item("better"), make_item(input=turns, response="", context=("a", "b"))]
    items += [make_item(extra={"email": "private"}, reference=("[1, 2]",))] * 2
    local = make_function_judge(score_by_keyword)
    with run_server(served) as client, Judge.load(client.url, CLIENT_RUBRICS) as judge:
        assert judge.judge_batch(items) == local.judge_batch(items)
        assert judge.rubrics == RUBRICS | CLIENT_RUBRICS
        assert judge.identity == {
            "kind": "remote",
            "model": served.identity["model"],
            "served": served.identity,
        }
        assert judge.manifest == served.manifest
    served_items, direct_items = (
        [r.item for r in source.engine.requests] for source in (served, local)
    )
    assert [(i.content_hash, i.rubric) for i in served_items] == [
        (i.content_hash, i.rubric) for i in direct_items
    ]
    assert not any(item.extra for item in served_items)


def test_batches_are_split_to_the_limits_and_only_an_oversized_row_fails():
    items = [make_item(id=n, response="x" * 3000 if n == 3 else "good") for n in range(9)]
    with (
        run_server(max_request_items=2, max_body_bytes=2000) as client,
        Judge.load(client.url) as judge,
    ):
        verdicts = judge.judge_batch(items)
    assert [verdict.label for verdict in verdicts] == ["pass"] * 3 + [None] + ["pass"] * 5
    assert "2,000 bytes" in verdicts[3].error


def test_api_key_is_read_only_from_the_environment(monkeypatch):
    monkeypatch.setenv("JUDGESMITH_API_KEY", "sesame")
    with run_server() as client:
        with Judge.load(client.url) as judge:
            assert judge.grade(input="q", response="good", rubric="correct").label == "pass"
            assert "sesame" not in str(judge.identity)
        monkeypatch.delenv("JUDGESMITH_API_KEY")
        for url in (client.url, client.url.replace("//", "//me:sesame@"), f"{client.url}?k=sesame"):
            with pytest.raises(InputError, match="JUDGESMITH_API_KEY") as raised:
                Judge.load(url)
            assert "sesame" not in str(raised.value)


def test_only_the_key_named_by_key_env_is_sent(monkeypatch):
    monkeypatch.setenv("JUDGESMITH_API_KEY", "sesame")
    monkeypatch.setenv("TEAM_KEY", "sesame")
    with run_server() as client:
        with pytest.raises(InputError, match="key_env"):
            remote.RemoteJudge(client.url, {}, key_env=None)
        monkeypatch.setenv("JUDGESMITH_API_KEY", "other")
        with remote.RemoteJudge(client.url, {}, key_env="TEAM_KEY") as judge:
            assert judge.judge_batch([make_item()])[0].label == "fail"


def test_client_selects_a_judge_retries_while_loading_and_detects_changes():
    judges = {name: make_function_judge(score_by_keyword, name=name) for name in "ab"}
    loaded = Event()
    judges["a"].start = lambda: loaded.wait(30)
    with run_server(judges, ready=False) as client:
        Timer(0.3, loaded.set).start()
        with pytest.raises(InputError, match="#a"):
            Judge.load(client.url)
        with pytest.raises(EngineError, match="404"):
            Judge.load(f"{client.url}/elsewhere")
        judge = Judge.load(f"{client.url}/#b")
        assert judge.judge_batch([make_item()])[0].label == "fail"
        assert [len(served.engine.requests) for served in judges.values()] == [0, 1]
        judge._info.identity = {"kind": "an earlier judge"}
        with pytest.raises(EngineError, match="different judge"):
            judge.judge_batch([make_item()])
    with judge, pytest.raises(EngineError, match="Cannot reach"):
        judge.judge_batch([make_item()])
