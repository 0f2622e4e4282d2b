from types import SimpleNamespace

import pytest

from judge_core.prompts.token_limit import compute_memory_token_limit
from judge_train.data.lengths import check_lengths
from tests.fakes import make_example

SHAPE_4B = {"hidden_size": 2560, "num_hidden_layers": 36, "intermediate_size": 9728}


@pytest.mark.parametrize(
    ("gigabytes", "expected"), [(4, 8192), (24, 8192), (48, 16384), (80, 32768)]
)
def test_default_limit_grows_with_memory(gigabytes, expected):
    config = SimpleNamespace(**SHAPE_4B, vocab_size=151_936)
    assert compute_memory_token_limit(config, gigabytes * 1e9) == expected


def test_default_limit_counts_expert_weights():
    config = SimpleNamespace(**SHAPE_4B, vocab_size=151_936, num_local_experts=16)
    assert compute_memory_token_limit(config, 80e9) == 8192


def test_length_estimate_counts_chinese_characters_as_tokens():
    chinese, english = "今天仓库清点了全部货物没有发现任何缺漏" * 600, "word " * 3000
    examples = [make_example("pass", response=response) for response in (chinese, english)]
    statistics = check_lengths(examples, None, None, False).statistics
    assert statistics["over_limit"] == 1 and statistics["longest"] == pytest.approx(11_400, abs=10)
