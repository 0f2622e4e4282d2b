"""A loopback server with the routes of a Hugging Face hub that uploads and downloads use."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread


@dataclass
class FakeRepo:
    is_private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    commit: str = "0" * 40


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            request = json.loads(body)
            repo_id = f"{request['organization']}/{request['name']}"
            self.server.repos.setdefault(repo_id, FakeRepo(request["visibility"] == "private"))
            self._send_reply({"url": f"{self.server.url}/{repo_id}"})
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self._send_reply(
                {"files": [{"path": f["path"]} | mode for f in json.loads(body)["files"]]}
            )
        elif match := re.match(r"/api/models/(.+)/commit/", self.path):
            repo = self.server.repos[match[1]]
            for operation in map(json.loads, body.splitlines()):
                value = operation["value"]
                if operation["key"] == "file":
                    repo.files[value["path"]] = base64.b64decode(value["content"])
                elif operation["key"] == "deletedFile":
                    del repo.files[value["path"]]
            repo.commit = hashlib.sha1(body).hexdigest()
            url = f"{self.server.url}/{match[1]}/commit/{repo.commit}"
            self._send_reply({"commitUrl": url, "commitOid": repo.commit})
        else:  # The validation of the model card's metadata.
            self._send_reply({})

    def do_GET(self):
        match = re.match(r"(/api/models)?/([^/]+/[^/?]+)(?:/(\w+)/[^/?]+/?([^?]*))?", self.path)
        is_api, repo_id, route, filename = match.groups()
        repo = self.server.repos.get(repo_id)
        if repo is None:
            self._send_reply({}, 404, {"X-Error-Code": "RepoNotFound"})
        elif is_api and route == "tree":
            self._send_reply([])
        elif is_api:
            siblings = [{"rfilename": name} for name in repo.files]
            info = {"id": repo_id, "sha": repo.commit, "private": repo.is_private}
            self._send_reply(info | {"siblings": siblings})
        elif filename in repo.files:
            etag = hashlib.sha1(repo.files[filename]).hexdigest()
            self._send_reply(
                repo.files[filename], 200, {"ETag": etag, "X-Repo-Commit": repo.commit}
            )
        else:
            self._send_reply(
                {}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": repo.commit}
            )

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass

    def _send_reply(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


@contextmanager
def run_fake_hub():
    """Yield a server with its `url`, and `repos`, a dict of `FakeRepo` by id."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.url, server.repos = f"http://127.0.0.1:{server.server_port}", {}
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
