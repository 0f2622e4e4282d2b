"""Checks that each backend runs on this machine, using a tiny random model and no network."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, logging

from judge_core.errors import EngineError
from judge_core.modeling.types import GenerationRequest, Query, StopCondition
from judge_core.modeling.weights import Weights
from judge_serve.engines.local.backend import InferenceBackend
from judge_serve.engines.local.probes import TOLERANCE
from judge_serve.engines.local.transformers_backend import TransformersBackend
from judge_serve.engines.local.vllm_backend import VllmBackend
from judge_serve.options import JudgeOptions

VOCAB_SIZE = CONTEXT_LENGTH = 256
NEW_TOKEN_COUNT = 4
QUERIES = [Query([*range(40), *range(start, start + 9)], (5, 9)) for start in range(50, 250, 25)]


def save_test_model(directory: Path) -> Weights:
    """Write a two-layer Llama with random weights to `directory`."""
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        max_position_embeddings=CONTEXT_LENGTH,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.1,
        eos_token_id=None,
    )
    logging.disable_progress_bar()
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(directory)
    vocabulary = {f"t{token}": token for token in range(VOCAB_SIZE)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="t0"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return Weights.resolve(str(directory))


def check_backend(backend_name: str, weights: Weights) -> float:
    """Score and generate with the backend `backend_name` on the model of `save_test_model`.

    Returns:
        The largest difference in probability from a float32 forward pass on the CPU.

    Raises:
        EngineError: If the backend fails, or if that difference exceeds `TOLERANCE`.
    """
    options = JudgeOptions.model_validate({"engine": backend_name})
    backend: InferenceBackend
    if backend_name == "vllm":
        backend = VllmBackend([weights], options, CONTEXT_LENGTH)
    else:
        backend = TransformersBackend([weights], options)
    backend.acquire(weights, None)
    try:
        probs = backend.compute_label_probs(weights, QUERIES)
        request = GenerationRequest(QUERIES[0].tokens, NEW_TOKEN_COUNT)
        (output,) = backend.generate_texts(weights, [request], StopCondition("stop", ()))
    finally:
        backend.release()
    reference = weights.load_pretrained("AutoModelForCausalLM", dtype=torch.float32)
    logits = reference(torch.tensor([query.tokens for query in QUERIES])).logits
    expected = logits[:, -1, list(QUERIES[0].label_ids)].softmax(-1)
    difference = (torch.tensor(probs) - expected).abs().max().item()
    if not difference <= TOLERANCE:
        raise EngineError(f"Probabilities differ from the reference by {difference:.2f}.")
    if output.token_count != NEW_TOKEN_COUNT:
        raise EngineError(f"Generated {output.token_count} tokens, expected {NEW_TOKEN_COUNT}.")
    return difference
