"""Runs a model in this process, on a CPU, CUDA or MPS."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from judge_core.errors import EngineError
from judge_core.modeling.device import get_default_device, release_memory, translate_out_of_memory
from judge_core.modeling.errors import translate_load_errors
from judge_core.modeling.generation import generate_texts
from judge_core.modeling.loader import load_base_model, load_merged_model
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import GenerationOutput, GenerationRequest, Query, StopCondition
from judge_core.modeling.weights import Weights
from judge_serve.engines.local.backend import InferenceBackend, ProbeCheck
from judge_serve.options import JudgeOptions

OUT_OF_MEMORY_REMEDY = "Lower --max-tokens, free the device, or use a smaller model."


class TransformersBackend(InferenceBackend):
    """Runs one call at a time, because the active adapter is state of the model."""

    def __init__(self, served_weights: list[Weights], options: JudgeOptions) -> None:
        super().__init__(served_weights, options)
        self._model_lock = threading.Lock()
        self._runner: ModelRunner | None = None
        self._peft_model: Any = None

    def compute_label_probs(self, weights: Weights, queries: Sequence[Query]) -> list[list[float]]:
        with self._activate_weights(weights) as runner:
            return runner.compute_label_probs(queries)

    def generate_texts(
        self, weights: Weights, requests: Sequence[GenerationRequest], stop: StopCondition
    ) -> list[GenerationOutput]:
        with self._activate_weights(weights) as runner:
            return generate_texts(runner, self._tokenizer, requests, stop)

    @cached_property
    def _tokenizer(self) -> PreTrainedTokenizerBase:
        return self.served_weights[0].load_pretrained("AutoTokenizer")

    def _start(self, weights: Weights, check_probes: ProbeCheck | None) -> None:
        if self._runner is None:
            with translate_out_of_memory(OUT_OF_MEMORY_REMEDY):
                self._runner = ModelRunner(self._load_model())
            # Switching between adapters would recompile the layers.
            if self._options.autotune and len(self.served_weights) == 1:
                self._runner.executor.enable_autotuning(for_training=False)
        if check_probes:
            check_probes()

    def _stop(self) -> None:
        with self._model_lock:
            self._runner = self._peft_model = None
        release_memory()

    def _load_model(self) -> PreTrainedModel:
        arguments = self.served_weights[0], self._options.precision, get_default_device()
        if len(self.served_weights) == 1:
            return load_merged_model(*arguments)
        from peft import PeftModel

        model = load_base_model(*arguments)
        for weights in filter(lambda weights: weights.adapter, self.served_weights):
            with translate_load_errors(f"the adapter in {weights.adapter}"):
                if self._peft_model is None:
                    self._peft_model = PeftModel.from_pretrained(
                        model, weights.adapter, weights.name
                    )
                else:
                    self._peft_model.load_adapter(weights.adapter, weights.name)
        return model.eval()

    @contextmanager
    def _activate_weights(self, weights: Weights) -> Iterator[ModelRunner]:
        with self._model_lock, translate_out_of_memory(OUT_OF_MEMORY_REMEDY):
            if self._runner is None:
                raise EngineError("The judge was closed during this call.")
            peft_model = self._peft_model
            if peft_model and weights.adapter and peft_model.active_adapter != weights.name:
                peft_model.set_adapter(weights.name, inference_mode=True)
            uses_base = peft_model and not weights.adapter
            with peft_model.disable_adapter() if uses_base else nullcontext():
                yield self._runner
