"""Anthropic's Messages API, which has no temperature, seed or log-probabilities."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from judge_core.schema.verdict import Usage
from judge_serve.engines.api.provider import Provider, get_token_count, merge_extra_body
from judge_serve.engines.api.types import ApiCall, ApiReply, RequestBody

_ERROR_BY_STOP_REASON = {
    "refusal": "the model refused",
    "max_tokens": "the reply was cut off at the token limit; raise max_output_tokens",
    "model_context_window_exceeded": "the reply was cut off at the end of the context window",
    "schema_enforcement_failed": "the provider could not enforce the reply's schema",
}
_INPUT_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicProvider(Provider):
    """Sends calls through the `anthropic` SDK."""

    client_class_name = "Anthropic"

    def build_body(self, call: ApiCall, disabled_features: frozenset[str]) -> RequestBody:
        effort = {"effort": self.endpoint.effort} if self.endpoint.effort else {}
        body = {
            "model": self.endpoint.model,
            "max_tokens": self.endpoint.max_output_tokens,
            "system": call.system,
            "messages": [{"role": "user", "content": call.prompt}],
            "output_config": {"format": {"type": "json_schema", "schema": call.schema}, **effort},
        }
        return merge_extra_body(body, self.extra_body)

    def submit_batch(self, bodies: Mapping[str, RequestBody]) -> str:
        requests = [{"custom_id": key, "params": body} for key, body in bodies.items()]
        return self.client.messages.batches.create(requests=requests).id

    def is_batch_finished(self, batch_id: str) -> bool:
        return self.client.messages.batches.retrieve(batch_id).processing_status == "ended"

    def iter_batch_results(
        self, batch_id: str, bodies: Mapping[str, RequestBody]
    ) -> Iterator[tuple[str, ApiReply]]:
        for entry in self.client.messages.batches.results(batch_id):
            key, result = entry.custom_id, entry.result.to_dict(warnings=False)
            if result["type"] == "succeeded":
                yield key, self.parse_response(result["message"], {})
            else:
                reason = self.sanitize_message(result.get("error") or result["type"])
                yield key, ApiReply(error=f"the batch request failed: {reason}")

    def delete_batch(self, batch_id: str) -> None:
        self.client.messages.batches.delete(batch_id)

    def _open_response(self, body: RequestBody, timeout: Any) -> AbstractContextManager[Any]:
        required = {name: body[name] for name in ("model", "max_tokens", "messages")}
        messages = self.client.messages.with_streaming_response
        return messages.create(**required, extra_body=body, timeout=timeout)

    def _parse_payload(self, payload: Any, body: RequestBody) -> ApiReply:
        usage, stop_reason = payload.get("usage"), payload.get("stop_reason")
        error = _ERROR_BY_STOP_REASON.get(stop_reason)
        reply = ApiReply(
            text="".join(block["text"] for block in payload["content"] if block["type"] == "text"),
            error=error,
            is_permanent_error=error is not None and stop_reason != "schema_enforcement_failed",
            cache_write_tokens=get_token_count(usage, "cache_creation_input_tokens") or 0,
            details={"structured": True, "temperature": "default"},
        )
        if (output_tokens := get_token_count(usage, "output_tokens")) is not None:
            input_tokens = sum(get_token_count(usage, name) or 0 for name in _INPUT_TOKEN_FIELDS)
            reply.usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens)
        category = (payload.get("stop_details") or {}).get("category")
        if stop_reason == "refusal" and category:
            reply.refusal_category = self.sanitize_message(category)
            reply.error = f"{error} (category {reply.refusal_category})"
        return reply
