"""Truncated models, 16-bit weights with float32 computation, and merged adapters."""

import json
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from judge_core.errors import InputError
from judge_core.modeling import upcast
from judge_core.modeling.loader import load_base_model, load_merged_model, save_merged_model
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import Query
from judge_core.modeling.weights import Weights
from tests.tiny_models import save_tiny_model

CPU = torch.device("cpu")
TOKENS = torch.arange(10, 40)[None]
FOUR_LAYER_OVERRIDES = {
    "smollm3": {"tie_word_embeddings": True},
    "gemma2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def save_weights(directory, architecture="llama", **options):
    return Weights.resolve(str(save_tiny_model(directory, architecture, **options)))


def add_random_adapter(weights, directory, target_modules):
    """Return `weights` with a new adapter, and the float32 model with that adapter unmerged."""
    base = load_base_model(weights, "float32", CPU, allow_upcast=False)
    config = LoraConfig(r=2, target_modules=target_modules, init_lora_weights=False)
    model = get_peft_model(base, config)
    model.save_pretrained(directory, save_embedding_layers=False)
    return weights.with_adapter(directory), model


@pytest.mark.parametrize("architecture", FOUR_LAYER_OVERRIDES)
def test_hidden_states_are_the_head_inputs_of_truncated_models(tmp_path, architecture):
    overrides = FOUR_LAYER_OVERRIDES[architecture]
    weights = save_weights(tmp_path, architecture, num_hidden_layers=4, **overrides)
    queries = [
        Query([*range(10, 30), *range(start, start + 9)], pooled_positions=positions)
        for start, positions in [(300, (5, 22)), (100, ()), (200, (21, 24, 28))]
    ]
    runner = ModelRunner(load_base_model(weights, "float32", CPU), batch_tokens=16)
    states = torch.empty(len(queries), 3, 2, 64)
    for indices, batch_states in runner.iter_hidden_states(queries, [2, 3, 4]):
        states[indices] = batch_states
    for column, layer_count in enumerate([2, 3, 4]):
        model = load_base_model(replace(weights, layer_count=layer_count), "float32", CPU)
        for query, actual in zip(queries, states[:, column], strict=True):
            hidden = model.get_decoder()(torch.tensor([query.tokens])).last_hidden_state[0]
            mean = hidden[list(query.pooled_positions)].mean(0).nan_to_num()
            torch.testing.assert_close(actual, torch.stack([hidden[-1], mean]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", FOUR_LAYER_OVERRIDES)
def test_a_truncated_model_with_a_head_adapter_exports_as_a_standard_model(tmp_path, architecture):
    overrides = FOUR_LAYER_OVERRIDES[architecture]
    full = save_weights(tmp_path / "base", architecture, num_hidden_layers=4, **overrides)
    truncated = replace(full, layer_count=2)
    assert truncated.name != full.name
    weights, reference = add_random_adapter(truncated, tmp_path / "adapter", ["lm_head", "q_proj"])
    expected = reference(TOKENS).logits

    save_merged_model(weights, "float32", tmp_path / "merged")
    config = json.loads((tmp_path / "merged" / "config.json").read_text())
    assert config["num_hidden_layers"] == len(config["layer_types"]) == 2
    assert not config["tie_word_embeddings"]
    exported = AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", attn_implementation="eager"
    )
    torch.testing.assert_close(exported(TOKENS).logits, expected, atol=1e-4, rtol=0)

    runner = ModelRunner(load_merged_model(weights, "float32", CPU))
    assert runner.uses_trees == (architecture != "lfm2")
    (probs,) = runner.compute_label_probs([Query(TOKENS[0].tolist(), (5, 9))])
    assert probs == pytest.approx(expected[0, -1, [5, 9]].softmax(-1).tolist(), abs=1e-5)


def test_an_invalid_layer_count_is_refused(tmp_path):
    weights = replace(save_weights(tmp_path, "lfm2"), layer_count=1)
    with pytest.raises(InputError, match=r"layer_count must be one of \[2\], got 1"):
        load_base_model(weights, "float32", CPU)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2"])
def test_upcast_weights_give_the_float32_logits_and_gradients(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(upcast, "MIN_DECODER_PARAMETERS", 0)
    monkeypatch.setattr(upcast, "TILE_SIZE", 20)
    base = save_weights(tmp_path / "base", architecture, dtype=torch.bfloat16, hidden_size=48)
    weights, reference = add_random_adapter(base, tmp_path / "adapter", ["q_proj", "down_proj"])
    model = load_merged_model(weights, "float32", CPU)
    assert model.dtype == torch.float32
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    results = []
    for candidate in (model, reference):
        embeddings = candidate.get_input_embeddings()(TOKENS).detach().requires_grad_()
        logits = candidate(inputs_embeds=embeddings).logits
        results.append((logits, *torch.autograd.grad(logits[0, -1, 5], embeddings)))
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("filename", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_truncated_file_is_reported(tmp_path, filename):
    weights = save_weights(tmp_path / "base")
    path = tmp_path / "base" / filename
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"(?s)Cannot load .*base.*truncated"):
        save_merged_model(weights, "float32", tmp_path / "merged")


def test_a_checkpoint_with_missing_tensors_is_refused(tmp_path):
    weights = save_weights(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"lacks 9 tensors .* model\.layers\.2"):
        load_base_model(weights, "float32", CPU)
