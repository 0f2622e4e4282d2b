"""Compare learning rates of LoRA on a band of middle layers with the closed-form fit.

    python -m scripts.benchmarks.learning_rates [FACTOR...] [--data DIR] [--base MODEL]

As in `method: both`, the steps train a truncated base under a frozen closed-form head. Each FACTOR
multiplies the default learning rate. Training and validation rows are other groups of `train`.
"""

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from judge_core.modeling.architecture import get_decoder_layers
from judge_core.modeling.batch_executor import BatchExecutor
from judge_core.modeling.weights import Weights
from judge_eval.metrics.bootstrap import ClusterBootstrap
from judge_train.calibration import compute_row_losses
from judge_train.closed_form.adapter import write_head_adapter
from judge_train.closed_form.features import extract_features, get_candidate_layers
from judge_train.closed_form.head import fit_verdict_head
from judge_train.config import FitConfig
from scripts.benchmarks.agreement import format_interval
from scripts.benchmarks.speed.training import build_trainer
from scripts.benchmarks.speed.workloads import sample_workloads


def cache_lower_layers(layer_count):
    """Return a patch under which each token passes the first `layer_count` layers only once."""
    run_batch, states = BatchExecutor.run_batch, {}

    def run_cached_batch(executor, compute, batch, kv_cache, prune=True):
        if not batch.tree:
            return run_batch(executor, compute, batch, kv_cache, prune)
        prefixes = {
            index: tuple(query.tokens[:length])
            for query, indices in zip(batch.queries, batch.token_indices, strict=True)
            for length, index in enumerate(indices.tolist(), 1)
            if index >= 0
        }
        keys = [prefixes[index] for index in range(len(prefixes))]
        layers = get_decoder_layers(executor._forward_pass.model)

        def store_states(_, arguments):
            states.update(zip(keys, arguments[0][0].detach(), strict=True))

        with ExitStack() as stack:
            # A later batch may read every layer's keys and values from `kv_cache`.
            if kv_cache is None and all(key in states for key in keys):
                hidden = torch.stack([states[key] for key in keys])[None]
                for layer in layers[:layer_count]:
                    stack.enter_context(mock.patch.object(layer, "forward", return_value=hidden))
            else:
                stack.enter_context(layers[layer_count].register_forward_pre_hook(store_states))
            return run_batch(executor, compute, batch, kv_cache, prune)

    return mock.patch.object(BatchExecutor, "run_batch", run_cached_batch)


@torch.no_grad()
def predict_probs(runner, queries):
    """Return the label probabilities of `queries`, from batches that need no KV cache."""
    runner.forward_pass.module.eval()
    probs = {}
    for batch in runner.build_independent_batches([[query] for query in queries]):
        rows = runner.forward_batch(batch).label_logits.softmax(-1).tolist()
        probs.update(zip(batch.query_indices, rows, strict=True))
    return [probs[index] for index in range(len(queries))]


def main(arguments, directory):
    train, validation = sample_workloads(
        arguments.data / "open-qa", arguments.rows, arguments.rows, max_characters=100
    )
    weights = Weights.resolve(arguments.base)
    renderer = train.build_renderer(weights)
    layer_count = get_candidate_layers(weights)[-1]
    if not 0 < arguments.layers <= layer_count:
        raise SystemExit(f"--layers must be from 1 to {layer_count}, got {arguments.layers}.")
    config = FitConfig(epochs=arguments.epochs, top_layers=arguments.layers)
    bootstrap, all_losses = ClusterBootstrap([item.group for item in validation.items]), []

    def print_row(name, probs):
        all_losses.append(losses := compute_row_losses(validation.examples, probs))
        difference = bootstrap.compute_interval(bootstrap.sample_mean(losses - all_losses[0]))
        interval = "" if difference.low is None else format_interval(difference.to_dict(), "+")
        print(f"| {name} | {losses.mean():.3f} | {interval} |", flush=True)

    print(f"Training on {train.title}, validating on {validation.title}.")
    print("| Judge | Validation loss | Minus the closed form's |\n|---|---|---|")
    with cache_lower_layers(layer_count - arguments.layers):
        features = extract_features(weights, renderer, train.items + validation.items, config)
        for name, is_initial in [("Closed form", False), ("The head before any step", True)]:
            head = fit_verdict_head(train.examples, features, is_initial=is_initial)
            print_row(name, head.predict_probs(validation.items, features))
        template = write_head_adapter(head, weights, renderer, train.rubrics, directory)
        renderer = renderer.with_template(template)
        weights = replace(weights, layer_count=layer_count).with_adapter(directory)
        for factor in arguments.factors:
            trainer, run_steps = build_trainer(weights, train, config, renderer)
            trainer.learning_rate *= factor
            run_steps()
            probs = predict_probs(trainer.model_runner, renderer.build_queries(validation.items))
            print_row(f"LoRA at {trainer.learning_rate:.1e}", probs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("factors", nargs="*", type=float, default=[1, 0.25, 4])
    parser.add_argument("--data", type=Path, default=Path("runs/data"))
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rows", type=int, default=200, help="of each split")
    parser.add_argument("--layers", type=int, default=4, help="in the trained band")
    parser.add_argument("--epochs", type=float, default=2)
    with tempfile.TemporaryDirectory() as adapter_directory:
        main(parser.parse_args(), Path(adapter_directory))
