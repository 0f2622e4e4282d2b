"""Checkpoint resumption, distributed training and QLoRA."""

import random
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from judge_core.errors import InputError
from judge_core.manifest import JudgeManifest
from judge_serve import Judge
from judge_train import fit
from judge_train.gradient import trainer
from tests.fakes import RUBRICS
from tests.golden_sets import FAST_FIT_CONFIG, make_golden_rows, write_fit_inputs
from tests.tiny_models import save_solvable_model

ROWS = make_golden_rows(24, ["correct", "better"], feedback=True)
CONFIG = FAST_FIT_CONFIG | {"epochs": 2, "learning_rate": 0.002, "batch_tokens": 256}

TORCHRUN_ARGUMENTS = (
    "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
)
TWO_RANK_COMMAND = [sys.executable, *TORCHRUN_ARGUMENTS.split(), "-m", "judge_cli"]


def predict_probs(directory):
    with Judge.load(directory, precision="float32") as judge:
        verdicts = judge.run(make_golden_rows(5, ["correct", "better"], first_group=500))
    return [p for verdict in verdicts for p in verdict.probs.values()]


def assert_same_judge(directory, expected_directory):
    assert predict_probs(directory) == pytest.approx(predict_probs(expected_directory), abs=2e-3)
    actual, expected = (
        load_file(f / "adapter_model.safetensors") for f in (directory, expected_directory)
    )
    assert any(
        name.endswith("lora_B.weight") and actual[name].abs().max() > 1e-3 for name in actual
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def reference_judge(tmp_path_factory, tiny_base):
    return fit(
        ROWS, RUBRICS, tmp_path_factory.mktemp("reference"), base=tiny_base, config=CONFIG
    ).output_directory


def test_fit_interrupted_at_random_steps_resumes(tmp_path, tiny_base, reference_judge, monkeypatch):
    rng, step, completed_steps = random.Random(1), trainer.Trainer.train_step, []

    def train_step_with_interrupts(self, *arguments):
        step(self, *arguments)
        completed_steps.append(self.state.step)
        if rng.random() < 0.25:
            raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer.Trainer, "train_step", train_step_with_interrupts)
    interrupt_count = 0
    while not (tmp_path / "judge.json").exists():
        try:
            fit(ROWS, RUBRICS, tmp_path, base=tiny_base, config=CONFIG)
        except KeyboardInterrupt:
            interrupt_count += 1
    assert interrupt_count >= 2
    assert len(completed_steps) == max(completed_steps) + interrupt_count
    assert_same_judge(tmp_path, reference_judge)


def test_a_killed_fit_resumes(cli, tmp_path, tiny_base, reference_judge):
    arguments = [*write_fit_inputs(tmp_path, tiny_base, ROWS, **CONFIG), "--out", tmp_path / "out"]
    process = subprocess.Popen([sys.executable, "-m", "judge_cli", *arguments])
    while process.poll() is None and not list(tmp_path.rglob("checkpoint.safetensors")):
        time.sleep(0.005)
    process.kill()
    process.wait()
    with pytest.raises(InputError, match="unfinished fit with other data"):
        fit(ROWS[3:], RUBRICS, tmp_path / "out", base=tiny_base, config=CONFIG)
    assert "Resuming at step" in cli(*arguments).err
    assert_same_judge(tmp_path / "out", reference_judge)


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_two_ranks_match_one_rank(tmp_path, tiny_base, reference_judge, sharding):
    arguments = write_fit_inputs(tmp_path, tiny_base, ROWS, **CONFIG, sharding=sharding)
    subprocess.run(
        [*TWO_RANK_COMMAND, *arguments, "--out", tmp_path / "out"], check=True, timeout=600
    )
    assert_same_judge(tmp_path / "out", reference_judge)


def test_main_rank_runs_the_closed_form_fit(tmp_path):
    base = save_solvable_model(tmp_path / "base")
    arguments = write_fit_inputs(
        tmp_path, base, make_golden_rows(), method="both", learning_rate=1e-6
    )
    subprocess.run(
        [*TWO_RANK_COMMAND, *arguments, "--out", tmp_path / "out"], check=True, timeout=600
    )
    assert JudgeManifest.load(tmp_path / "out").training["kept"] == "solve"


def test_qlora_trains_after_an_evaluation(tmp_path, tiny_base):
    config = FAST_FIT_CONFIG | {"epochs": 8, "quantize": True, "precision": "auto"}
    fit(make_golden_rows(), RUBRICS, tmp_path, base=tiny_base, config=config)
    assert JudgeManifest.load(tmp_path).metrics["correct"]["accuracy"]["value"] >= 0.9
    adapter = load_file(tmp_path / "adapter_model.safetensors")
    assert all(weight.any() for weight in adapter.values())
