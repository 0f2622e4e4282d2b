import json
import random
import subprocess
import sys
import time
import zlib

import pytest
import yaml

from tests.fake_apis import API_KEY, ErrorReply, FakeApi, RawCompletion
from tests.fakes import RUBRICS

ROW_COUNT = 60


@pytest.fixture
def api(monkeypatch):
    def respond_by_checksum(request):
        checksum = zlib.crc32(request.prompt.encode())
        return request.labels[checksum % len(request.labels)]

    with FakeApi(respond_by_checksum) as server:
        server.patch_environment(monkeypatch)
        yield server


@pytest.fixture
def input_arguments(tmp_path):
    rows = [
        {"input": f"question {n % 7}", "response": f"answer {n}", "rubric": "quality", "team": n}
        for n in range(ROW_COUNT)
    ]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "rubrics.yaml").write_text(yaml.dump({"quality": RUBRICS["quality"].to_dict()}))
    return [tmp_path / "items.jsonl", "--rubrics", tmp_path / "rubrics.yaml"]


def build_command(*arguments):
    return [sys.executable, "-m", "judge_cli", "run", *map(str, arguments)]


def test_the_cache_is_on_unless_turned_off(cli, api, input_arguments, tmp_path):
    result = cli("run", "openai:m", *input_arguments, "--out", tmp_path / "a.jsonl")
    assert (result.code, result.out) == (0, "") and "60 verdicts, 0 failed" in result.err
    cli("run", "openai:m", *input_arguments, "--out", tmp_path / "b.jsonl")
    assert len(api.requests) == ROW_COUNT
    assert (tmp_path / "a.jsonl").read_bytes() == (tmp_path / "b.jsonl").read_bytes()
    cli("run", "openai:m", *input_arguments, "--out", tmp_path / "c.jsonl", "--no-cache")
    assert len(api.requests) == 2 * ROW_COUNT
    durations = [
        json.loads((tmp_path / f"{n}.jsonl.run.json").read_text())["seconds"] for n in "abc"
    ]
    assert [seconds is None for seconds in durations] == [False, True, False]
    assert not any(API_KEY in path.read_text() for path in tmp_path.iterdir())


def test_a_dry_run_estimates_the_cost_and_writes_nothing(cli, api, input_arguments, tmp_path):
    spec = api.write_endpoint_file(tmp_path, prices={"input": 0, "output": 1000})
    before = set(tmp_path.iterdir())
    result = cli("run", spec, *input_arguments, "--out", tmp_path / "out.jsonl", "--dry-run")
    assert "60 API calls" in result.out and "about 18.00" in result.out
    assert not api.requests and set(tmp_path.iterdir()) == before


def test_the_estimate_counts_every_api_vote_of_a_panel_within_a_cascade(
    cli, api, input_arguments, tmp_path
):
    api.write_endpoint_file(tmp_path, name="paid.yaml", prices={"input": 0, "output": 1000})
    (tmp_path / "panel.yaml").write_text("panel: {judges: [paid.yaml], samples: 3}")
    cascade_path = tmp_path / "cascade.yaml"
    cascade_path.write_text("cascade: {first: panel.yaml, second: paid.yaml, threshold: 0.9}")
    result = cli(
        "run", cascade_path, *input_arguments, "--out", tmp_path / "out.jsonl", "--dry-run"
    )
    assert "240 API calls" in result.out and "about 72.00" in result.out


def test_a_run_stopped_by_its_cap_resumes_at_other_prices(cli, api, input_arguments, tmp_path):
    def run_at_price(price):
        prices = {"input": 0, "output": price}
        spec = api.write_endpoint_file(tmp_path, prices=prices, max_output_tokens=20, concurrency=2)
        return cli(
            "run",
            spec,
            *input_arguments,
            "--out",
            tmp_path / "o.jsonl",
            "--max-cost",
            41,
        )

    stopped = run_at_price(50_000)
    assert stopped.code == 3 and "32 of 60" in stopped.err and len(api.requests) == 41
    assert run_at_price(10).code == 0 and len(api.requests) == ROW_COUNT


def test_replies_that_could_not_be_written_are_not_paid_again(
    cli, api, input_arguments, tmp_path, monkeypatch
):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    arguments = ["run", "openai:m", *input_arguments, "--out", tmp_path / "out.jsonl"]
    with monkeypatch.context() as patch:
        patch.setattr("judge_serve.batch.journal.Journal.add_verdicts", raise_disk_full)
        assert cli(*arguments).code == 2
    assert cli(*arguments).code == 0 and len(api.requests) == ROW_COUNT


@pytest.mark.parametrize("is_older_record", [False, True])
def test_a_run_does_not_resume_under_another_model_version(
    cli, api, input_arguments, tmp_path, is_older_record
):
    out, record_path = tmp_path / "out.jsonl", tmp_path / "out.jsonl.run.json"
    arguments = ["run", "openai:m", *input_arguments, "--out", out]
    api.model_version = "m-january"
    cli(*arguments)
    out.write_text("".join(out.read_text().splitlines(keepends=True)[:10]))
    record = json.loads(record_path.read_text())
    assert record.pop("model_versions") == ["m-january"]
    if is_older_record:
        record_path.write_text(json.dumps(record))
    api.model_version = "m-march"
    result = cli(*arguments)
    assert result.code == 2 and "m-january, which is now m-march" in result.err
    api.model_version = "m-january"
    assert cli(*arguments).code == 0 and len(out.read_text().splitlines()) == ROW_COUNT


def test_a_bad_key_is_one_message_and_leaves_no_file(cli, api, input_arguments, tmp_path):
    api.respond = lambda request: ErrorReply(401, API_KEY)
    result = cli("run", "openai:m", *input_arguments, "--out", tmp_path / "out.jsonl")
    assert result.code == 3 and "OPENAI_API_KEY" in result.err and API_KEY not in result.err
    assert not list(tmp_path.glob("*out*"))


def test_kills_at_random_times_give_the_uninterrupted_result(cli, api, input_arguments, tmp_path):
    arguments = [api.write_endpoint_file(tmp_path, concurrency=1), *input_arguments, "--out"]
    cli("run", *arguments, tmp_path / "whole.jsonl", "--no-cache")
    api.requests.clear()
    rng = random.Random(0)
    kill_points = sorted(rng.sample(range(1, ROW_COUNT - 5), 3))
    for call_count in kill_points:
        with subprocess.Popen(build_command(*arguments, tmp_path / "out.jsonl")) as process:
            while len(api.requests) < call_count and process.poll() is None:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
    assert cli("run", *arguments, tmp_path / "out.jsonl").code == 0
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert len(api.requests) <= ROW_COUNT + len(kill_points), "only a call in flight is paid twice"
    assert not list(tmp_path.glob(".*"))


def test_two_ray_workers_equal_a_plain_run(cli, api, input_arguments, tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    arguments = [
        api.write_endpoint_file(tmp_path, concurrency=1),
        *input_arguments,
        "--no-cache",
        "--out",
    ]
    cli("run", *arguments, tmp_path / "plain.jsonl")
    api.requests.clear()
    api.max_concurrency, respond, deadline = 0, api.respond, time.monotonic() + 120

    def wait_for_both_workers(request):
        while api.max_concurrency < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return respond(request)

    api.respond = wait_for_both_workers
    subprocess.run(
        build_command(*arguments, tmp_path / "ray.jsonl", "--ray"), check=True, timeout=300
    )
    assert (tmp_path / "ray.jsonl").read_bytes() == (tmp_path / "plain.jsonl").read_bytes()
    assert (len(api.requests), api.max_concurrency) == (ROW_COUNT, 2)


def test_the_exit_code_is_3_only_if_every_row_fails(cli, api, input_arguments, tmp_path):
    arguments = ["run", "openai:m", *input_arguments, "--out", tmp_path / "out.jsonl"]
    api.respond = lambda request: RawCompletion("no verdict")
    result = cli(*arguments)
    assert result.code == 3 and "60 verdicts, 60 failed" in result.err
    api.respond = lambda request: 3 if "answer 7" in request.prompt else RawCompletion("no verdict")
    result = cli(*arguments, "--overwrite")
    assert result.code == 0 and "60 verdicts, 59 failed" in result.err
