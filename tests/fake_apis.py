"""A loopback server that implements enough of OpenAI's and Anthropic's APIs for their SDKs.

with FakeApi(lambda request: "pass") as api:
    api.patch_environment(monkeypatch)  # now `openai:m` and `anthropic:m` reach it
    judge = Judge.load(api.write_endpoint_file(tmp_path, concurrency=1), RUBRICS)

`respond(request)` returns a label (or the feedback, if that was requested), a dict to send as the
reply's JSON, a `RawCompletion`, a `RawResponse` or an `ErrorReply`.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

API_KEY = "sk-made-up-for-tests-0123456789"
INPUT_TOKENS, OUTPUT_TOKENS = 100, 20


@dataclass
class RecordedRequest:
    body: dict
    headers: dict

    @property
    def prompt(self):
        return self.body["messages"][-1]["content"]

    @property
    def schema_properties(self):
        """The properties of the schema that the reply must follow."""
        openai = self.body.get("response_format", {}).get("json_schema")
        output_format = openai or self.body.get("output_config", {}).get("format")
        return output_format["schema"]["properties"] if output_format else {}

    @property
    def labels(self):
        return self.schema_properties.get("verdict", {}).get("enum", [])


@dataclass
class RawCompletion:
    """A completion with exactly this text and stop reason."""

    text: str | None
    stop: str | None = None
    refusal: str | None = None
    tokens: list[dict[str, float]] | None = None
    """For each token, log-probabilities by text; the first is the generated token."""


@dataclass
class RawResponse:
    """An HTTP 200 response with exactly this JSON body."""

    payload: object


@dataclass
class ErrorReply:
    status: int
    message: str = "internal error"
    headers: dict = field(default_factory=dict)


class FakeApi:
    def __init__(self, answer=lambda request: request.labels[0] if request.labels else "Because."):
        self.respond = answer
        self.requests = []
        """Every call, direct or in a batch, except pings."""
        self.pings = []
        self.respond_to_ping = lambda request: {"ok": True}
        self.batches, self.files = {}, {}
        self.batches_end = True
        self.max_batch_calls = float("inf")
        self.model_version = None
        self.urls = []
        self.max_concurrency = self._active_count = 0
        self._lock = threading.Lock()

    def __enter__(self):
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.api = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def patch_environment(self, monkeypatch):
        for provider in ("openai", "anthropic"):
            monkeypatch.setenv(f"{provider.upper()}_BASE_URL", self.get_base_url(provider))
            monkeypatch.setenv(f"{provider.upper()}_API_KEY", API_KEY)

    def get_base_url(self, provider):
        return self.url + ("/v1" if provider == "openai" else "")

    def write_endpoint_file(self, directory, provider="openai", name="endpoint.yaml", **settings):
        endpoint = {"provider": provider, "model": "m", "base_url": self.get_base_url(provider)}
        (directory / name).write_text(yaml.safe_dump({"endpoint": endpoint | settings}))
        return directory / name

    def handle_completion(self, provider, body, headers):
        request = RecordedRequest(body, headers)
        is_ping = request.prompt == 'Write {"ok": true}'
        with self._lock:
            (self.pings if is_ping else self.requests).append(request)
            self._active_count += 1
            self.max_concurrency = max(self.max_concurrency, self._active_count)
        completion = (self.respond_to_ping if is_ping else self.respond)(request)
        with self._lock:
            self._active_count -= 1
        if isinstance(completion, ErrorReply):
            return completion
        if isinstance(completion, RawResponse):
            return completion.payload
        if isinstance(completion, str | int):
            verdict = {"explanation": f"So it is {completion}.", "verdict": str(completion)}
            completion = (
                {"feedback": completion} if "feedback" in request.schema_properties else verdict
            )
        completion = (
            RawCompletion(json.dumps(completion)) if isinstance(completion, dict) else completion
        )
        model = self.model_version or f"{body['model']}-dated"
        build_payload = _build_openai_payload if provider == "openai" else _build_anthropic_payload
        return build_payload(completion, body) | {"model": model}

    def handle_request(self, method, path, content, headers):
        name = (re.findall(r"(?:batch|file)-\d+", path) or [""])[0]
        if name and name not in self.batches | self.files:
            return ErrorReply(404, f"not found: {name}")
        match method, path.replace(name, "ID") if name else path:
            case "POST", "/v1/chat/completions":
                return self.handle_completion("openai", json.loads(content), headers)
            case "POST", "/v1/decisions":
                return self.handle_decision(json.loads(content))
            case "POST", "/v1/messages":
                return self.handle_completion("anthropic", json.loads(content), headers)
            case "POST", "/v1/files":
                return {
                    "id": self._create_file(re.findall(rb'^\{"custom_id".*', content, re.MULTILINE))
                }
            case "POST", "/v1/batches":
                return self._run_openai_batch(json.loads(content)["input_file_id"], headers)
            case "POST", "/v1/messages/batches":
                return self._run_anthropic_batch(json.loads(content)["requests"], headers)
            case "GET", "/v1/batches/ID" | "/v1/messages/batches/ID":
                running = {"status": "in_progress", "processing_status": "in_progress"}
                return self.batches[name] | ({} if self.batches_end else running)
            case "GET", "/v1/files/ID/content":
                return b"\n".join(self.files[name]) + b"\n"
            case "DELETE", "/v1/files/ID" | "/v1/messages/batches/ID":
                self.files[self.batches.get(name, {}).get("output_file_id", name)] = []
                return {"id": name}
        return ErrorReply(404, f"no route {path}")

    def handle_decision(self, body):
        """Each choice is twice as likely as the one before it."""
        choices = body["questions"][0]["choices"]
        probabilities = [
            choice | {"probability": 2**index / (2 ** len(choices) - 1)}
            for index, choice in enumerate(choices)
        ]
        answer = {
            "type": "choice",
            "choice": choices[-1]["value"],
            "probabilities": probabilities[::-1],
        }
        usage = {"input_tokens": INPUT_TOKENS, "output_tokens": 1}
        answers = [{"type": "refusal"} if "REFUSE" in body["input"] else answer]
        return {"answers": answers, "model": body["model"], "usage": usage}

    def _create_file(self, lines):
        name = f"file-{len(self.files)}"
        self.files[name] = lines
        return name

    def _create_batch(self, results, **fields):
        name = f"batch-{len(self.batches)}"
        output = self._create_file(
            [json.dumps(row, ensure_ascii=False).encode() for row in results[::-1]]
        )
        self.batches[name] = fields | {
            "id": name,
            "output_file_id": output,
            "results_url": f"{self.url}/v1/files/{output}/content",
        }
        return self.batches[name]

    def _run_openai_batch(self, file, headers):
        if len(self.files[file]) > self.max_batch_calls:
            errors = {"data": [{"code": "token_limit_exceeded", "message": "Queue limit reached."}]}
            return self._create_batch([], status="failed", errors=errors, input_file_id=file)
        results = []
        for request in map(json.loads, self.files[file]):
            reply = self.handle_completion("openai", request["body"], headers)
            status, body = (
                (reply.status, _build_error_payload(reply))
                if type(reply) is ErrorReply
                else (200, reply)
            )
            response = {"status_code": status, "body": body}
            results.append({"custom_id": request["custom_id"], "response": response})
        return self._create_batch(results, status="completed", input_file_id=file)

    def _run_anthropic_batch(self, requests, headers):
        results = []
        for request in requests:
            reply = self.handle_completion("anthropic", request["params"], headers)
            result = {"type": "succeeded", "message": reply}
            if isinstance(reply, ErrorReply):
                result = {"type": "errored", "error": _build_error_payload(reply)}
            results.append({"custom_id": request["custom_id"], "result": result})
        return self._create_batch(results, processing_status="ended")


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        length = int(self.headers.get("content-length", 0))
        content = self.rfile.read(length)
        if len(content) < length:
            raise ConnectionError
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.api.urls.append(self.path)
        reply = self.server.api.handle_request(
            self.command, self.path.split("?")[0], content, headers
        )
        status, extra_headers = 200, {}
        if isinstance(reply, ErrorReply):
            status, extra_headers, reply = reply.status, reply.headers, _build_error_payload(reply)
        payload = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        default_headers = {"content-type": "application/json", "content-length": len(payload)}
        for name, value in (default_headers | extra_headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass


def _build_error_payload(error):
    return {"type": "error", "error": {"type": "api_error", "message": error.message}}


def _build_openai_payload(completion, body):
    logprobs = None
    if completion.tokens and body.get("logprobs"):
        candidates = [
            [{"token": t, "logprob": p} for t, p in top.items()] for top in completion.tokens
        ]
        logprobs = {"content": [top[0] | {"top_logprobs": top} for top in candidates]}
    choice = {
        "index": 0,
        "finish_reason": completion.stop or "stop",
        "message": {"role": "assistant", "content": completion.text, "refusal": completion.refusal},
        "logprobs": logprobs,
    }
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    return {"id": "c", "choices": [choice], "usage": usage}


def _build_anthropic_payload(completion, body):
    blocks = [{"type": "thinking", "thinking": '{"verdict": "decoy"}', "signature": "s"}]
    return {
        "id": "m",
        "type": "message",
        "role": "assistant",
        "content": blocks
        + ([{"type": "text", "text": completion.text}] if completion.text else []),
        "stop_reason": completion.stop or "end_turn",
        "usage": {
            "input_tokens": INPUT_TOKENS - 30,
            "cache_read_input_tokens": 30,
            "cache_creation_input_tokens": None,
            "output_tokens": OUTPUT_TOKENS,
        },
    }
