"""The engine of a closed-form judge: a truncated model for verdicts, the whole base otherwise."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from judge_core.manifest import JudgeManifest
from judge_core.modeling.weights import Weights
from judge_core.prompts.template import PromptTemplate
from judge_serve.engines.base import EngineOutput, EngineRequest
from judge_serve.engines.local.backend import STARTUP_LOCK, InferenceBackend
from judge_serve.engines.local.engine import LocalEngine, create_backend
from judge_serve.options import JudgeOptions

logger = logging.getLogger(__name__)


class ClosedFormEngine(LocalEngine):
    """Serves the rubrics of `manifest` from `weights`, truncated to `manifest.layer_count` layers.

    The truncated model cannot generate text and has no head for other rubrics. Those requests go
    to the whole untuned base model, which loads at the first of them.
    """

    def __init__(self, weights: Weights, manifest: JudgeManifest, options: JudgeOptions) -> None:
        weights = replace(weights, layer_count=manifest.layer_count)
        super().__init__(weights, manifest.template, manifest.rubrics, options, manifest.probes)
        self._manifest = manifest
        self._base_engine: LocalEngine | None = None
        # vLLM needs a request for each pooled token; the Transformers backend pools in one pass.
        requires_vllm = options.engine == "vllm" or options.vllm_url or options.vllm_args
        if manifest.template.pooled_label_ids and not requires_vllm:
            self.backend_name = "transformers"

    @cached_property
    def backend(self) -> InferenceBackend:
        """Runs the truncated model. A vLLM server leaves GPU memory for the whole base."""
        starts_server = self.backend_name == "vllm" and not self.options.vllm_url
        return create_backend([self], [self._base_weights] if starts_server else [])

    @property
    def is_alive(self) -> bool:
        """False once the server process of either model has exited."""
        return super().is_alive and (self._base_engine is None or self._base_engine.is_alive)

    def close(self) -> None:
        """Release both models."""
        super().close()
        if self._base_engine:
            self._base_engine.close()

    def infer(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        """Return an output for each of `requests`, in order."""
        indices_by_handler: dict = {}
        for index, request in enumerate(requests):
            rubric = request.item.rubric
            if request.explain is not None and not self._manifest.writes_feedback:
                handler = self._build_feedback_errors
            elif request.explain is None and self._manifest.rubrics.get(rubric.name) == rubric:
                handler = self._infer_with_head
            else:
                handler = self._infer_with_base
            indices_by_handler.setdefault(handler, []).append(index)
        outputs: dict[int, EngineOutput] = {}
        for handler, indices in indices_by_handler.items():
            outputs.update(zip(indices, handler([requests[i] for i in indices]), strict=True))
        return [outputs[index] for index in range(len(requests))]

    @cached_property
    def _base_weights(self) -> Weights:
        return Weights.resolve(self._manifest.base, self._manifest.revision)

    @cached_property
    def _feedback_error(self) -> str:
        message = (
            f"{self._manifest.base} is too small to write feedback without training. Fit with a "
            "larger --base, or with `method: gradient` on rows that have critiques."
        )
        logger.warning(f"No feedback is written: {message}")
        return message

    def _build_feedback_errors(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        return [EngineOutput(error=self._feedback_error) for _ in requests]

    def _infer_with_head(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        return super().infer([EngineRequest(request.item) for request in requests])

    def _infer_with_base(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        with STARTUP_LOCK:
            if self._base_engine is None:
                self._base_engine = LocalEngine(
                    self._base_weights, PromptTemplate(), {}, self.options
                )
        return self._base_engine.infer(requests)
