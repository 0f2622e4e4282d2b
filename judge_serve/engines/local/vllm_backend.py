"""A client that sends token ids to a vLLM server, which it starts unless given a URL."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from statistics import fmean
from typing import Any

import httpx

from judge_core.errors import EngineError
from judge_core.modeling.types import (
    FREQUENCY_PENALTY,
    SAMPLING_TEMPERATURE,
    GenerationOutput,
    GenerationRequest,
    Query,
    StopCondition,
)
from judge_core.modeling.weights import Weights
from judge_core.schema.calibration import softmax
from judge_serve.engines.local.backend import InferenceBackend, ProbeCheck
from judge_serve.engines.local.vllm_process import VllmServer
from judge_serve.options import JudgeOptions

logger = logging.getLogger(__name__)

PROMPTS_PER_REQUEST = 64
MAX_CONCURRENT_REQUESTS = 16
MAX_SHARED_LABEL_IDS = 64
# A pooled query expands to as many as 128 prompts, so this bounds the memory that they take.
POOLED_BATCH_SIZE = 32
READ_TIMEOUT_SECONDS = 3600


class VllmBackend(InferenceBackend):
    """Serves `served_weights` through vLLM. See `build_vllm_arguments` for the arguments."""

    def __init__(
        self,
        served_weights: list[Weights],
        options: JudgeOptions,
        context_length: int,
        other_models: Sequence[Weights] = (),
    ) -> None:
        super().__init__(served_weights, options)
        self._context_length = context_length
        self._other_models = other_models
        self._model_names: dict[Weights, str] = {}
        self.server: VllmServer | None = None
        self.client: httpx.Client | None = None

    @property
    def is_alive(self) -> bool:
        return self.server is None or self.server.is_alive

    def compute_label_probs(self, weights: Weights, queries: Sequence[Query]) -> list[list[float]]:
        if len(queries) > POOLED_BATCH_SIZE and any(query.pooled_positions for query in queries):
            batches = batched(queries, POOLED_BATCH_SIZE, strict=False)
            return [row for batch in batches for row in self.compute_label_probs(weights, batch)]
        # Each pooled position is a separate prompt, shared by the queries that have that prefix.
        ids_by_prompt: dict[tuple[int, ...], set[int]] = defaultdict(set)
        for query in queries:
            ids_by_prompt[tuple(query.tokens)].update(query.label_ids)
            for prefix in _get_pooled_prefixes(query):
                ids_by_prompt[prefix].update(query.pooled_label_ids)
        logprobs = self._request_logprobs(weights, ids_by_prompt)
        probs = []
        for query in queries:
            last_logprobs = logprobs[tuple(query.tokens)]
            logits = [last_logprobs[token] for token in query.label_ids]
            if pooled_logprobs := [logprobs[prefix] for prefix in _get_pooled_prefixes(query)]:
                for index, token in enumerate(query.pooled_label_ids):
                    logits[index] += fmean(row[token] for row in pooled_logprobs)
            probs.append(softmax(logits))
        return probs

    def generate_texts(
        self, weights: Weights, requests: Sequence[GenerationRequest], stop: StopCondition
    ) -> list[GenerationOutput]:
        def build_parameters(settings: tuple[int, int]) -> dict[str, Any]:
            max_new_tokens, seed = settings
            sampling = {"temperature": SAMPLING_TEMPERATURE, "seed": seed}
            return {
                "max_tokens": max_new_tokens,
                "stop": [stop.text],
                "stop_token_ids": stop.token_ids,
                "frequency_penalty": FREQUENCY_PENALTY,
                "return_token_ids": True,
            } | (sampling if seed else {"temperature": 0})

        prompts = [(tuple(r.tokens), (r.max_new_tokens, r.seed)) for r in requests]
        return [
            GenerationOutput(
                choice["text"], len(choice["token_ids"]), choice["finish_reason"] == "length"
            )
            for choice in self._request_completions(weights, prompts, build_parameters)
        ]

    def _start(self, weights: Weights, check_probes: ProbeCheck | None) -> None:
        if self.client is None:
            self._connect()
        error = None
        for name in self._list_candidate_names(weights, bool(check_probes)):
            self._model_names[weights] = name
            try:
                return check_probes() if check_probes else None
            except EngineError as probe_error:
                error = probe_error
        assert error is not None
        raise error

    def _stop(self) -> None:
        if self.server:
            self.server.stop()
        if self.client:
            self.client.close()
        self.server = self.client = None

    def _list_candidate_names(self, weights: Weights, has_probes: bool) -> list[str]:
        """Return the server's model names that may refer to `weights`, with adapters first."""
        if not self._options.vllm_url:
            return [weights.name]
        models = self._send_request("GET", "/v1/models")["data"]
        # The user chose these names, so only the probes can identify a fitted judge.
        names = [
            model["id"]
            for model in sorted(models, key=lambda model: not model.get("parent"))
            if has_probes or weights.matches_model_name(model["id"], model.get("root") or "")
        ]
        if not names:
            raise EngineError(
                f"{self._options.vllm_url} does not serve {weights.base}. "
                f"It serves: {', '.join(model['id'] for model in models)}."
            )
        return names

    def _request_logprobs(
        self, weights: Weights, ids_by_prompt: dict[tuple[int, ...], set[int]]
    ) -> dict[tuple[int, ...], dict[int, float]]:
        """Return the next-token log-probabilities of the given ids after each prompt."""
        parameters = {"max_tokens": 1, "logprobs": 1, "return_tokens_as_token_ids": True}
        # With a single id set, an item's prompts share a request and so the prefix cache.
        all_ids = set().union(*ids_by_prompt.values())
        is_shared = len(all_ids) <= MAX_SHARED_LABEL_IDS
        choices = self._request_completions(
            weights,
            [(p, frozenset(all_ids if is_shared else ids)) for p, ids in ids_by_prompt.items()],
            lambda ids: parameters | {"logprob_token_ids": sorted(ids), "temperature": 0},
        )
        logprobs = {}
        for (prompt, ids), choice in zip(ids_by_prompt.items(), choices, strict=True):
            try:
                top_logprobs = choice["logprobs"]["top_logprobs"][0]
                logprobs[prompt] = {token: top_logprobs[f"token_id:{token}"] for token in ids}
            except (KeyError, IndexError, TypeError) as error:
                raise EngineError(
                    "The server did not return every label's log-probability, so it ignored "
                    "`logprob_token_ids`. Use vLLM 0.32 or later."
                ) from error
        return logprobs

    def _request_completions[Key](
        self,
        weights: Weights,
        prompts: Sequence[tuple[tuple[int, ...], Key]],
        build_parameters: Callable[[Key], dict[str, Any]],
    ) -> list[dict[str, Any]]:
        """Send each prompt with the parameters of its key, sorted for the prefix cache."""
        indices_by_key = defaultdict(list)
        for index in sorted(range(len(prompts)), key=lambda index: prompts[index][0]):
            indices_by_key[prompts[index][1]].append(index)
        batches = [
            batch
            for indices in indices_by_key.values()
            for batch in batched(indices, PROMPTS_PER_REQUEST, strict=False)
        ]

        def send_batch(indices: tuple[int, ...]) -> dict[int, dict[str, Any]]:
            body = build_parameters(prompts[indices[0]][1]) | {
                "model": self._model_names[weights],
                "prompt": [prompts[index][0] for index in indices],
            }
            response = self._send_request("POST", "/v1/completions", json=body)
            return {indices[choice["index"]]: choice for choice in response["choices"]}

        choices: dict[int, dict[str, Any]] = {}
        pool = ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS)
        try:
            for batch_choices in pool.map(send_batch, batches):
                choices |= batch_choices
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return [choices[index] for index in range(len(prompts))]

    def _send_request(self, method: str, route: str, **options: Any) -> Any:
        if self.client is None:
            raise EngineError("The judge was closed during this call.")
        try:
            response = self.client.request(method, route, **options)
            if response.is_success:
                return response.json()
            message = f"vLLM returned HTTP {response.status_code}: {response.text[:500]}"
        except (httpx.HTTPError, ValueError) as error:
            address = self._options.vllm_url or "its socket"
            message = f"vLLM at {address} is not answering ({error})."
        if self.server:
            with suppress(OSError):
                message += f" {self.server.read_log_tail()}"
        raise EngineError(message)

    def _connect(self) -> None:
        api_key = os.environ.get("VLLM_API_KEY")
        settings: dict[str, Any] = {
            "timeout": httpx.Timeout(READ_TIMEOUT_SECONDS, connect=10),
            "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
        }
        if url := self._options.vllm_url:
            self.client = httpx.Client(base_url=url.rstrip("/").removesuffix("/v1"), **settings)
            return
        from judge_serve.engines.local.vllm_arguments import build_vllm_arguments  # Imports torch.

        self.server = VllmServer(
            build_vllm_arguments(
                self.served_weights, self._options, self._context_length, self._other_models
            )
        )
        transport = httpx.HTTPTransport(uds=self.server.socket_path)
        self.client = httpx.Client(base_url="http://localhost", transport=transport, **settings)
        logger.info("Starting vLLM.")
        self.server.wait_until_ready(self.client)


def _get_pooled_prefixes(query: Query) -> list[tuple[int, ...]]:
    return [tuple(query.tokens[: position + 1]) for position in query.pooled_positions]
