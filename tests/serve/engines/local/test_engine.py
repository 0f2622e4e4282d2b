"""Thread safety and identity of the local engine."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model

from judge_core.manifest import JudgeManifest
from judge_core.modeling import hardware
from judge_core.modeling.weights import Weights
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.calibration import Calibration
from judge_serve.engines.base import EngineRequest
from judge_serve.engines.local import engine as engine_module
from judge_serve.engines.local.calibration_check import check_calibrated_model
from judge_serve.engines.local.engine import LocalEngine
from judge_serve.engines.local.identity import list_v1_identities
from judge_serve.engines.local.sharing import share_backends
from judge_serve.judges.local import load_fitted_judge
from judge_serve.options import JudgeOptions
from tests.fakes import RUBRICS, make_item
from tests.tiny_models import build_tiny_model


def build_engine(model, **options):
    weights = model if isinstance(model, Weights) else Weights.resolve(str(model))
    return LocalEngine(weights, PromptTemplate(), RUBRICS, JudgeOptions(**options))


def set_bfloat16_support(monkeypatch, is_supported):
    monkeypatch.setattr(hardware, "_supports_bfloat16", lambda: is_supported)


@pytest.mark.parametrize("is_shared", [False, True])
def test_concurrent_requests_give_the_serial_outputs(tiny_base, tmp_path, is_shared):
    base = Weights.resolve(str(tiny_base))
    all_weights = [base]
    for seed in (1, 2):
        config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
        get_peft_model(build_tiny_model(seed=seed), config).save_pretrained(tmp_path / str(seed))
        all_weights.append(base.with_adapter(tmp_path / str(seed)))
    engines = [build_engine(w, precision="float32", feedback_tokens=3) for w in all_weights]
    share_backends(engines if is_shared else [])
    calls = [
        (engine, [EngineRequest(make_item(response="good " * count), count % 2 == 0, sample=count)])
        for count in range(1, 5)
        for engine in engines
    ]
    with ThreadPoolExecutor(4) as pool:  # The first calls also race to load the model.
        outputs = list(pool.map(lambda call: call[0].infer(call[1]), calls))
    assert outputs == [engine.infer(requests) for engine, requests in calls]
    assert len({tuple(output.probs) for (output,) in outputs}) == len(calls)
    assert len({engine.backend for engine in engines}) == (1 if is_shared else 3)
    assert torch.get_default_dtype() == torch.float32

    engines[1].close()
    assert engines[0].infer(calls[0][1]) == outputs[0]


def test_chunks_that_overlap_on_a_gpu_give_the_outputs_in_order(tiny_base, monkeypatch):
    engine = build_engine(tiny_base, precision="float32", engine="transformers")
    requests = [EngineRequest(make_item(response="good " * count)) for count in range(1, 9)]
    expected = [output.probs for output in engine.infer(requests)]
    assert len({round(probs[0], 5) for probs in expected}) == len(requests)

    chunk_sizes, infer_chunk = [], engine._infer_chunk
    monkeypatch.setattr(engine_module, "CHUNK_SIZE", 3)
    monkeypatch.setattr(engine_module, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(
        engine, "_infer_chunk", lambda chunk: chunk_sizes.append(len(chunk)) or infer_chunk(chunk)
    )
    actual = [output.probs for output in engine.infer(requests)]
    assert sorted(chunk_sizes) == [2, 3, 3]
    assert actual == [pytest.approx(probs, abs=1e-6) for probs in expected]


def test_the_identity_has_the_resolved_precision(tiny_base, monkeypatch):
    for precision in ("bfloat16", "float32"):
        set_bfloat16_support(monkeypatch, precision == "bfloat16")
        identity = build_engine(tiny_base).identity
        assert identity["precision"] == precision
        assert identity == build_engine(tiny_base, precision=precision).identity


def test_the_identity_changes_with_weights_of_the_same_size_and_time(tiny_base, tmp_path):
    directory = shutil.copytree(tiny_base, tmp_path / "base")
    original = build_engine(directory).identity
    path = directory / "model.safetensors"
    stat = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    changed = build_engine(directory).identity
    assert {key for key in original if original[key] != changed[key]} == {"base_hash"}


def test_the_identity_has_only_vllm_options_that_can_change_a_verdict(tiny_base, monkeypatch):
    monkeypatch.setenv("JUDGESMITH_VLLM", "true")

    def get_identity(*arguments, **options):
        return build_engine(tiny_base, engine="vllm", vllm_args=arguments, **options).identity

    default, quantized = get_identity(), get_identity("--quantization=fp8")
    assert default == get_identity("-tp", "2", "--max_num_seqs=8", "--api-key", "secret")
    assert default != quantized == get_identity("--quantization", "fp8")
    assert default != get_identity(vllm_lora=True)
    attached = get_identity(vllm_url="http://user:secret@127.0.0.1:1/v1")
    assert attached != get_identity(vllm_url="http://127.0.0.1:2")
    assert "secret" not in str(attached)


def test_a_format_1_identity_matches_only_the_same_settings(tiny_base, monkeypatch):
    set_bfloat16_support(monkeypatch, False)
    identity = build_engine(tiny_base).identity
    stored = {key: value for key, value in identity.items() if key != "base_hash"}
    stored_auto = stored | {"precision": "auto"}
    assert list_v1_identities(identity) == [stored_auto, stored]
    assert {"first": stored_auto} in list_v1_identities({"first": identity})
    assert stored_auto not in list_v1_identities(identity | {"precision": "bfloat16"})
    assert stored_auto not in list_v1_identities(identity | {"vllm_args": {"-q": "fp8"}})
    assert list_v1_identities({"kind": "api"}) == []


def build_manifest(weights, **fields):
    defaults = {
        "base": weights.base,
        "base_hash": weights.hash_base_checkpoint(),
        "adapter_hash": "0",
        "precision": "float32",
        "rubrics": RUBRICS,
        "template": PromptTemplate(),
        "max_tokens": 700,
        "calibration": {"correct": Calibration(slope=2, bias=[0, 0], rows=10)},
    }
    return JudgeManifest(**defaults | fields)


@pytest.mark.parametrize(
    ("fields", "is_calibrated", "warning"),
    [
        ({}, True, ""),
        ({"base_hash": None, "precision": None}, True, ""),
        ({"precision": "bfloat16"}, True, "calibrated in bfloat16 and runs in float32"),
        ({"base_hash": "other"}, False, "have changed since the fit"),
    ],
)
def test_a_change_since_calibration_is_reported(tiny_base, caplog, fields, is_calibrated, warning):
    weights, options = Weights.resolve(str(tiny_base)), JudgeOptions(precision="float32")
    judge = load_fitted_judge(weights, build_manifest(weights, **fields), {}, options)
    assert judge.judge_batch([make_item()])[0].calibrated is is_calibrated
    assert warning in caplog.text
    assert ("calibrated" in caplog.text) == bool(warning)


def test_vllm_quantization_invalidates_the_calibration(tiny_base, monkeypatch):
    monkeypatch.setenv("JUDGESMITH_VLLM", "true")
    for flag, is_valid in [("--quantization=fp8", False), ("--kv-cache-dtype=auto", True)]:
        engine = build_engine(tiny_base, vllm_args=[flag])
        assert check_calibrated_model(build_manifest(engine.weights), engine) is is_valid


@pytest.mark.parametrize(("policy", "expected"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_openmp_threads_sleep_unless_the_user_chose_a_policy(
    tiny_base, monkeypatch, policy, expected
):
    monkeypatch.setattr(os, "environ", {"OMP_WAIT_POLICY": policy} if policy else {})
    build_engine(tiny_base)
    assert os.environ["OMP_WAIT_POLICY"] == expected
