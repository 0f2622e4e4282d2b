"""Batched text generation."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from judge_core.modeling.decoder import Decoder
from judge_core.modeling.device import get_kv_cache_budget
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import (
    FREQUENCY_PENALTY,
    SAMPLING_TEMPERATURE,
    GenerationOutput,
    GenerationRequest,
    StopCondition,
)

MAX_BATCH_ROWS = 256
# Transformers' `generate` prefills all the prompts of a batch in one forward pass.
PADDED_BATCH_TOKENS = 16_384
# Dropping finished rows copies the KV cache, so it waits until this fraction has finished.
MIN_FINISHED_FRACTION = 0.2

StopPredicate = Callable[[list[int]], bool]


@torch.no_grad()
def generate_texts(
    runner: ModelRunner,
    tokenizer: PreTrainedTokenizerBase,
    requests: Sequence[GenerationRequest],
    stop: StopCondition,
) -> list[GenerationOutput]:
    """Continue each of `requests` until `stop` or its token limit. The stop text is removed."""
    # Some tokenizers enable the clean-up, which removes spaces or else logs a warning.
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)

    def is_finished(tokens: list[int]) -> bool:
        suffix = decode(tokens[-len(stop.text) :])
        return tokens[-1] in stop.token_ids or stop.text in suffix

    generate = _generate_with_decoder if runner.uses_trees else _generate_with_transformers
    outputs: dict[int, GenerationOutput] = {}
    for indices in _build_batches(requests, _get_token_budget(runner)):
        sequences = generate(runner, [requests[index] for index in indices], is_finished)
        for index, tokens in zip(indices, sequences, strict=True):
            count = len(tokens) - (tokens[-1] in stop.token_ids)
            decoded = decode(tokens[:count], skip_special_tokens=True)
            text, stop_text, _ = decoded.partition(stop.text)
            is_truncated = count == len(tokens) and not stop_text
            outputs[index] = GenerationOutput(text, count, is_truncated)
    return [outputs[index] for index in range(len(requests))]


def _get_token_budget(runner: ModelRunner) -> float:
    if not runner.uses_trees:
        return PADDED_BATCH_TOKENS
    elements_per_token = 0
    for config in runner.model.config.get_text_config().per_layer_config:
        query_heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or query_heads
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // query_heads
        elements_per_token += 2 * kv_heads * head_dim
    return get_kv_cache_budget(runner.device) / (elements_per_token * runner.model.dtype.itemsize)


def _build_batches(
    requests: Sequence[GenerationRequest], token_budget: float
) -> Iterator[list[int]]:
    """Group by sampling settings, then by length to limit padding, then by prefix."""

    def get_settings(index: int) -> tuple[int, int]:
        return requests[index].seed, requests[index].max_new_tokens

    def get_sort_key(index: int) -> tuple[Any, ...]:
        tokens = requests[index].tokens
        return get_settings(index), len(tokens).bit_length(), tokens

    batch: list[int] = []
    width = 0
    for index in sorted(range(len(requests)), key=get_sort_key):
        length = len(requests[index].tokens) + requests[index].max_new_tokens
        padded_size = (len(batch) + 1) * max(width, length)
        is_full = len(batch) == MAX_BATCH_ROWS or padded_size > token_budget
        if batch and (is_full or get_settings(index) != get_settings(batch[0])):
            yield batch
            batch, width = [], 0
        batch.append(index)
        width = max(width, length)
    if batch:
        yield batch


def _build_sampler(seed: int, device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function from the logits and the tokens generated so far to the next tokens."""
    generator = torch.Generator(device).manual_seed(seed)

    def sample_tokens(logits: Tensor, generated: Tensor) -> Tensor:
        penalties = logits.new_full(generated.shape, -FREQUENCY_PENALTY)
        logits = logits.scatter_add(1, generated, penalties)
        if not seed:
            return logits.argmax(-1)
        probs = (logits / SAMPLING_TEMPERATURE).softmax(-1)
        return probs.multinomial(1, generator=generator)[:, 0]

    return sample_tokens


def _generate_with_decoder(
    runner: ModelRunner, requests: list[GenerationRequest], is_finished: StopPredicate
) -> list[list[int]]:
    max_new_tokens = requests[0].max_new_tokens
    sample_tokens = _build_sampler(requests[0].seed, runner.device)
    decoder = Decoder(runner, [request.tokens for request in requests], max_new_tokens)
    tokens = torch.tensor([request.tokens[-1] for request in requests], device=runner.device)
    generated = tokens.new_empty(len(requests), 0)
    outputs: list[list[int]] = [[] for _ in requests]
    request_indices, finished = list(range(len(requests))), set()
    for _ in range(max_new_tokens):
        tokens = sample_tokens(decoder.decode_step(tokens), generated)
        generated = torch.cat([generated, tokens[:, None]], dim=1)
        for index, token in zip(request_indices, tokens.tolist(), strict=True):
            if index not in finished:
                outputs[index].append(token)
                if is_finished(outputs[index]):
                    finished.add(index)
        active_rows = [row for row, index in enumerate(request_indices) if index not in finished]
        if not active_rows:
            break
        if len(active_rows) <= (1 - MIN_FINISHED_FRACTION) * len(request_indices):
            decoder.select_rows(active_rows)
            tokens, generated = tokens[active_rows], generated[active_rows]
            request_indices = [request_indices[row] for row in active_rows]
    return outputs


def _generate_with_transformers(
    runner: ModelRunner, requests: list[GenerationRequest], is_finished: StopPredicate
) -> list[list[int]]:
    """Generate with a model whose layers keep other state than keys and values."""
    prompts = [request.tokens for request in requests]
    width = max(map(len, prompts))
    input_ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    sample_tokens = _build_sampler(requests[0].seed, runner.device)
    output_lengths: dict[int, int] = {}

    def force_sampled_tokens(tokens: Tensor, logits: Tensor) -> Tensor:
        # `generate` samples from the global random state, which threads share.
        next_tokens = sample_tokens(logits, tokens[:, width:])
        return torch.full_like(logits, -torch.inf).scatter_(1, next_tokens[:, None], 0.0)

    def get_finished_rows(tokens: Tensor, scores: Any, **_: Any) -> Tensor:
        for row, new_tokens in enumerate(tokens[:, width:].tolist()):
            if row not in output_lengths and is_finished(new_tokens):
                output_lengths[row] = len(new_tokens)
        finished = [row in output_lengths for row in range(len(requests))]
        return torch.tensor(finished, device=tokens.device)

    outputs = runner.model.generate(
        input_ids=torch.tensor(input_ids, device=runner.device),
        attention_mask=torch.tensor(attention_mask, device=runner.device),
        max_new_tokens=requests[0].max_new_tokens,
        pad_token_id=0,
        logits_processor=[force_sampled_tokens],
        stopping_criteria=[get_finished_rows],
    )
    sequences = outputs[:, width:].tolist()
    return [tokens[: output_lengths.get(row)] for row, tokens in enumerate(sequences)]
