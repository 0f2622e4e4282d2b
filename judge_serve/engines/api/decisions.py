"""OpenAI's Decisions API, which returns label probabilities and no text."""

from contextlib import AbstractContextManager
from typing import Any

from judge_core.schema.verdict import Usage
from judge_serve.engines.api.messages import EVALUATOR_INSTRUCTIONS
from judge_serve.engines.api.openai import OpenAIProvider
from judge_serve.engines.api.provider import get_token_count, merge_extra_body
from judge_serve.engines.api.types import ApiCall, ApiReply, RequestBody


class DecisionsProvider(OpenAIProvider):
    """Sends verdict calls to Decisions, and feedback and sampled calls to Chat Completions."""

    def build_body(self, call: ApiCall, disabled_features: frozenset[str]) -> RequestBody:
        if not call.labels or call.sample:
            return super().build_body(call, disabled_features)
        question = {
            "type": "choice",
            "instructions": f"{EVALUATOR_INSTRUCTIONS}What is the verdict?",
            "choices": [{"value": label} for label in call.labels],
        }
        body = {"model": self.endpoint.model, "input": call.prompt, "questions": [question]}
        return merge_extra_body(body, self.extra_body)

    def _open_response(self, body: RequestBody, timeout: Any) -> AbstractContextManager[Any]:
        if "questions" not in body:
            return super()._open_response(body, timeout)
        required = {name: body[name] for name in ("model", "input", "questions")}
        decisions = self.client.decisions.with_streaming_response
        return decisions.create(**required, extra_body=body, timeout=timeout)

    def _parse_payload(self, payload: Any, body: RequestBody) -> ApiReply:
        if "questions" not in body:
            return super()._parse_payload(payload, body)
        decision, usage = payload["answers"][0], payload.get("usage")
        reply = ApiReply(details={"method": "decisions"})
        if (input_tokens := get_token_count(usage, "input_tokens")) is not None:
            output_tokens = get_token_count(usage, "output_tokens") or 0
            reply.usage = Usage(input_tokens=input_tokens, output_tokens=output_tokens)
        if decision["type"] == "refusal":
            reply.error, reply.is_permanent_error = "the model refused", True
            return reply
        reported = {entry["value"]: entry["probability"] for entry in decision["probabilities"]}
        labels = [choice["value"] for choice in body["questions"][0]["choices"]]
        probs = {label: reported.get(label, 0) for label in labels}
        if not all(0 <= prob <= 1 for prob in probs.values()):
            raise ValueError(f"probabilities must be in [0, 1], got {probs}")
        reply.probs = {label: prob / sum(probs.values()) for label, prob in probs.items()}
        return reply
