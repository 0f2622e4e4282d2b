"""Reading a dataset id from a fake hub on the loopback interface."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.conftest import ROOT

COMMIT = "a" * 40
FILES = {
    "train.csv": b"prompt,answer,label\nq,other,fail\n",
    "test.csv": b"prompt,answer,label\nq,NA,pass\nq,007,fail\n",
}
# The dataset viewer runs on a separate host, so it is disabled.
READ_SCRIPT = """
import datasets
from judge_core.schema.rubric import load_rubrics
from judge_core.datasets import read_examples
datasets.config.USE_PARQUET_EXPORT = False
rubrics = load_rubrics({"ok": {"kind": "pass_fail", "criteria": "?"}})
print(*(example.item.response for example in read_examples("team/set#test", rubrics)))
"""


class FakeHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        name = path.rpartition("/")[2]
        if "/resolve/" in path:
            body = FILES.get(name)
        elif "/paths-info/" in path:
            body = b"[]"
        elif "/tree/" in path:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in FILES.items()]
            body = json.dumps(tree).encode() if name == COMMIT else None
        else:
            body = json.dumps({"id": "team/set", "sha": COMMIT}).encode()
        self.send_response(200 if body else 404)
        headers = (
            {"ETag": f'"{sha1(body).hexdigest()}"'} if body else {"X-Error-Code": "EntryNotFound"}
        )
        headers |= {"X-Repo-Commit": COMMIT, "Content-Length": str(len(body or b""))}
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET


def test_reads_a_split_of_a_dataset_id(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if name[:3] != "HF_"} | {
            "HF_ENDPOINT": f"http://localhost:{server.server_port}",
            "HF_HUB_ETAG_TIMEOUT": "1500000000",  # As behind some mirrors.
            "HF_HOME": str(tmp_path),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "localhost",
        }
        command = [sys.executable, "-c", READ_SCRIPT]
        result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
        server.shutdown()
    assert result.stdout == "NA 007\n", result.stderr
