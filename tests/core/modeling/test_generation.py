"""Batched generation must equal greedy decoding of each prompt by itself."""

import copy
import logging
import random

import pytest
import torch

from judge_core.modeling import generation
from judge_core.modeling.generation import generate_texts
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import (
    FREQUENCY_PENALTY,
    GenerationOutput,
    GenerationRequest,
    StopCondition,
)
from tests.tiny_models import ARCHITECTURES, build_tiny_model, build_tiny_tokenizer

TOKENIZER = build_tiny_tokenizer()
MAX_NEW_TOKENS = 12
# With this many stop tokens, the rows finish at different steps.
STOP = StopCondition("Verdict:", tuple(range(1, 640, 12)))


def make_prompts():
    rng = random.Random(0)
    prefix = rng.choices(range(2, 600), k=20)
    prompts = [prefix + rng.choices(range(2, 600), k=rng.randrange(1, 40)) for _ in range(11)]
    return [*prompts, prompts[0], prompts[1][:21]]


@torch.no_grad()
def decode_greedily(model, prompt):
    new_tokens = []
    while len(new_tokens) < MAX_NEW_TOKENS:
        logits = model(torch.tensor([prompt + new_tokens])).logits[0, -1]
        for token in new_tokens:
            logits[token] -= FREQUENCY_PENALTY
        token = logits.argmax().item()
        if token in STOP.token_ids:
            break
        new_tokens.append(token)
    text = TOKENIZER.decode(new_tokens, skip_special_tokens=True)
    return GenerationOutput(text, len(new_tokens), len(new_tokens) == MAX_NEW_TOKENS)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_generation_equals_greedy_decoding(architecture, monkeypatch):
    monkeypatch.setattr(generation, "MAX_BATCH_ROWS", 8)
    reference, prompts = build_tiny_model(architecture), make_prompts()
    runner = ModelRunner(copy.deepcopy(reference), batch_tokens=64)
    requests = [GenerationRequest(prompt, MAX_NEW_TOKENS) for prompt in prompts]
    expected = [decode_greedily(reference, prompt) for prompt in prompts]
    assert len({output.token_count for output in expected}) > 1
    assert generate_texts(runner, TOKENIZER, requests, STOP) == expected


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_sampling_is_seeded_and_ends_at_the_stop_text(architecture):
    runner, prompt = ModelRunner(build_tiny_model(architecture)), make_prompts()[0]

    def generate_text(seed, stop_text="never generated"):
        request = GenerationRequest(prompt, 30, seed)
        return generate_texts(runner, TOKENIZER, [request], StopCondition(stop_text, ()))[0]

    full = generate_text(1)
    assert full.is_truncated
    assert generate_text(1) == full != generate_text(2)
    stop_text = next(word for word in full.text.split()[1:] if word.isascii())
    stopped = generate_text(1, stop_text)
    assert (stopped.text, stopped.is_truncated) == (full.text.partition(stop_text)[0], False)
    assert stopped.token_count < full.token_count


def test_a_tokenizers_clean_up_setting_changes_no_text_and_logs_nothing(monkeypatch, caplog):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.clean_up_tokenization_spaces = True
    tokens = tokenizer.encode("a , b .", add_special_tokens=False)
    monkeypatch.setattr(generation, "_generate_with_decoder", lambda *_: [tokens])
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    runner, request = ModelRunner(build_tiny_model("llama")), GenerationRequest([2], 30)
    (output,) = generate_texts(runner, tokenizer, [request], StopCondition("Verdict:", ()))
    assert (output.text, caplog.text) == ("a , b .", "")
