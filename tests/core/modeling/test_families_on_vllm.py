"""Real vLLM serves the export of a truncated judge of each family as Transformers does."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from judge_serve import Judge
from judge_serve.engines.local.vllm_process import build_vllm_environment
from tests.core.modeling.families import FAMILIES, save_family_model
from tests.core.modeling.test_families import fit_and_export
from tests.fakes import make_item

pytestmark = pytest.mark.real
ITEMS = [make_item(response=response) for response in ("answer 1 good", "answer 2 bad")]
# The CPU build has linear attention only in bfloat16.
BFLOAT16_FAMILIES = {"qwen3_5"}


@pytest.fixture(scope="module")
def results_by_family(request, vllm_command, tmp_path_factory):
    """By selected family, Transformers' probabilities, and vLLM's log-probabilities or error."""
    directory, cases, expected = tmp_path_factory.mktemp("families"), {}, {}
    tests = [test for test in request.session.items if test.module is request.module]
    for name in [test.callspec.params["name"] for test in tests]:
        base = save_family_model(directory / name / "base", FAMILIES[name])
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JUDGESMITH_CACHE", str(directory / "cache"))
            patch.setattr("judge_train.closed_form.head.MIN_POOLING_GAIN", 1)  # Never pool.
            merged = fit_and_export(base, directory / name, "solve")
        with Judge.load(merged, engine="transformers", precision="float32") as judge:
            judge.start()
            engine = judge.local_engine
            queries = engine.renderer.build_queries(ITEMS)
            expected[name] = engine.backend.compute_label_probs(engine.weights, queries)
        prompts = [query.tokens for query in queries]
        cases[name] = {"model": str(merged), "prompts": prompts, "label_ids": queries[0].label_ids}
        cases[name]["dtype"] = "bfloat16" if name in BFLOAT16_FAMILIES else "float32"
    paths = directory / "cases.json", directory / "results.json"
    paths[0].write_text(json.dumps(cases))
    bin_directory = Path(vllm_command).parent
    subprocess.run(
        [bin_directory / "python", Path(__file__).with_name("vllm_scorer.py"), *paths],
        env=build_vllm_environment(bin_directory) | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        check=True,
        timeout=1800,
    )
    return {name: (expected[name], row) for name, row in json.loads(paths[1].read_text()).items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_vllm_gives_the_probabilities_of_transformers(results_by_family, name):
    expected, logprobs = results_by_family[name]
    assert isinstance(logprobs, list), logprobs
    # Unlike probabilities, log-odds show an error where a verdict is nearly certain.
    tolerance = 1.0 if name in BFLOAT16_FAMILIES else 0.01
    assert np.diff(logprobs) == pytest.approx(np.diff(np.log(expected)), abs=tolerance)
