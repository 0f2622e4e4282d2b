import pytest
import torch
from torch.nn import RMSNorm

from judge_core.modeling.fused_norms import fuse_norms
from tests.tiny_models import build_tiny_model


@pytest.mark.parametrize(
    ("architecture", "fused_count"), [("qwen3", 9), ("gemma2", 0), ("gpt2", 0)]
)
def test_only_standard_norms_are_fused(architecture, fused_count):
    model, tokens = build_tiny_model(architecture), torch.arange(20)[None]
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 2)
    expected = model(tokens).logits
    fuse_norms(model)
    assert sum(isinstance(module, RMSNorm) for module in model.modules()) == fused_count
    torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_norm_without_a_weight_is_not_fused():
    model = build_tiny_model()
    del model.model.norm.weight
    fuse_norms(model)
    assert not isinstance(model.model.norm, RMSNorm)
    assert isinstance(model.model.layers[0].input_layernorm, RMSNorm)


def test_a_norm_with_another_formula_is_not_fused():
    model = build_tiny_model("gemma2")  # It scales by 1 + weight.
    model.model.norm.variance_epsilon = 1e-6
    fuse_norms(model)
    assert not isinstance(model.model.norm, RMSNorm)
