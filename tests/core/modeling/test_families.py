"""Each popular model family through the prompt, the runner, both fit methods and export."""

import json

import pytest
import torch

from judge_core.errors import InputError
from judge_core.modeling.generation import generate_texts
from judge_core.modeling.loader import load_base_model, validate_base_model
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import GenerationRequest
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_serve import Judge
from judge_train import export, fit
from tests.core.modeling.families import FAMILIES, quantize_checkpoint, save_family_model
from tests.core.modeling.test_generation import MAX_NEW_TOKENS, STOP, TOKENIZER, decode_greedily
from tests.core.modeling.test_model_runner import assert_reference_probs, make_queries
from tests.fakes import RUBRICS, make_item
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows
from tests.tiny_models import save_tiny_model

CPU = torch.device("cpu")
CORRECT = {"correct": RUBRICS["correct"]}
TEST_ROWS = make_golden_rows(2, first_group=500)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def base(family, tmp_path_factory):
    return save_family_model(tmp_path_factory.mktemp("base"), family)


def fit_and_export(base, directory, method):
    config = FAST_FIT_CONFIG | {"method": method, "distractions": 0}
    fit(make_golden_rows(12), CORRECT, directory / "judge", base=base, config=config, folds=0)
    return export(directory / "judge", directory / "merged", precision="float32")


def get_pass_probs(spec, **options):
    with Judge.load(spec, precision="float32", **options) as judge:
        return [verdict.probs["pass"] for verdict in judge.run(TEST_ROWS)]


def test_the_prompt_follows_the_chat_format(family, base):
    weights, chat = Weights.resolve(str(base)), family.chat
    renderer = Renderer.for_model(weights, PromptTemplate.for_tuning(), CORRECT.values())
    (query,) = renderer.build_queries([make_item(response="good")])
    text = renderer.tokenizer.decode(query.tokens).rstrip()
    assert text.endswith(f"good{chat.suffix}Verdict:")
    end_of_turn = renderer.tokenizer.decode(renderer.end_of_turn_id)
    assert end_of_turn == (chat.end_of_turn or renderer.tokenizer.eos_token)


def test_scores_and_feedback_equal_unbatched_passes(family, base):
    weights = Weights.resolve(str(base))
    reference, model = (load_base_model(weights, "float32", CPU) for _ in range(2))
    runner, queries = ModelRunner(model, batch_tokens=64), make_queries()[:3]
    assert runner.uses_trees == (family.model_type != "qwen3_5")
    assert_reference_probs(runner, reference, queries)
    requests = [GenerationRequest(query.tokens, MAX_NEW_TOKENS) for query in queries[:2]]
    expected = [decode_greedily(reference, request.tokens) for request in requests]
    assert generate_texts(runner, TOKENIZER, requests, STOP) == expected


@pytest.mark.parametrize("method", ["gradient", "solve"])
def test_an_export_gives_the_verdicts_of_the_fit(family, base, tmp_path, method):
    merged = fit_and_export(base, tmp_path, method)
    expected = get_pass_probs(tmp_path / "judge")
    assert len(set(expected)) > 1
    assert get_pass_probs(merged) == pytest.approx(expected, abs=1e-3)
    config = json.loads((merged / "config.json").read_text())
    assert "quantization_config" not in config
    assert (merged / "processor_config.json").exists() == ("vision_config" in config)


def test_an_unmergeable_quantization_is_refused_before_loading(tmp_path):
    quantize_checkpoint(save_tiny_model(tmp_path), "gptq")
    with pytest.raises(InputError, match="quantized with gptq"):
        validate_base_model(Weights.resolve(str(tmp_path)))
