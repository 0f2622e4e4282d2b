"""The engine for open models: prompts and feedback modes, independent of the backend."""

import math
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched, chain
from typing import Any

from judge_core.errors import InputError
from judge_core.manifest import Probe
from judge_core.modeling.hardware import has_gpu_driver, limit_openmp_spinning, resolve_precision
from judge_core.modeling.types import GenerationRequest, Query, StopCondition
from judge_core.modeling.weights import Weights
from judge_core.prompts.pointwise import compute_pair_logits
from judge_core.prompts.renderer import Prompt, Renderer
from judge_core.prompts.shortening import SHORTENING_METHOD
from judge_core.prompts.template import PromptTemplate
from judge_core.prompts.token_limit import DEFAULT_MAX_TOKENS
from judge_core.schema.calibration import softmax
from judge_core.schema.rubric import Rubric, Rubrics
from judge_core.schema.verdict import Usage
from judge_serve.engines.base import EngineOutput, EngineRequest
from judge_serve.engines.local.backend import STARTUP_LOCK, InferenceBackend
from judge_serve.engines.local.identity import get_vllm_identity
from judge_serve.engines.local.probes import build_probe_item, build_probe_queries, check_probes
from judge_serve.engines.local.vllm_backend import VllmBackend
from judge_serve.engines.local.vllm_process import find_vllm, get_vllm_command
from judge_serve.options import JudgeOptions

# Tokens for the cues and the label, plus a margin for re-tokenizing the feedback.
FEEDBACK_OVERHEAD_TOKENS = 32
CHUNK_SIZE = 256


@dataclass
class _Sequence:
    """A request in progress. `tokens` is the prompt of its feedback."""

    request: EngineRequest
    prompt: Prompt
    output: EngineOutput
    tokens: list[int] = field(default_factory=list)


class LocalEngine:
    """Judges with an open model, which is loaded at the first request. Thread-safe.

    Args:
        weights: The model.
        template: The prompt format.
        rubrics: The rubrics that prompts list.
        options: The engine settings.
        probes: A fitted judge's stored outputs, which are checked at start-up.
    """

    def __init__(
        self,
        weights: Weights,
        template: PromptTemplate,
        rubrics: Rubrics,
        options: JudgeOptions,
        probes: Sequence[Probe] = (),
    ) -> None:
        limit_openmp_spinning()
        self.weights = weights
        self.options = options
        self.backend_name = select_backend(options)
        self.batch_size = 4 * CHUNK_SIZE if has_gpu_driver() else CHUNK_SIZE
        self._template = template
        self._rubrics = rubrics
        self._probes = probes
        self.is_started = False

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the outputs, computed without loading the model."""
        options, base_hash = self.options, self.weights.hash_base_checkpoint()
        identity = {
            "kind": "local",
            "model": self.weights.base,
            "revision": self.weights.revision,
            "adapter": self.weights.adapter_hash,
            "prompt": self._template.fingerprint,
            "rubrics": sorted(rubric.fingerprint for rubric in self._rubrics.values()),
            "engine": self.backend_name,
            # An attached server's precision is unknown, so its address is included instead.
            "precision": options.precision
            if options.vllm_url
            else resolve_precision(options.precision),
            # The resolved default affects a verdict only through shortening.
            "max_tokens": options.max_tokens
            or (self.renderer.max_tokens if options.shorten else DEFAULT_MAX_TOKENS),
            "shorten": SHORTENING_METHOD if options.shorten else False,
            "feedback_tokens": options.feedback_tokens,
        }
        optional = {"base_hash": base_hash, "layer_count": self.weights.layer_count}
        return identity | {k: v for k, v in optional.items() if v} | get_vllm_identity(options)

    @cached_property
    def renderer(self) -> Renderer:
        """Builds this engine's prompts."""
        template = self._template
        if not (self._probes or self.weights.adapter):
            template = template.model_copy(update={"use_generation_prompt": True})
        options, rubrics = self.options, self._rubrics.values()
        # This machine's memory does not limit an attached server.
        max_tokens = options.max_tokens or (DEFAULT_MAX_TOKENS if options.vllm_url else None)
        return Renderer.for_model(
            self.weights, template, rubrics, max_tokens, bool(options.shorten)
        )

    @cached_property
    def backend(self) -> InferenceBackend:
        """Runs the model. `share_backends` may assign it instead."""
        return create_backend([self])

    @property
    def required_context_length(self) -> int:
        """The length of the longest prompt with its feedback."""
        length = self.renderer.max_tokens + self.options.feedback_tokens + FEEDBACK_OVERHEAD_TOKENS
        return min(length, self.renderer.context_length)

    @property
    def is_alive(self) -> bool:
        """False once a server process that it started has exited."""
        return not self.is_started or self.backend.is_alive

    def start(self) -> None:
        """Load the tokenizer and the model and check the probes, unless that is done."""
        if self.is_started:
            return
        with STARTUP_LOCK:
            if not self.is_started:
                _ = self.renderer  # Load the tokenizer under the lock too.
                self.backend.acquire(self.weights, self._check_probes if self._probes else None)
                self.is_started = True

    def close(self) -> None:
        """Release the backend. A later request starts it again."""
        with STARTUP_LOCK:
            if self.is_started:
                self.is_started = False
                self.backend.release()

    def infer(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        """Return an output for each of `requests`, in order."""
        self.start()
        if len(requests) <= CHUNK_SIZE or not has_gpu_driver():
            return self._infer_chunk(requests)
        chunks = batched(requests, CHUNK_SIZE, strict=False)
        # One thread tokenizes a chunk while the model runs the other thread's.
        pool = ThreadPoolExecutor(2)
        try:
            return list(chain.from_iterable(pool.map(self._infer_chunk, chunks)))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _infer_chunk(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        groups = [self._split_request(request) for request in requests]
        outputs = iter(self._run_requests([request for group in groups for request in group]))
        return [
            _combine_pair_outputs(request.item.rubric, next(outputs), next(outputs))
            if len(group) > 1
            else next(outputs)
            for request, group in zip(requests, groups, strict=True)
        ]

    def _split_request(self, request: EngineRequest) -> list[EngineRequest]:
        """Return a request per response for a pointwise pair, else `request` itself."""
        template = self._template
        # Without critiques of pairs, training never showed the model both responses together.
        reasons = template.reasons_first or (request.reason_first and template.reasons_over_pairs)
        is_pointwise = self.renderer.is_pointwise(request.item.rubric)
        if not is_pointwise or reasons or request.explain is not None:
            return [request]
        return [EngineRequest(item) for item in self.renderer.get_scored_items(request.item)]

    def _run_requests(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        renderer = self.renderer
        prompts = renderer.encode_prompts([request.item for request in requests])
        outputs = [EngineOutput(error=p.error, shortened=p.shortened) for p in prompts]
        direct, reasoned, explained = [], [], []
        for request, prompt, output in zip(requests, prompts, outputs, strict=True):
            if prompt.error:
                output.details = {"lasting": True}  # A permanent error, which is not retried.
            elif request.explain is not None:
                tokens = renderer.build_explanation_prompt(prompt, request.explain)
                explained.append(_Sequence(request, prompt, output, tokens))
            elif request.reason_first or self._template.reasons_first:
                reasoned.append(_Sequence(request, prompt, output))
            else:
                direct.append(_Sequence(request, prompt, output))

        reasoning_prompts = renderer.build_reasoning_prompts([s.prompt for s in reasoned])
        for sequence, tokens in zip(reasoned, reasoning_prompts, strict=True):
            sequence.tokens = tokens
        self._generate_feedback(reasoned + explained)
        queries = renderer.build_verdict_queries([sequence.prompt for sequence in direct])
        for sequence in reasoned:
            rubric = sequence.prompt.item.rubric
            suffix = renderer.encode_reasoning_suffix(rubric)
            tokens = sequence.tokens + renderer.encode_feedback(sequence.output.feedback or "")
            tokens = tokens[: self.required_context_length - len(suffix) - 1] + suffix
            queries.append(Query(tokens, renderer.get_label_tokens(rubric).ids))
        self._score_labels(queries, [sequence.output for sequence in direct + reasoned])
        return outputs

    def _generate_feedback(self, sequences: list[_Sequence]) -> None:
        if not sequences:
            return
        end_ids = {self.renderer.end_of_turn_id, self.renderer.tokenizer.eos_token_id} - {None}
        stop = StopCondition(self._template.verdict_cue, tuple(end_ids))
        max_length = self.renderer.context_length - FEEDBACK_OVERHEAD_TOKENS
        requests = [
            GenerationRequest(
                sequence.tokens,
                max(1, min(self.options.feedback_tokens, max_length - len(sequence.tokens))),
                sequence.request.sample,
            )
            for sequence in sequences
        ]
        generations = self.backend.generate_texts(self.weights, requests, stop)
        for sequence, generation in zip(sequences, generations, strict=True):
            sequence.output.feedback = generation.text.strip()
            sequence.output.usage = Usage(
                input_tokens=len(sequence.tokens), output_tokens=generation.token_count
            )
            if generation.is_truncated:
                sequence.output.details = {"feedback_cut_off": True}

    def _score_labels(self, queries: list[Query], outputs: list[EngineOutput]) -> None:
        # Equal queries are scored once, so that identical responses tie exactly.
        keys = [
            (tuple(q.tokens), q.label_ids, q.pooled_positions, q.pooled_label_ids) for q in queries
        ]
        unique_queries = dict(zip(keys, queries, strict=True))
        probs = self.backend.compute_label_probs(self.weights, list(unique_queries.values()))
        probs_by_key = dict(zip(unique_queries, probs, strict=True))
        for key, query, output in zip(keys, queries, outputs, strict=True):
            output.usage = output.usage or Usage(input_tokens=len(query.tokens))
            if math.isfinite(sum(probs_by_key[key])):
                output.probs = probs_by_key[key]
            else:
                output.error = "the model's output is not a number; try precision float32"

    def _check_probes(self) -> None:
        items = [build_probe_item(self._rubrics[p.rubric], p.fields) for p in self._probes]
        queries = build_probe_queries(self.renderer, items)
        check_probes(self._probes, self.backend.compute_label_probs(self.weights, queries))


def _combine_pair_outputs(
    rubric: Rubric, first: EngineOutput, second: EngineOutput
) -> EngineOutput:
    if not (first.probs and second.probs and first.usage and second.usage):
        return first if first.error else second
    # Training constrains only the margin, so both may be extreme; a higher floor would tie them.
    log_odds_a, log_odds_b = (
        math.log(max(p_pass, sys.float_info.min)) - math.log(max(p_fail, sys.float_info.min))
        for p_pass, p_fail in (first.probs, second.probs)
    )
    return EngineOutput(
        probs=softmax(compute_pair_logits(log_odds_a - log_odds_b)[: len(rubric.labels)]),
        shortened=first.shortened or second.shortened,
        usage=first.usage + second.usage,
    )


def select_backend(options: JudgeOptions) -> str:
    """Resolve `options.engine` to "vllm" or "transformers", and validate the vLLM options."""
    has_vllm_options = bool(options.vllm_url or options.vllm_args or options.vllm_lora)
    if options.engine == "transformers":
        if has_vllm_options:
            raise InputError("The --vllm options conflict with --engine transformers. Remove one.")
        return "transformers"
    if options.engine == "vllm" or has_vllm_options:
        if not options.vllm_url:
            get_vllm_command(options.vllm_args)
        return "vllm"
    if has_gpu_driver() and find_vllm():
        import torch

        # On older GPUs, such as the T4, vLLM supports neither bfloat16 nor float32 adapters.
        if torch.cuda.is_available() and resolve_precision("auto") == "bfloat16":
            return "vllm"
    return "transformers"


def create_backend(
    engines: Sequence[LocalEngine], other_models: Sequence[Weights] = ()
) -> InferenceBackend:
    """Create one backend for `engines`. A vLLM server leaves GPU memory for `other_models`."""
    served_weights = list({engine.weights.name: engine.weights for engine in engines}.values())
    if engines[0].backend_name == "vllm":
        context_length = max(engine.required_context_length for engine in engines)
        return VllmBackend(served_weights, engines[0].options, context_length, other_models)
    from judge_serve.engines.local.transformers_backend import TransformersBackend

    return TransformersBackend(served_weights, engines[0].options)
