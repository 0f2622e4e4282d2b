"""The training loop.

It uses accelerate directly because a step is a variable number of prefix trees, which the
Transformers `Trainer` cannot express.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from judge_core.errors import EngineError, InputError
from judge_core.formatting import format_count
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import CUDA_GRAPHS
from judge_core.modeling.weights import Weights
from judge_core.progress import track_progress
from judge_train.config import FitConfig
from judge_train.data.tokenization import TokenizedDataset, TrainingSample
from judge_train.gradient.checkpoint import TrainingState
from judge_train.gradient.distributed import gather_to_cpu, iter_rank_batches, wrap_model
from judge_train.gradient.evaluation import compute_validation_loss
from judge_train.gradient.loss import compute_total_loss
from judge_train.gradient.memory import estimate_memory
from judge_train.gradient.model import add_adapter, build_frozen_masks, load_trainable_base
from judge_train.gradient.muon import Muon
from judge_train.gradient.sampler import (
    get_default_learning_rate,
    get_evaluation_steps,
    get_lr_multiplier,
    plan_steps,
)

logger = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_SECONDS = 60
MAX_GRADIENT_NORM = 1.0


class Trainer:
    """Trains a LoRA adapter on one or more processes.

    Args:
        weights: The base model, and optionally an adapter to continue training.
        config: The fit's settings.
        accelerator: Supplies the device, the process group and the trackers.
        train_dataset: The training split.
        solved_ranks: The number of leading ranks of `weights.adapter` to freeze.
    """

    def __init__(
        self,
        weights: Weights,
        config: FitConfig,
        accelerator: Accelerator,
        train_dataset: TokenizedDataset,
        solved_ranks: int = 0,
    ) -> None:
        self.config, self.accelerator, self.train_dataset = config, accelerator, train_dataset
        self._on_cpu = accelerator.device.type == "cpu"
        batch_tokens = config.batch_tokens or (2048 if self._on_cpu else 4096)
        use_checkpointing, can_hold_graphs = self._plan_memory(weights, batch_tokens)
        base_model = load_trainable_base(weights, config, accelerator.device)
        self.model_runner = ModelRunner(base_model, batch_tokens)
        if use_checkpointing:
            base_model.activation_checkpointing_enable()
        self.model = add_adapter(base_model, weights, config)
        self.model_runner.forward_pass.module = wrap_model(self.model_runner, accelerator, config)
        # A trial's extra passes would leave the ranks' collective operations unmatched.
        self._should_autotune = config.autotune and accelerator.num_processes == 1
        self._excluded_optimizations = [] if can_hold_graphs else [CUDA_GRAPHS]

        hidden_size = base_model.config.get_text_config().hidden_size
        self.learning_rate = config.learning_rate or get_default_learning_rate(hidden_size)
        parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        frozen_masks = build_frozen_masks(parameters, solved_ranks)
        optimizer = Muon(parameters.values(), self.learning_rate, frozen_masks)
        self.state = TrainingState(parameters, optimizer)

    def train(self, validation_dataset: TokenizedDataset, checkpoint_path: Path) -> None:
        """Train, and leave the parameters with the lowest loss on `validation_dataset` loaded.

        Training resumes from `checkpoint_path` if that file exists, and saves to it periodically.
        """
        state, is_main_process = self.state, self.accelerator.is_main_process
        steps = plan_steps(self.train_dataset.examples, self.config, self._on_cpu)
        if checkpoint_path.exists():
            state.load(checkpoint_path)
            self._log_message(f"Resuming at step {state.step} of {len(steps)}.")
        else:
            self._evaluate(validation_dataset)
        duration = format_count(len(steps), "step")
        self._log_message(f"Training for {duration}. If interrupted, the same command resumes.")
        if unused_count := len(self.train_dataset.examples) - len(set().union(*steps)):
            self._log_message(
                f"`epochs: {self.config.epochs}` skips {format_count(unused_count, 'row')}.",
                logging.WARNING,
            )

        evaluation_steps, last_save_time = get_evaluation_steps(steps), time.monotonic()
        progress = track_progress("Training", len(steps), state.step)
        with progress if is_main_process else nullcontext(lambda _: None) as advance_progress:
            while state.step < len(steps):
                start_time = time.monotonic()
                learning_rate = self.learning_rate * get_lr_multiplier(state.step, len(steps))
                self.train_step(self.train_dataset.get_samples(steps[state.step]), learning_rate)
                if state.step in evaluation_steps:
                    self._evaluate(validation_dataset)
                state.seconds += time.monotonic() - start_time
                # Saving is a collective operation, so all ranks use the main process's clock.
                is_save_due = time.monotonic() > last_save_time + CHECKPOINT_INTERVAL_SECONDS
                if broadcast_object_list([is_save_due])[0] or state.step in evaluation_steps:
                    state.save(checkpoint_path, is_main_process)
                    last_save_time = time.monotonic()
                advance_progress(1)
        state.set_parameters(state.best_parameters)
        self.model.eval()

    def train_step(self, samples: Sequence[TrainingSample], learning_rate: float) -> None:
        """Take one optimizer step at `learning_rate` on `samples`, sharded over the ranks."""
        state, runner, accelerator = self.state, self.model_runner, self.accelerator
        if not runner.model.training:
            runner.forward_pass.module.train()
        try:
            total_loss = self._accumulate_gradients(samples)
        except Exception as error:  # A backward pass can need a compilation of its own.
            if not runner.executor.autotuner.enabled:
                raise
            runner.executor.autotuner.disable_all(error)
            total_loss = self._accumulate_gradients(samples)
        gradient_norm = torch.nn.utils.clip_grad_norm_(
            state.parameters.values(),
            MAX_GRADIENT_NORM,
            foreach=None if runner.device.type == "mps" else True,
        )
        if not gather_to_cpu(gradient_norm).isfinite():
            raise EngineError(
                f"Training diverged at step {state.step}. Fit again with --overwrite and a "
                f"`learning_rate` below {self.learning_rate:.1e}, or with `precision: float32`."
            )
        for group in state.optimizer.param_groups:
            group["lr"] = learning_rate
        state.optimizer.step()
        state.step += 1
        state.losses.append(accelerator.reduce(total_loss, "mean").item())
        # Before the first step, half of a new adapter's gradients are 0 and would check nothing.
        if self._should_autotune:
            runner.executor.enable_autotuning(
                for_training=True, excluded=self._excluded_optimizations
            )
            self._should_autotune = False

    def _accumulate_gradients(self, samples: Sequence[TrainingSample]) -> torch.Tensor:
        """Set the parameters' gradients to those of `samples`, and return this rank's loss."""
        runner, accelerator = self.model_runner, self.accelerator
        self.state.optimizer.zero_grad(set_to_none=False)
        torch.manual_seed(self.config.seed + self.state.step)  # For a base model with dropout.
        # Gradients are averaged over ranks, and the loss is a mean over the step's examples.
        scale = accelerator.num_processes / len({sample.example_index for sample in samples})
        total_loss = torch.zeros((), device=runner.device)
        for batch in iter_rank_batches(runner, samples, accelerator):
            with (
                nullcontext() if batch.is_last else accelerator.no_sync(runner.forward_pass.module)
            ):
                loss = compute_total_loss(runner.forward_batch(batch.queries), batch.samples)
                loss = loss * (0.0 if batch.is_padding else scale)
                accelerator.backward(loss)
            total_loss += loss.detach()
        return total_loss

    def _plan_memory(self, weights: Weights, batch_tokens: int) -> tuple[bool, bool]:
        """Log the memory estimate.

        Returns:
            Whether to use activation checkpointing, and whether CUDA graphs have enough memory.
        """
        device, world_size = self.accelerator.device, self.accelerator.num_processes
        token_count = max(batch_tokens, self.train_dataset.max_sequence_length)
        has_critiques = self.config.learns_from_critiques(self.train_dataset.examples)
        critique_token_count = token_count // 2 if has_critiques else 0
        memory = estimate_memory(
            weights, self.config, token_count, critique_token_count, device, world_size
        )
        available = f"{memory.available_bytes / 1e9:.1f} GB"
        if device.type == "cuda" and memory.inference_bytes > memory.available_bytes:
            raise InputError(
                "Calibration loads the unquantized base model on one GPU, which needs "
                f"{memory.inference_bytes / 1e9:.1f} GB, but {available} are free. "
                "Choose a smaller --base, or set `precision: bfloat16`."
            )
        use_checkpointing = self.config.activation_checkpointing
        if use_checkpointing is None:
            use_checkpointing = memory.needs_checkpointing()
        required_bytes = memory.checkpointed_bytes if use_checkpointing else memory.training_bytes
        self._log_message(
            f"Training needs about {required_bytes / 1e9:.1f} GB of the {available} free on "
            f"{device.type}{', with activation checkpointing' if use_checkpointing else ''}."
        )
        # Graphs keep their activations in a memory pool that other passes cannot use.
        return (
            use_checkpointing,
            not use_checkpointing and 2 * required_bytes < memory.available_bytes,
        )

    def _evaluate(self, dataset: TokenizedDataset) -> None:
        """Append the loss on `dataset` to the curve, and copy the parameters if it is the best."""
        state = self.state
        validation_loss = compute_validation_loss(self.model_runner, dataset, self.accelerator)
        evaluation = {
            "step": state.step,
            "train_loss": fmean(state.losses) if state.losses else None,
            "held_out_loss": validation_loss,
        }
        state.curve.append(evaluation)
        state.losses = []
        if state.best_evaluation is evaluation:
            state.best_parameters = state.copy_parameters()
        metrics = {name: value for name, value in evaluation.items() if value is not None}
        self.accelerator.log(metrics, step=state.step)
        self._log_message(f"Step {state.step}: validation loss {validation_loss:.3f}")

    def _log_message(self, message: str, level: int = logging.INFO) -> None:
        if self.accelerator.is_main_process:
            logger.log(level, message)
