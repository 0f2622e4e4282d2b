"""The model runner, compared with length-sorted batches and with Transformers' `generate`."""

import math
from functools import partial

import torch

from judge_core.modeling.batching import build_tree_batches
from judge_core.modeling.device import get_default_device
from judge_core.modeling.generation import generate_texts
from judge_core.modeling.loader import load_base_model
from judge_core.modeling.model_runner import ModelRunner, get_default_batch_tokens
from judge_core.modeling.types import GenerationRequest, Query, StopCondition
from scripts.benchmarks.speed.measurement import measure_time, print_row

FEEDBACK_TOKENS = 32
WARMUP_TOKENS = 32


def build_unique_queries(renderer, items):
    """Return the queries of `items` without duplicates, so that the baseline skips them too."""
    scored_items = [scored for item in items for scored in renderer.get_scored_items(item)]
    queries = renderer.build_queries(scored_items)
    return list({tuple(query.tokens): query for query in queries}.values())


@torch.inference_mode()
def score_sorted_batches(model, queries, batch_tokens):
    """The baseline: right padding, which needs no mask, and logits only at the last token."""
    order = sorted(range(len(queries)), key=lambda index: -len(queries[index].tokens))
    probs = {}
    while order:
        row_count = max(1, batch_tokens // len(queries[order[0]].tokens))
        batch, order = order[:row_count], order[row_count:]
        rows = [torch.tensor(queries[index].tokens) for index in batch]
        padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
        hidden = model.base_model(padded, use_cache=False).last_hidden_state
        last_hidden = hidden[range(len(rows)), [len(row) - 1 for row in rows]]
        for index, logits in zip(batch, model.lm_head(last_hidden).float(), strict=True):
            probs[index] = logits[list(queries[index].label_ids)].softmax(-1)
    return [probs[index].tolist() for index in range(len(queries))]


def measure_peak_flops(dtype, device):
    """Return the FLOP/s of the fastest of several large matrix products."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(measure_time(lambda: matrix @ matrix)[0] for _ in range(8))


def time_sorted_batches(weights, workloads):
    """Return the seconds for each of `workloads`, at the fastest of three batch sizes."""
    model = load_base_model(weights, "auto", get_default_device(), allow_upcast=False)
    query_lists = [build_unique_queries(w.build_renderer(weights), w.items) for w in workloads]

    def time_queries(queries, batch_tokens):
        return measure_time(partial(score_sorted_batches, model, queries, batch_tokens))[0]

    default_size = get_default_batch_tokens(model.device)
    time_queries([Query(query_lists[0][0].tokens[:WARMUP_TOKENS], (0, 1))], default_size)
    return [
        min(time_queries(queries, size) for size in _list_batch_sizes(queries, default_size))
        for queries in query_lists
    ]


def _list_batch_sizes(queries, default_size):
    """Return half, one and two times `default_size`, without sizes that give the same batches."""
    longest = max(len(query.tokens) for query in queries)
    sizes = [default_size // 2, default_size, default_size * 2]
    return {min(len(queries), max(1, size // longest)): size for size in sizes}.values()


def count_computed_tokens(queries):
    """Return the tokens of `queries`, with each shared prefix counted once."""
    return sum(len(batch.tree.tokens) for batch in build_tree_batches(queries, math.inf))


def compare_feedback(weights, workload):
    """Print the time to generate `FEEDBACK_TOKENS` tokens for each row of `workload`."""
    renderer = workload.build_renderer(weights)
    prompts = renderer.build_reasoning_prompts(renderer.encode_prompts(workload.items))
    requests = [GenerationRequest(tokens, FEEDBACK_TOKENS) for tokens in prompts]
    runner = ModelRunner(load_base_model(weights, "auto", get_default_device()))
    stop = StopCondition("\0", ())
    generate = partial(generate_texts, runner, renderer.tokenizer, requests, stop)
    seconds, outputs = measure_time(generate)
    runner.disable_prefix_trees()
    baseline_seconds, expected = measure_time(generate)
    equal_count = sum(first == second for first, second in zip(outputs, expected, strict=True))
    note = f"{equal_count} equal texts"
    print_row(
        "Feedback, Transformers", workload.title, "`generate`", seconds, baseline_seconds, note
    )
