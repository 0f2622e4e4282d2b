"""OpenAI's Chat Completions API, which compatible servers also implement."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from judge_core.schema.verdict import Usage
from judge_serve.engines.api.endpoint import OFFICIAL_URLS
from judge_serve.engines.api.errors import MALFORMED_PAYLOAD_ERRORS, BatchQueueFullError
from judge_serve.engines.api.provider import Provider, get_token_count, merge_extra_body
from judge_serve.engines.api.types import ApiCall, ApiReply, RequestBody, TokenLogprobs

CHAT_ROUTE = "/v1/chat/completions"
TOKEN_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
TOP_LOGPROBS, FALLBACK_TOP_LOGPROBS = 20, 5
TRAILING_TOKEN_COUNT = 48
"""The verdict comes last, so only the final log-probabilities of a reply are needed."""
_TERMINAL_BATCH_STATUSES = ("completed", "failed", "expired", "cancelled")
_ERROR_BY_FINISH_REASON = {
    "length": "the reply was cut off at the token limit; raise max_output_tokens",
    "content_filter": "the provider's content filter stopped the reply",
}
# Optional features that some servers reject, and how their error messages refer to them.
_FEATURE_PATTERNS = {
    "temperature": r"temperature",
    "top_logprobs above 5": r"top_logprobs|logprobs of 20",
    "logprobs": r"(top_)?logprobs",
    "seed": r"\bseed\b",
    "store": r"\bstore\b",
    "max_completion_tokens": r"max_(completion_)?tokens",
    "max_tokens": r"max_(completion_)?tokens",
    "response_format": r"response_format|json_schema",
    "system role": (
        r"system\W{1,2}(role|message|prompt|instruction)|role\b.{0,40}\bsystem"
        r"|developer instruction|roles must alternate"
    ),
}


class OpenAIProvider(Provider):
    """Sends calls through the `openai` SDK."""

    client_class_name = "OpenAI"

    def build_body(self, call: ApiCall, disabled_features: frozenset[str]) -> RequestBody:
        endpoint = self.endpoint
        messages = [
            {"role": "system", "content": call.system},
            {"role": "user", "content": call.prompt},
        ]
        if "system role" in disabled_features:
            messages = [{"role": "user", "content": f"{call.system}\n\n{call.prompt}"}]
        schema = {"name": "answer", "schema": call.schema, "strict": True}
        body: RequestBody = {
            "model": endpoint.model,
            "messages": messages,
            "response_format": {"type": "json_schema", "json_schema": schema},
            "store": False,
            "temperature": 1 if call.sample else 0,
            "seed": call.sample or None,
            "reasoning_effort": endpoint.effort,
        }
        # Some compatible servers silently ignore max_completion_tokens, so they get max_tokens.
        order = 1 if self.url == OFFICIAL_URLS["openai"] else -1
        for name in TOKEN_LIMIT_FIELDS[::order]:
            if name not in disabled_features:
                body[name] = endpoint.max_output_tokens
                break
        if call.labels and endpoint.probabilities and "logprobs" not in disabled_features:
            is_limited = "top_logprobs above 5" in disabled_features
            body["logprobs"] = True
            body["top_logprobs"] = FALLBACK_TOP_LOGPROBS if is_limited else TOP_LOGPROBS
        body = {name: value for name, value in body.items() if name not in disabled_features}
        return merge_extra_body(body, self.extra_body)

    def find_rejected_feature(self, error_text: str, body: RequestBody) -> str | None:
        features = set(body)
        if body.get("top_logprobs") == TOP_LOGPROBS:
            features.add("top_logprobs above 5")
        if len(body.get("messages", ())) > 1:
            features.add("system role")
        # The earliest mention wins, because some servers append the whole request to the error.
        positions = {
            feature: match.start()
            for feature, pattern in _FEATURE_PATTERNS.items()
            if feature in features and (match := re.search(pattern, error_text, re.IGNORECASE))
        }
        return min(positions, key=positions.__getitem__, default=None)

    def submit_batch(self, bodies: Mapping[str, RequestBody]) -> str:
        lines = (
            json.dumps({"custom_id": key, "method": "POST", "url": CHAT_ROUTE, "body": body}) + "\n"
            for key, body in bodies.items()
        )
        upload = ("requests.jsonl", "".join(lines).encode())
        file = self.client.files.create(file=upload, purpose="batch")
        return self.client.batches.create(
            input_file_id=file.id, endpoint=CHAT_ROUTE, completion_window="24h"
        ).id

    def is_batch_finished(self, batch_id: str) -> bool:
        return self.client.batches.retrieve(batch_id).status in _TERMINAL_BATCH_STATUSES

    def iter_batch_results(
        self, batch_id: str, bodies: Mapping[str, RequestBody]
    ) -> Iterator[tuple[str, ApiReply]]:
        batch = self.client.batches.retrieve(batch_id)
        if batch.status == "failed":
            errors = (batch.errors and batch.errors.data) or []
            reason = self.sanitize_message(errors[0].message) if errors else "no reason reported"
            if any(error.code == "token_limit_exceeded" for error in errors):
                raise BatchQueueFullError(reason)
            yield from ((key, ApiReply(error=f"the batch failed: {reason}")) for key in bodies)
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            with self.client.files.with_streaming_response.content(file_id) as content:
                # Not `iter_lines`, which also splits at Unicode line separators inside a reply.
                for result in map(json.loads, content.read().splitlines()):
                    key, response = result["custom_id"], result.get("response") or {}
                    if response.get("status_code") == 200:
                        yield key, self.parse_response(response["body"], bodies.get(key, {}))
                    else:
                        reason = self.sanitize_message(result.get("error") or response.get("body"))
                        yield key, ApiReply(error=f"the batch request failed: {reason}")

    def delete_batch(self, batch_id: str) -> None:
        batch = self.client.batches.retrieve(batch_id)
        for file_id in (batch.input_file_id, batch.output_file_id, batch.error_file_id):
            if file_id:
                self.client.files.delete(file_id)

    def _open_response(self, body: RequestBody, timeout: Any) -> AbstractContextManager[Any]:
        return self.client.chat.completions.with_streaming_response.create(
            model=body["model"], messages=body["messages"], extra_body=body, timeout=timeout
        )

    def _parse_payload(self, payload: Any, body: RequestBody) -> ApiReply:
        choice, usage = payload["choices"][0], payload.get("usage")
        error = _ERROR_BY_FINISH_REASON.get(choice.get("finish_reason"))
        if refusal := choice["message"].get("refusal"):
            error = f"the model refused: {self.sanitize_message(refusal)}"
        content = choice["message"].get("content") or ""
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part["type"] == "text")
        input_details = usage.get("prompt_tokens_details") if isinstance(usage, dict) else None
        return ApiReply(
            text=content,
            error=error,
            is_permanent_error=error is not None,
            usage=_parse_usage(usage),
            cache_write_tokens=get_token_count(input_details, "cache_write_tokens") or 0,
            tokens=_parse_logprobs(choice.get("logprobs")),
            details={
                "structured": "response_format" in body,
                "temperature": body.get("temperature", "default"),
            },
        )


def _parse_usage(usage: Any) -> Usage | None:
    """Return None if the counts do not separate input from output."""
    input_tokens = get_token_count(usage, "prompt_tokens")
    output_tokens = get_token_count(usage, "completion_tokens")
    total_tokens = get_token_count(usage, "total_tokens")
    if input_tokens is not None and total_tokens is not None:
        # Gemini and xAI report thinking tokens only in the total.
        output_tokens = max(output_tokens or 0, total_tokens - input_tokens)
    if input_tokens is None or output_tokens is None:
        return None
    return Usage(input_tokens=input_tokens, output_tokens=output_tokens)


def _parse_logprobs(logprobs: Any) -> list[TokenLogprobs]:
    """Return no tokens if `logprobs` is absent or malformed, since the label is still usable."""
    try:
        return [
            TokenLogprobs(
                text=entry["token"],
                alternatives={
                    candidate["token"]: candidate["logprob"]
                    for candidate in [*(entry.get("top_logprobs") or []), entry]
                },
            )
            for entry in logprobs["content"][-TRAILING_TOKEN_COUNT:]
        ]
    except MALFORMED_PAYLOAD_ERRORS:
        return []
