import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from judge_core.errors import EngineError, InputError
from judge_train.public import builder, download, pull
from judge_train.public.builder import DATASET_SPECS

PAIR = {"input": "Add 2 and 2.", "output_1": "5", "output_2": "4", "label": 2}
RESULT = {"results": [{"swap = False": {"winner": "1"}, "swap = True": {"winner": "2"}}]}
FAKE_FILES = {
    "o/r/c/dataset.json": [PAIR],
    "o/r/c/GPT-4/Vanilla/result.json": [RESULT],
    "o/r/c/ChatGPT/Vanilla/result.json": [RESULT],
}


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serve a fake pinned set on loopback; yield its directory and the requested paths."""
    directory, hashes, requested_paths = tmp_path / "mirror", {}, []
    for name, content in FAKE_FILES.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(json.dumps(content))
        hashes[name] = hashlib.sha256((directory / name).read_bytes()).hexdigest()

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(download, "DEFAULT_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(builder, "load_pinned_hashes", lambda _: hashes)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory, requested_paths
        server.shutdown()


def read_files(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


@pytest.mark.parametrize("name", DATASET_SPECS)
def test_a_pull_gives_the_published_files_byte_for_byte(name, public_sets, tmp_path):
    pull(name, tmp_path, public_sets / "upstream")
    published = read_files(public_sets / name)
    assert read_files(tmp_path).keys() == published.keys()
    assert [
        path for path, content in read_files(tmp_path).items() if content != published[path]
    ] == []


def test_every_source_is_pinned_to_a_commit():
    for spec in DATASET_SPECS.values():
        for repository in spec.repositories:
            assert {
                len(name.split("/")[2]) for name in download.load_pinned_hashes([repository])
            } == {40}


def test_download_prints_the_credit_and_is_cached(mirror, cli, tmp_path):
    for _ in range(2):
        result = cli("data", "pull", "llmbar-natural", "--out", tmp_path / "set")
        assert result.code == 0
    assert "Zeng et al." in result.out and "MIT" in result.out
    assert sorted(mirror[1]) == sorted(f"/{name}" for name in FAKE_FILES)
    assert json.loads((tmp_path / "set/test.jsonl").read_text())["label"] == "B"
    assert json.loads((tmp_path / "set/recorded/gpt-4.jsonl").read_text())["label"] == "tie"


def test_a_changed_or_missing_file_is_refused_and_nothing_is_written(mirror, tmp_path):
    source, out = mirror[0] / "o/r/c/dataset.json", tmp_path / "set"
    original = source.read_bytes()
    source.write_text("[]")
    with pytest.raises(EngineError, match="pinned hash"):
        pull("llmbar-natural", out)
    with pytest.raises(InputError, match="pinned hash"):
        pull("llmbar-natural", out, mirror[0])
    source.unlink()
    with pytest.raises(EngineError, match="404"):
        pull("llmbar-natural", out)
    with pytest.raises(InputError, match="is missing"):
        pull("llmbar-natural", out, mirror[0])
    assert not out.exists()
    source.write_bytes(original)
    assert pull("llmbar-natural", out).rows[out / "test.jsonl"] == 1


def test_existing_file_requires_overwrite(mirror, tmp_path):
    (tmp_path / "rubrics.yaml").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        pull("llmbar-natural", tmp_path, mirror[0])
    assert (tmp_path / "rubrics.yaml").read_text() == "mine"
    pull("llmbar-natural", tmp_path, mirror[0], overwrite=True)
    assert "pairwise" in (tmp_path / "rubrics.yaml").read_text()


def test_unknown_name_lists_the_available_sets(cli, tmp_path):
    result = cli("data", "pull", "nope", "--out", tmp_path)
    assert result.code == 2 and "xstest" in result.err
