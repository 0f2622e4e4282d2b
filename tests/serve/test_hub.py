import json
import os
import shutil
import subprocess
import sys

import pytest

from judge_core.manifest import JudgeManifest
from judge_serve import InputError, load_rubrics, push_to_hub
from tests.conftest import ROOT
from tests.fake_hub import FakeRepo, run_fake_hub

FIXTURE_DIRECTORY = ROOT / "tests" / "fixtures" / "format_v1"
# A subprocess, because the hub libraries read HF_ENDPOINT when they are imported.
ROUND_TRIP_SCRIPT = """
import json, sys
from judge_serve import Judge, push_to_hub
from judge_train import export

adapter, merged, items = sys.argv[1:]
export(adapter, merged, precision="float32")
for directory in (adapter, merged):
    push_to_hub(directory, "team/judge")
    with Judge.load("team/judge", precision="float32") as judge:
        print(json.dumps([verdict.to_row() for verdict in judge.run(items)]))
"""


@pytest.fixture
def hub(monkeypatch):
    with run_fake_hub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "test-token")
        yield server


@pytest.fixture
def judge_directory(tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / "gradient", tmp_path / "adapter")


def test_a_push_is_private_and_omits_reports_and_verdicts(hub, judge_directory, cli):
    (judge_directory / "notes.json").write_text("question 1")
    result = cli("push", judge_directory, "team/judge")
    repo = hub.repos["team/judge"]
    assert result.code == 0 and repo.commit in result.out and repo.is_private
    assert set(repo.files) == {"judge.json", "adapter_config.json", "adapter_model.safetensors"}


@pytest.mark.parametrize(
    ("repo", "message"),
    [
        (FakeRepo(is_private=False), "is public"),
        (FakeRepo(is_private=True, files={"model.safetensors": b"weights"}), "not a judge"),
    ],
)
def test_an_unsuitable_repository_is_unchanged(hub, judge_directory, repo, message):
    hub.repos["team/judge"] = repo
    with pytest.raises(InputError, match=message):
        push_to_hub(judge_directory, "team/judge")
    assert "judge.json" not in repo.files


EXAMPLE_RUBRICS = load_rubrics(
    {"a": {"kind": "pass_fail", "criteria": "c", "examples": [{"response": "r", "label": "pass"}]}}
)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"base": "/models/base"}, "judge export"), ({"rubrics": EXAMPLE_RUBRICS}, "quote rows")],
)
def test_a_judge_that_cannot_be_published_is_refused(hub, judge_directory, change, message):
    JudgeManifest.load(judge_directory).model_copy(update=change).save(judge_directory)
    with pytest.raises(InputError, match=message):
        push_to_hub(judge_directory, "team/judge", private=False)
    assert not hub.repos


def test_an_adapter_and_a_merged_judge_load_by_id(hub, judge_directory, tmp_path):
    [snapshot] = FIXTURE_DIRECTORY.glob("hub/*/snapshots/*")
    base_files = {path.name: path.read_bytes() for path in snapshot.iterdir()}
    hub.repos["judgesmith/tiny-llama"] = FakeRepo(False, base_files, snapshot.name)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_TOKEN": "test"}
    paths = [judge_directory, tmp_path / "merged", FIXTURE_DIRECTORY / "items.jsonl"]
    command = [sys.executable, "-c", ROUND_TRIP_SCRIPT, *paths]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr

    expected_lines = (FIXTURE_DIRECTORY / "gradient-verdicts.jsonl").read_text().splitlines()
    adapter_verdicts, merged_verdicts = map(json.loads, process.stdout.splitlines())
    for verdicts in (adapter_verdicts, merged_verdicts):
        for actual, expected in zip(verdicts, map(json.loads, expected_lines), strict=True):
            assert actual["calibrated"] == expected["calibrated"]
            assert actual["probs"] == pytest.approx(expected["probs"], abs=1e-3)
    assert "adapter_config.json" not in hub.repos["team/judge"].files
