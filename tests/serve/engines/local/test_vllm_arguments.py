"""The command line of `vllm serve` on a simulated GPU, and pooling against a fake server."""

import json
from dataclasses import replace
from itertools import pairwise

import httpx
import pytest
import torch

from judge_core.errors import EngineError, InputError
from judge_core.modeling.types import Query
from judge_core.modeling.weights import Weights
from judge_core.schema.calibration import softmax
from judge_serve.engines.local import vllm_arguments
from judge_serve.engines.local.vllm_arguments import build_vllm_arguments
from judge_serve.engines.local.vllm_backend import VllmBackend
from judge_serve.options import JudgeOptions


@pytest.fixture
def gpu(monkeypatch):
    state = {"free_bytes": 80e9, "has_bfloat16": True}
    monkeypatch.setattr(vllm_arguments, "get_default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(vllm_arguments, "release_memory", lambda: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (state["free_bytes"], 80e9))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: state["has_bfloat16"])
    return state


@pytest.fixture
def weights(tiny_base):
    return Weights.resolve(str(tiny_base))


def build_flags(weights, other_models=(), **options):
    options = JudgeOptions(**{"precision": "bfloat16"} | options)
    return dict(pairwise(build_vllm_arguments([weights], options, 512, other_models)))


def test_a_single_server_gets_most_of_the_gpu_and_a_float32_head(gpu, weights):
    flags = build_flags(weights)
    assert flags["--gpu-memory-utilization"] == "0.90"
    assert json.loads(flags["--hf-overrides"]) == {"head_dtype": "float32"}
    assert "--language-model-only" in flags


def test_two_servers_divide_the_gpu(gpu, weights):
    assert build_flags(weights, [weights])["--gpu-memory-utilization"] == "0.45"
    gpu["free_bytes"] = 80e9 * 0.54
    assert build_flags(weights, [weights])["--gpu-memory-utilization"] == "0.45"


def test_a_full_gpu_is_reported(gpu, weights):
    gpu["free_bytes"] = 6e9
    with pytest.raises(EngineError, match=r"Only 6\.0 GB"):
        build_flags(weights)


def test_precisions_that_vllm_rejects_are_refused_before_it_starts(gpu, weights, tmp_path):
    gpu["has_bfloat16"] = False
    with pytest.raises(InputError, match="cannot use bfloat16"):
        build_flags(weights)
    with pytest.raises(InputError, match="Drop --vllm-lora"):
        build_flags(replace(weights, adapter=tmp_path), precision="float32", vllm_lora=True)


def test_each_pooled_position_is_requested_once(weights):
    prompts = []

    def handle_completion(request):
        body = json.loads(request.content)
        prompts.extend(body["prompt"])
        rows = [
            {f"token_id:{token}": -token * prompt[-1] / 10 for token in body["logprob_token_ids"]}
            for prompt in body["prompt"]
        ]
        choices = [{"index": i, "logprobs": {"top_logprobs": [row]}} for i, row in enumerate(rows)]
        return httpx.Response(200, json={"choices": choices})

    backend = VllmBackend([weights], JudgeOptions(), 512)
    backend.client = httpx.Client(
        base_url="http://test", transport=httpx.MockTransport(handle_completion)
    )
    backend.acquire(weights, None)
    first = Query([1, 2, 4, 5], (1, 2), pooled_positions=(1, 2), pooled_label_ids=(3, 5))
    second = replace(first, tokens=[1, 2, 4, 6], pooled_label_ids=(7, 6))
    probs = backend.compute_label_probs(weights, [first, second])
    assert prompts == [[1, 2], [1, 2, 4], first.tokens, second.tokens]
    assert probs[0] == pytest.approx(softmax([-0.5 - 0.9, -1.0 - 1.5]))
    assert probs[1] == pytest.approx(softmax([-0.6 - 2.1, -1.2 - 1.8]))
