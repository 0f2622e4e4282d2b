"""The engine of every API judge."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from threading import Event, Lock
from typing import Any

from judge_core.datasets.decoding import sanitize_value
from judge_core.errors import EngineError
from judge_core.filesystem import hash_json
from judge_core.prompts.template import PromptTemplate
from judge_serve.budget import Budget
from judge_serve.engines.api import messages
from judge_serve.engines.api.anthropic import AnthropicProvider
from judge_serve.engines.api.batches import BatchClient, ReplyCallback
from judge_serve.engines.api.client import ApiClient
from judge_serve.engines.api.decisions import DecisionsProvider
from judge_serve.engines.api.endpoint import Endpoint
from judge_serve.engines.api.extraction import extract_answer
from judge_serve.engines.api.openai import OpenAIProvider
from judge_serve.engines.api.parsing import parse_reply
from judge_serve.engines.api.provider import Provider
from judge_serve.engines.api.types import ApiCall, ApiReply
from judge_serve.engines.base import EngineOutput, EngineRequest, OutputCallback
from judge_serve.engines.cache import strip_prices

logger = logging.getLogger(__name__)

ITEMS_PER_THREAD = 16
ITEMS_PER_PROVIDER_BATCH = 10_000
_IDENTITY_FIELDS = {"model", "effort", "max_output_tokens", "probabilities", "decisions", "prices"}


class ApiEngine:
    """Calls `endpoint` within `budget`. It uses threads, so it also works in an event loop.

    Attributes:
        model_version: The model name in the provider's replies, or None before the first reply.
    """

    def __init__(self, endpoint: Endpoint, budget: Budget) -> None:
        self.endpoint = endpoint
        self.template = PromptTemplate()
        self.batch_size = (
            ITEMS_PER_PROVIDER_BATCH if endpoint.batch else ITEMS_PER_THREAD * endpoint.concurrency
        )
        self.model_version: str | None = None
        self.provider = create_provider(endpoint)
        self._client = ApiClient(self.provider, budget)
        self._batch_client = BatchClient(self._client)
        self._outdated_versions: set[str] = set()
        self._pool: ThreadPoolExecutor | None = None
        self._lock = Lock()

    @property
    def identity(self) -> dict[str, Any]:
        request_settings = {
            "headers": self.endpoint.headers and hash_json(self.endpoint.headers),
            "query": self.provider.query,
            "extra_body": self.endpoint.extra_body and hash_json(self.endpoint.extra_body),
        }
        return {
            "kind": self.endpoint.provider,
            **self.endpoint.model_dump(include=_IDENTITY_FIELDS, exclude_none=True),
            "base_url": self.provider.url,
            "prompt": messages.hash_prompts(self.template),
            **{name: value for name, value in request_settings.items() if value},
        }

    def start(self) -> None:
        with self._lock:
            if self._pool is None:
                self.provider.start()
                self._pool = ThreadPoolExecutor(self.endpoint.concurrency, "judge-api")

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool.shutdown(cancel_futures=True)
                self.provider.close()
                self._pool = None

    def infer(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        return self.infer_incrementally(requests, None)

    def infer_incrementally(
        self, requests: Sequence[EngineRequest], on_outputs: OutputCallback | None
    ) -> list[EngineOutput]:
        self.start()
        identity_hash = hash_json(strip_prices(self.identity))
        calls: dict[str, ApiCall] = {}
        indices_by_key = defaultdict(list)
        for index, request in enumerate(requests):
            call = messages.build_call(request, self.template)
            key = messages.make_call_key(identity_hash, call)
            calls[key] = call
            indices_by_key[key].append(index)
        outputs: dict[int, EngineOutput] = {}

        def handle_replies(replies: Mapping[str, ApiReply]) -> None:
            new_outputs = {
                index: parse_reply(requests[index], calls[key], reply)
                for key, reply in replies.items()
                for index in indices_by_key[key]
            }
            outputs.update(new_outputs)
            if on_outputs:
                on_outputs(new_outputs)
            for reply in replies.values():
                self._validate_reply(reply)

        if self.endpoint.batch:
            if not self._client.has_succeeded:
                # An invalid key, model or setting fails now instead of in 24 hours.
                self._client.send_ping(Event())
            self._batch_client.send_calls(calls, handle_replies, is_cached=on_outputs is not None)
        else:
            self._send_concurrently(calls, handle_replies)
        return [outputs[index] for index in range(len(requests))]

    def complete(self, prompt: str, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the JSON reply to `prompt`. Each object in `schema` must require all its keys."""
        self.start()
        call = ApiCall(messages.SCHEMA_PROMPT + json.dumps(schema), prompt, schema)
        reply = self._client.send_call(call, Event())
        answer = None if reply.error else extract_answer(reply.text, prompt)
        if answer is None:
            reason = reply.error or "the reply is not a JSON object"
            raise self._client.build_engine_error(f"{reason}.")
        return sanitize_value(answer.fields)

    def is_current_output(self, output: EngineOutput) -> bool:
        return self.is_current_version(self._get_version(output.details or {}))

    def is_current_version(self, version: str | None) -> bool:
        """Return whether the endpoint still serves `version`, from an earlier reply.

        An alias is resolved with one trivial call. A pinned model name needs none.
        """
        if version is None or self.endpoint.allow_mixed_versions:
            return True
        if self.model_version is None and version == self.endpoint.model:
            return True
        if self.model_version is None:
            self.start()
            try:
                self.model_version = self._get_version(self._client.send_ping(Event()).details)
            except EngineError as error:
                logger.warning(f"Assuming that the model version is still {version}: {error}")
            self.model_version = self.model_version or version
        if version != self.model_version and version not in self._outdated_versions:
            self._outdated_versions.add(version)
            logger.warning(
                f"Not reusing verdicts of {version}: {self.endpoint} is now {self.model_version}."
            )
        return version == self.model_version

    def _get_version(self, details: Mapping[str, Any]) -> str | None:
        # The Decisions API and Chat Completions name the same model differently.
        if self.endpoint.decisions and details.get("method") != "decisions":
            return None
        return details.get("model")

    def _validate_reply(self, reply: ApiReply) -> None:
        """Raise EngineError if `reply` shows that the run must not continue."""
        if reply.refusal_category == "reasoning_extraction":
            raise self._client.build_engine_error(
                f"{reply.error}. Such refusals are billed, so the run stops. Remove any request "
                "for the model's reasoning from the rubric, or use another model. With the cache "
                "on, the same command continues with this row marked as failed."
            )
        version = self._get_version(reply.details)
        self.model_version = self.model_version or version
        if version not in (None, self.model_version) and not self.endpoint.allow_mixed_versions:
            raise self._client.build_engine_error(
                f"the model version changed from {self.model_version} to {version}. Request one "
                "version by name, or set `allow_mixed_versions: true` in an endpoint file."
            )

    def _send_concurrently(self, calls: Mapping[str, ApiCall], on_replies: ReplyCallback) -> None:
        assert self._pool
        errors: list[Exception] = []
        cancelled = Event()

        def send_call(key: str) -> None:
            try:
                on_replies({key: self._client.send_call(calls[key], cancelled)})
            except Exception as error:
                errors.append(error)
                cancelled.set()

        # The first call runs alone: it detects an invalid key and the unsupported features.
        keys, serial_count = list(calls), 0 if self._client.has_succeeded else 1
        try:
            for stage_keys in (keys[:serial_count], keys[serial_count:]):
                wait([self._pool.submit(send_call, key) for key in stage_keys])
        finally:
            cancelled.set()
        if errors:
            raise errors[0]


def create_provider(endpoint: Endpoint) -> Provider:
    """Return the adapter for the API that `endpoint` selects."""
    if endpoint.provider == "anthropic":
        return AnthropicProvider(endpoint)
    return DecisionsProvider(endpoint) if endpoint.decisions else OpenAIProvider(endpoint)
