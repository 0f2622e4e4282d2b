import json
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from threading import Event, Timer

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from judge_core.errors import EngineError, InputError
from judge_serve.engines.base import EngineOutput
from judge_serve.judges.engine import EngineJudge
from judge_serve.server import Server
from tests.fakes import RUBRICS, FunctionEngine, make_function_judge
from tests.serving import run_server, score_by_keyword, wait_until

ROW = {"input": "q", "response": "good", "rubric": "correct"}
JSON_HEADERS = {"content-type": "application/json"}


class BlockingEngine(FunctionEngine):
    """Blocks every batch until `released` is set, and records its responses."""

    def __init__(self, respond=score_by_keyword):
        super().__init__(respond)
        self.released, self.batches = Event(), []

    def infer(self, requests):
        self.batches.append([request.item.response for request in requests])
        assert self.released.wait(30)
        return super().infer(requests)


def get_metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_for_queue(client, items):
    wait_until(lambda: get_metric(client, "judge_queue_items") == items)


def post_item(client, **fields):
    return client.post("/v1/judge", json=ROW | fields)


def send_raw_request(client, head, body=b""):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30)
    lines = ["POST /v1/judge HTTP/1.1", "Host: localhost", "Content-Type: application/json", head]
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + body)
    return connection


@pytest.fixture(scope="module")
def client():
    with run_server() as client:
        yield client


def test_server_verdicts_equal_direct_verdicts(client):
    pair = {"input": "q", "response_a": "good", "response_b": "bad"}
    rows = [ROW, {"id": "x", "input": "", "response": ""}, pair]
    expected = [verdict.to_row() for verdict in make_function_judge(score_by_keyword).run(rows)]
    assert len(expected) == 5
    assert client.post("/v1/judge/batch", json={"items": rows}).json()["verdicts"] == expected
    assert post_item(client).json() == expected[0]


def test_context_alias_is_rejected(client):
    def post_batch(**fields):
        return client.post("/v1/judge/batch", json={"items": [ROW | fields]})

    assert post_batch(ticket="7").status_code == 200
    assert "send `retrieved_contexts` as `context`" in post_batch(retrieved_contexts=["c"]).text


@pytest.mark.parametrize(
    ("fields", "status", "expected_message"),
    [
        ({"rubric": None}, 422, "Several rubrics"),
        ({"rubric": "absent"}, 422, "rubric"),
        ({"response": None}, 422, "response"),
        ({"input": None}, 422, "body.input"),
        ({"refrence": "x"}, 422, "refrence"),
        ({"judge": "other"}, 404, "judges served"),
        ({"rubric": {"kind": "score", "criteria": "c", "scale": [0, 10**18]}}, 422, "at most"),
        ({"rubric": {"kind": "rule", "pattern": "(a+)+$"}}, 422, "pattern"),
    ],
)
def test_invalid_request_gets_an_error_message(client, fields, status, expected_message):
    response = post_item(client, **fields)
    assert response.status_code == status
    assert expected_message in response.json()["error"]["message"]


@pytest.mark.parametrize(
    "body", [b"", b"\xff", b'{"response": "\\ud800"}', b'{"id": NaN}', b"[" * 5000], ids=len
)
def test_invalid_json_is_rejected(client, body):
    assert client.post("/v1/judge", content=body, headers=JSON_HEADERS).status_code == 400


def test_pages_load_no_external_assets(client):
    assert not re.search(r"https?:|innerHTML", client.get("/").text)
    assets = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert len(assets) >= 2
    assert all(path.startswith("/static/") and client.get(path).is_success for path in assets)


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example:8000"},
        {"host": "127.0.0.1.rebound.example"},
        {"origin": "http://site.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
    ],
)
def test_cross_site_requests_are_rejected_without_an_api_key(client, headers):
    assert client.post("/v1/judge", json=ROW, headers=headers).status_code == 403
    assert client.get("/v1/judges", headers=headers).status_code == 403


def test_same_origin_requests_are_accepted(client):
    for host in ("localhost:9", "[::1]:9"):
        headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        assert client.post("/v1/judge", json=ROW, headers=headers).is_success


def test_api_key_is_required_except_on_public_paths(monkeypatch):
    monkeypatch.setenv("JUDGESMITH_API_KEY", "sesame")
    with run_server() as client:
        schema = client.get("/openapi.json")
        assert "quality" not in schema.text + client.get("/").text
        routes = [(m, path) for path, methods in schema.json()["paths"].items() for m in methods]
        for invalid_headers in (
            {},
            {"authorization": "Bearer sesam"},
            {"authorization": b"Bearer \xe9"},
        ):
            replies = {
                path: client.request(method, path, headers=invalid_headers)
                for method, path in routes
            }
            public_paths = {path for path, reply in replies.items() if reply.status_code != 401}
            assert public_paths == {"/health", "/ready"}
        headers = {"authorization": "Bearer sesame", "host": "judge.example"}
        assert client.post("/v1/judge", json=ROW, headers=headers).json()["label"] == "pass"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "judge.example"])
def test_non_loopback_bind_requires_an_api_key(monkeypatch, host):
    monkeypatch.setenv("JUDGESMITH_API_KEY", " ")
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    with pytest.raises(InputError, match="JUDGESMITH_API_KEY"):
        Server(make_function_judge(score_by_keyword), host)


def test_port_in_use_raises_input_error(client):
    with pytest.raises(InputError, match="another --port"):
        Server(make_function_judge(score_by_keyword), port=client.base_url.port)


def test_oversized_requests_are_rejected_early():
    with run_server(
        max_body_bytes=1000, max_request_items=4, max_inline_rubrics=1, body_timeout=0.3
    ) as client:
        for head, body, status in [
            ("Content-Length: 1001", b"", b"413"),
            ("Transfer-Encoding: chunked", b"3e9\r\n" + b" " * 1001, b"413"),
            ("Content-Length: 10", b"{", b"408"),
        ]:
            with send_raw_request(client, head, body) as connection:
                assert connection.recv(100).split()[1] == status
        inline = [ROW | {"rubric": {"kind": "pass_fail", "criteria": text}} for text in "ab"]
        for rows in ([ROW] * 5, [{"input": "q", "response": "fits three rubrics"}] * 2, inline):
            assert client.post("/v1/judge/batch", json={"items": rows}).status_code == 413
        assert client.post("/v1/judge/batch", json={"items": inline[:1] * 4}).is_success


@pytest.mark.parametrize(
    "limit", [{"max_queued_items": 2}, {"max_active_requests": 2}, {"max_buffered_bytes": 130}]
)
def test_server_at_capacity_returns_429_and_recovers(limit):
    engine = BlockingEngine()
    with run_server(EngineJudge(engine, RUBRICS), **limit) as client, ThreadPoolExecutor() as pool:
        futures = [pool.submit(post_item, client) for _ in range(2)]
        wait_for_queue(client, 2)
        rejected = post_item(client)
        assert (rejected.status_code, rejected.headers["retry-after"]) == (429, "1")
        engine.released.set()
        assert all(future.result().is_success for future in futures)
        assert post_item(client).is_success
        assert get_metric(client, "judge_requests_total", route="/v1/judge", status="429") == 1


def test_concurrent_requests_share_batches_and_failures_are_isolated():
    def compute_output(request):
        if error := {"13": InputError("no such token"), "14": KeyError()}.get(request.item.id):
            raise error
        return score_by_keyword(request)

    engine = BlockingEngine(compute_output)
    with run_server(EngineJudge(engine, RUBRICS)) as client, ThreadPoolExecutor(64) as pool:
        replies = pool.map(
            lambda n: post_item(client, id=n, response=["good", "bad"][n % 2]), range(64)
        )
        wait_for_queue(client, 64)
        engine.released.set()
        verdicts = [reply.json() for reply in replies]
        expected = [(str(n), None if n in (13, 14) else ["pass", "fail"][n % 2]) for n in range(64)]
        assert [(verdict["id"], verdict["label"]) for verdict in verdicts] == expected
        assert verdicts[13]["error"] == "no such token"
        assert get_metric(client, "judge_batch_items_count") <= 2
        assert get_metric(client, "judge_verdicts_total", rubric="correct", label="pass") == 31
        assert get_metric(client, "judge_failures_total") == 2


def test_jobs_run_round_robin_and_disconnected_clients_are_dropped():
    engine = BlockingEngine()
    engine.batch_size = 2
    with run_server(EngineJudge(engine, RUBRICS)) as client, ThreadPoolExecutor() as pool:
        rows = [ROW | {"id": str(n), "response": str(n)} for n in range(5)]
        large = pool.submit(client.post, "/v1/judge/batch", json={"items": rows})
        wait_until(lambda: engine.batches)
        body = json.dumps(ROW | {"response": "left"}).encode()
        with send_raw_request(client, f"Content-Length: {len(body)}", body):
            wait_for_queue(client, 6)
        wait_for_queue(client, 5)
        small = pool.submit(post_item, client, response="small")
        wait_for_queue(client, 6)
        client.stop()  # Accepted requests still complete.
        engine.released.set()
        assert small.result().is_success
        assert [verdict["id"] for verdict in large.result().json()["verdicts"]] == list("01234")
        assert engine.batches == [["0", "1"], ["small", "2"], ["3", "4"]]


@pytest.mark.parametrize("partial_request", [b"", b"POST /v1/judge HTTP/1.1\r\nHost: loc"])
def test_incomplete_headers_time_out(partial_request):
    with (
        run_server(header_timeout=0.5) as client,
        socket.create_connection(("127.0.0.1", client.base_url.port), timeout=30) as connection,
    ):
        connection.sendall(partial_request)
        assert connection.recv(100) == b""


def test_header_timeout_ignores_a_slow_verdict_and_applies_to_the_next_request():
    engine, body = BlockingEngine(), json.dumps(ROW).encode()
    with run_server(EngineJudge(engine, RUBRICS), header_timeout=0.5) as client:
        Timer(1, engine.released.set).start()
        with send_raw_request(client, f"Content-Length: {len(body)}", body) as connection:
            response = HTTPResponse(connection)
            response.begin()
            assert json.load(response)["label"] == "pass"
            connection.sendall(b"GET /health HT")
            assert connection.recv(100) == b""


def test_server_is_live_but_not_ready_while_loading():
    judge, loaded = make_function_judge(score_by_keyword), Event()
    judge.start = lambda: loaded.wait(30)
    with run_server(judge, ready=False) as client:
        statuses = [client.get("/health"), client.get("/ready"), post_item(client)]
        loaded.set()
        assert [reply.status_code for reply in statuses] == [200, 503, 503]
        wait_until(lambda: post_item(client).is_success)


def test_failed_batch_returns_503_and_dead_engine_stops_the_server():
    class KillableJudge(EngineJudge):
        is_alive = True

    def compute_output(request):
        if request.item.response == "outage":
            raise EngineError("down")
        return EngineOutput(error="too long")

    judge = KillableJudge(FunctionEngine(compute_output), RUBRICS)
    with run_server(judge) as client:
        assert post_item(client, response="outage").status_code == 503
        assert post_item(client).json()["error"] == "too long"
        judge.is_alive = False
        with pytest.raises(EngineError, match="died"):
            client.run.result(30)


def test_the_command_serves_named_judges_and_stops_cleanly_on_sigterm(tmp_path):
    (tmp_path / "r.yaml").write_text("correct: {kind: pass_fail, criteria: Right.}")
    for label in ("pass", "fail"):
        (tmp_path / f"{label}.jsonl").write_text(json.dumps({"id": "1", "label": label}))
    arguments = ["serve", "kind=pass.jsonl", "harsh=fail.jsonl", "--rubrics=r.yaml", "--port=0"]
    command = [sys.executable, "-m", "judge_cli", *arguments]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127.0.0.1:\d+", process.stderr.readline())[0]
            assert process.stderr.readline().startswith("Ready")
            with httpx.Client(base_url=url, trust_env=False) as client:
                wait_until(lambda: client.get("/ready").is_success)
                assert post_item(client, id=1, judge="kind").json()["label"] == "pass"
                assert post_item(client, id=1, judge="harsh").json()["label"] == "fail"
                assert post_item(client, id=1).status_code == 422
        finally:
            process.terminate()
    assert process.returncode == 0


def test_schemathesis_finds_no_server_error(tmp_path):
    rubrics = {name: RUBRICS[name] for name in ("quality", "better")}
    with run_server(make_function_judge(score_by_keyword, rubrics)) as client:
        options = ["--checks=not_a_server_error,response_schema_conformance", "--seed=1"]
        options += ["--phases=examples,fuzzing", "--max-examples=12", "--generation-database=none"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{client.url}/openapi.json"]
        run = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
        assert get_metric(client, "judge_requests_total", route="/v1/judge", status="200") > 0
        assert get_metric(client, "judge_requests_total", route="/v1/judge", status="422") > 0
