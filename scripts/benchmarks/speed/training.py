"""Gradient training, compared with TRL's SFTTrainer with LoRA."""

import tempfile

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import PrinterCallback

from judge_core.modeling.device import get_default_device
from judge_core.modeling.loader import load_base_model
from judge_core.modeling.model_runner import ModelRunner
from judge_train.calibration import compute_calibrated_loss, fit_calibrations
from judge_train.config import FitConfig
from judge_train.data.tokenization import TokenizedDataset
from judge_train.gradient.distributed import create_accelerator
from judge_train.gradient.sampler import get_lr_multiplier, plan_steps
from judge_train.gradient.trainer import Trainer
from scripts.benchmarks.speed.measurement import (
    measure_time,
    print_row,
    run_baseline,
    run_in_subprocess,
)

TRL_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
TRL_LEARNING_RATE = 4e-4


def build_trainer(weights, workload, config, renderer=None):
    """Return a `Trainer` on `workload`, and a function that trains it for `config.epochs`."""
    dataset = TokenizedDataset(workload.examples, renderer or workload.build_renderer(weights), 0)
    with tempfile.TemporaryDirectory() as directory:
        trainer = Trainer(weights, config, create_accelerator(config, directory), dataset)
    steps = plan_steps(workload.examples, config, get_default_device().type == "cpu")

    def run_steps():
        for step, row_indices in enumerate(steps):
            learning_rate = trainer.learning_rate * get_lr_multiplier(step, len(steps))
            trainer.train_step(dataset.get_samples(row_indices), learning_rate)

    return trainer, run_steps


def train_judgesmith(weights, workload, validation=None):
    """Return the seconds of an epoch, and the `evaluate_probs` on `validation`."""
    trainer, run_steps = build_trainer(weights, workload, FitConfig(epochs=1))
    seconds, _ = measure_time(run_steps)
    renderer = workload.build_renderer(weights)
    return seconds, validation and _evaluate_runner(trainer.model_runner, renderer, validation)


def train_trl(weights, workload, validation=None, settings=None):
    """Train on the label token. TRL has no pointwise pair loss, so pairs appear in both orders.

    `settings` override those of `SFTConfig`. On a GPU, an untimed epoch compiles the kernels.
    """
    from trl import SFTConfig, SFTTrainer

    renderer = workload.build_renderer(weights, pairs_alone=False)
    dataset = TokenizedDataset(workload.examples, renderer, 0)
    sequences = [
        [*sample.query.tokens, sample.query.label_ids[np.argmax(sample.target)]]
        for sample in dataset.get_samples(range(len(workload.examples)))
    ]
    masks = [[0] * (len(sequence) - 1) + [1] for sequence in sequences]
    model = load_base_model(weights, "auto", get_default_device(), allow_upcast=False)
    mean_length = np.mean([len(sequence) for sequence in sequences])
    # Both trainers take steps of the same size, in which a pair counts once.
    rows_per_step = FitConfig().rows_per_step * len(sequences) // len(workload.examples)
    batch_size = max(
        1, min(rows_per_step, round(TRL_BATCH_TOKENS[model.device.type] / mean_length))
    )
    with tempfile.TemporaryDirectory() as directory:
        defaults = {
            "num_train_epochs": 1,
            "learning_rate": TRL_LEARNING_RATE,
            "warmup_steps": 0.06,
            "per_device_train_batch_size": batch_size,
            "gradient_accumulation_steps": max(1, round(rows_per_step / batch_size)),
            "train_sampling_strategy": "group_by_length",
            "completion_only_loss": True,
            "activation_checkpointing": False,
            "max_length": None,
            "bf16": model.dtype == torch.bfloat16,
            "use_cpu": model.device.type == "cpu",
            "save_strategy": "no",
            "logging_strategy": "no",
            "disable_tqdm": True,
        }
        if settings and settings.get("packing"):
            defaults |= {
                "per_device_train_batch_size": 1,
                "max_length": max(*map(len, sequences), round(batch_size * mean_length)),
                "train_sampling_strategy": "random",
            }
        config = SFTConfig(directory, **defaults | (settings or {}))
        trainer = SFTTrainer(
            model,
            config,
            train_dataset=Dataset.from_dict({"input_ids": sequences, "completion_mask": masks}),
            processing_class=renderer.tokenizer,
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
        )
        trainer.pop_callback(PrinterCallback)
        if model.device.type == "cuda":
            trainer.train()
        seconds, _ = measure_time(trainer.train)
    if not validation:
        return seconds, None
    # TRL has patched the trained model's forward.
    tensors = trainer.model.merge_and_unload().state_dict()
    tuned = load_base_model(weights, "auto", get_default_device(), allow_upcast=False)
    tuned.load_state_dict(tensors, assign=True)
    return seconds, _evaluate_runner(ModelRunner(tuned), renderer, validation)


def compare_epoch(weights, workload):
    """Print the time and the peak memory of an epoch on `workload`."""
    (baseline_seconds, _), baseline_memory = run_baseline(train_trl, weights, workload)
    (seconds, _), memory = run_in_subprocess(train_judgesmith, weights, workload)
    note = f"{memory:.1f} GB against {baseline_memory:.1f}"
    print_row("A gradient epoch", workload.title, "TRL", seconds, baseline_seconds, note)


def evaluate_probs(examples, probs):
    """Return the loss and the accuracy of `probs`, after calibration on the same `examples`."""
    calibrations = fit_calibrations(examples, probs)
    hits = []
    for row, row_probs in zip(examples, probs, strict=True):
        calibrated = calibrations[row.item.rubric.name].calibrate_probs(row.item, row_probs)
        hits.append(row.target_probs[np.argmax(calibrated)])
    return compute_calibrated_loss(examples, probs), np.mean(hits)


def _evaluate_runner(runner, renderer, validation):
    runner.forward_pass.module.eval()
    probs = runner.compute_label_probs(renderer.build_queries(validation.items))
    return evaluate_probs(validation.examples, probs)
