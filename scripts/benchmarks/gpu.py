"""Check and time the CUDA paths on a model of Qwen3-4B's shape, with random weights.

    python -m scripts.benchmarks.gpu [PART...] [--tiny]

It needs no network, 10 GB of disk and an 80 GB GPU. TRL's rows need `trl`, and `liger-kernel` for
their fastest setting. --tiny uses a tiny model and a few rows, to try the script on any machine.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch
from numpy.linalg import norm
from transformers import AutoConfig, AutoModelForCausalLM

from judge_cli.console import log_to_stderr
from judge_core.modeling import autotuner, batch_executor
from judge_core.modeling.device import get_default_device, release_memory
from judge_core.modeling.loader import load_base_model
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.weights import Weights
from judge_train import fit
from judge_train.config import FitConfig
from judge_train.gradient.model import add_adapter
from judge_train.gradient.sampler import plan_steps
from scripts.benchmarks.speed import judging, serving, training
from scripts.benchmarks.speed.fitting import use_empty_cache
from scripts.benchmarks.speed.measurement import (
    TABLE_HEADER,
    measure_time,
    print_row,
    run_in_subprocess,
)
from scripts.benchmarks.speed.workloads import build_synthetic_workload
from tests.tiny_models import SIZES, build_tiny_tokenizer

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 32_768,
}
TINY = SIZES | {"vocab_size": 640, "max_position_embeddings": 8192}
# The limit on the error of prefix trees in bfloat16, as a multiple of that of padded batches.
MAX_ERROR_RATIO = 2
FEEDBACK_ROWS = 8
PARTS = ("check", "end-to-end", "judging", "training")


def save_random_model(sizes, directory):
    config = AutoConfig.for_model("qwen3", tie_word_embeddings=True, eos_token_id=1, **sizes)
    torch.manual_seed(0)
    with get_default_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    build_tiny_tokenizer().save_pretrained(directory)


def compute_logits_and_gradients(weights, queries, precision, path):
    """Accumulate gradients over several batches. `path` is padded, trees or optimized."""
    model = load_base_model(weights, precision, get_default_device())
    runner = ModelRunner(model, batch_tokens=512)
    if not runner.uses_trees:
        sys.exit("FAILED: prefix trees did not pass the runner's check.")
    if path == "padded":
        runner.disable_prefix_trees()
        model.activation_checkpointing_enable()
    add_adapter(model, weights, FitConfig()).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # At its initial 0, no gradient reaches lora_A.
            torch.nn.init.normal_(parameter, std=1e-3)
    if path == "optimized":
        autotuner.MIN_SPEEDUP = 0
        remove_autotune_delays()
        runner.executor.enable_autotuning(for_training=True)
    logits = torch.empty(len(queries), 2)
    for batch in runner.build_independent_batches([[query] for query in queries]):
        batch_logits = runner.forward_batch(batch).label_logits
        (batch_logits[:, 0] - batch_logits[:, 1]).sum().backward()
        logits[batch.query_indices] = batch_logits.detach().cpu()
    for name, outcome in runner.executor.autotuner.outcomes.items():
        print(f"In the check, {name} is {outcome}.")
    gradients = [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    return logits.numpy(), torch.cat(gradients).cpu().numpy()


def remove_autotune_delays():
    batch_executor.AUTOTUNE_DELAYS.update(dict.fromkeys(batch_executor.AUTOTUNE_DELAYS, 0))


def check_numerical_error(weights, workload):
    """Compare each path in bfloat16 with padded batches in float32."""
    queries = workload.build_renderer(weights).build_queries(workload.items)
    reference = compute_logits_and_gradients(weights, queries, "float32", "padded")
    errors = {}
    for path in ("padded", "trees", "optimized"):
        release_memory()
        results = compute_logits_and_gradients(weights, queries, "bfloat16", path)
        errors[path] = [norm(a - b) / norm(b) for a, b in zip(results, reference, strict=True)]
        print("Error of bfloat16, {}: logits {:.2%}, gradients {:.2%}".format(path, *errors[path]))
        pairs = zip(errors[path], errors["padded"], strict=True)
        if not all(error <= MAX_ERROR_RATIO * padded_error for error, padded_error in pairs):
            sys.exit(f"FAILED: the path {path!r} gives different results.")


def run_end_to_end(weights, workload):
    """Run a default fit and then `run` with feedback, as `judge fit` and `judge run` do."""
    rows = [example.to_row() for example in workload.examples]
    with use_empty_cache() as directory, log_to_stderr():
        out, verdicts_path = directory / "judge", directory / "verdicts.jsonl"
        fit_seconds, result = measure_time(
            lambda: fit(rows, workload.rubrics, out, base=weights.base)
        )
        items_path = directory / "items.jsonl"
        items_path.write_text("".join(json.dumps(row) + "\n" for row in rows[:FEEDBACK_ROWS]))
        arguments = ["run", out, items_path, "--out", verdicts_path, "--feedback", "after"]
        command = [sys.executable, "-m", "judge_cli", *arguments]
        run_seconds, _ = measure_time(lambda: subprocess.run(command, check=True))
        verdicts = list(map(json.loads, verdicts_path.read_bytes().splitlines()))
    if sum(verdict.get("label") is not None for verdict in verdicts) != FEEDBACK_ROWS:
        sys.exit(f"FAILED: the run's verdicts are {verdicts}.")
    if result.manifest.writes_feedback and not all("feedback" in verdict for verdict in verdicts):
        sys.exit("FAILED: a verdict has no feedback.")
    method = result.manifest.training["plan"]["method"]
    print(f"A fit of {workload.title} with method={method} took {fit_seconds:.0f} s.")
    print(f"A run of {FEEDBACK_ROWS} rows with feedback took {run_seconds:.0f} s.", flush=True)


def describe_utilization(model, token_count, pass_count, seconds):
    """Compare the rate of the weight products of `token_count` tokens with the device's peak."""
    flops = (
        2 * pass_count * token_count * model.get_decoder().num_parameters(exclude_embeddings=True)
    )
    peak_flops = judging.measure_peak_flops(model.dtype, model.device)
    return f"{flops / seconds / peak_flops:.0%} of {peak_flops / 1e12:,.1f} TFLOP/s"


def time_training(weights, workload):
    """Return the seconds of an epoch after the autotuner's trials, and a note."""
    remove_autotune_delays()
    config = FitConfig(epochs=1)
    trainer, run_steps = training.build_trainer(weights, workload, config)
    with log_to_stderr():
        first_seconds, _ = measure_time(run_steps)
    seconds, _ = measure_time(run_steps)
    token_count = sum(
        judging.count_computed_tokens([s.query for s in trainer.train_dataset.get_samples(step)])
        for step in plan_steps(workload.examples, config, on_cpu=False)
    )
    # Frozen weights need a forward pass and one backward pass, for the activations.
    note = describe_utilization(trainer.model_runner.model, token_count, 2, seconds)
    return seconds, f"{note}; the first epoch, with the trials, took {first_seconds:.0f} s"


def compare_training(weights, workload):
    variants = {"TRL": {}, "TRL, packed": {"packing": True}}
    if torch.cuda.is_available() and find_spec("liger_kernel"):
        variants["TRL, packed, Liger"] = {"packing": True, "use_liger_kernel": True}
    timings = {}
    for name, settings in variants.items():
        try:
            (timings[name], _), _ = run_in_subprocess(
                training.train_trl, weights, workload, None, settings
            )
        except Exception as error:
            print(f"{name} failed: {error!r}", file=sys.stderr)
    name = min(timings, key=timings.get)
    truncated = serving.truncate_weights(weights)
    for depth, trained in (("all", weights), (truncated.layer_count, truncated)):
        (seconds, note), _ = run_in_subprocess(time_training, trained, workload)
        print_row(f"An epoch, {depth} layers", workload.title, name, seconds, timings[name], note)


def time_judging(weights, workloads):
    """Return the seconds of each workload after the autotuner's trials, with a note."""
    remove_autotune_delays()
    runner = ModelRunner(load_base_model(weights, "auto", get_default_device()))
    runner.executor.enable_autotuning(for_training=False)
    results = []
    for workload in workloads:
        queries = judging.build_unique_queries(workload.build_renderer(weights), workload.items)
        with log_to_stderr():
            runner.compute_label_probs(queries)
        seconds, _ = measure_time(partial(runner.compute_label_probs, queries))
        token_count = judging.count_computed_tokens(queries)
        results.append((seconds, describe_utilization(runner.model, token_count, 1, seconds)))
    return results


def compare_judging(weights, workloads):
    truncated = serving.truncate_weights(weights)
    timings, _ = run_in_subprocess(judging.time_sorted_batches, weights, workloads)
    results, _ = run_in_subprocess(time_judging, truncated, workloads)
    task = f"Verdicts, {truncated.layer_count} layers"
    for workload, baseline_seconds, (seconds, note) in zip(
        workloads, timings, results, strict=True
    ):
        print_row(task, workload.title, "Sorted batches", seconds, baseline_seconds, note)


def main(parts, is_tiny):
    if not (is_tiny or torch.cuda.is_available()):
        sys.exit("No CUDA GPU was found. --tiny tries the script without one.")
    scale = 1 if is_tiny else 16
    workloads = [
        build_synthetic_workload("short answers", 8 * scale, 20, 5, 40),
        build_synthetic_workload("summaries, 4 rubrics", max(1, scale // 4), 500, 16, 70, 4),
        build_synthetic_workload("with no shared input", 8 * scale, 100, 1, 150),
        build_synthetic_workload("of 4,000 tokens", scale, 2000, 1, 2000),
    ]
    with tempfile.TemporaryDirectory() as directory:
        run_in_subprocess(save_random_model, TINY if is_tiny else QWEN3_4B, directory)
        weights = Weights.resolve(directory)
        if "check" in parts:
            run_in_subprocess(
                check_numerical_error, weights, build_synthetic_workload("", 3, 150, 3, 60, 2)
            )
        if "end-to-end" in parts:
            golden = build_synthetic_workload("short answers", 16, 20, 4, 40)
            run_in_subprocess(run_end_to_end, weights, golden)
        print(TABLE_HEADER, flush=True)
        if "judging" in parts:
            compare_judging(weights, workloads)
        if "training" in parts:
            compare_training(weights, replace(workloads[0], examples=workloads[0].examples[:200]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS)
    parser.add_argument("--tiny", action="store_true")
    arguments = parser.parse_args()
    main(arguments.parts or PARTS, arguments.tiny)
