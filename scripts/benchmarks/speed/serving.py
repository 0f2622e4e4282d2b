"""Judges on both engines, compared with other clients of a vLLM server with the whole model."""

import os
import runpy
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import distribution

from judge_core.manifest import JudgeManifest
from judge_core.prompts.template import PromptTemplate
from judge_serve import Judge
from judge_serve.engines.local.engine import LocalEngine
from judge_serve.engines.local.probes import build_probe_items
from judge_serve.engines.local.sharing import share_backends
from judge_serve.judges.local import LocalJudge
from judge_serve.options import JudgeOptions
from judge_train.closed_form.features import get_candidate_layers
from scripts.benchmarks.speed.judging import build_unique_queries, time_sorted_batches
from scripts.benchmarks.speed.measurement import (
    compute_max_difference,
    measure_time,
    print_row,
    run_baseline,
    run_in_subprocess,
    use_default_openmp,
)

FEEDBACK_TOKENS = 128
MAX_TOKENS = 6144
ENGINE_NAMES = {"transformers": "Transformers", "vllm": "vLLM"}
os.environ["VLLM_SERVER_DEV_MODE"] = "1"  # Enables /reset_prefix_cache.


def build_judge(weights, rubrics, engine):
    """Return an untuned judge that uses a fitted judge's prompt."""
    template = PromptTemplate.for_tuning(pairs_alone=True)
    options = JudgeOptions(engine=engine, max_tokens=MAX_TOKENS)
    return LocalJudge(LocalEngine(weights, template, rubrics, options), rubrics)


def truncate_weights(weights):
    """Return `weights` at the greatest depth that a closed-form fit can select."""
    return replace(weights, layer_count=get_candidate_layers(weights)[-1])


@contextmanager
def serve_judges(weights, workloads):
    """Yield a judge for each of `workloads`, all on one vLLM server."""
    judges = [build_judge(weights, workload.rubrics, "vllm") for workload in workloads]
    share_backends(judge.local_engine for judge in judges)
    try:
        with use_default_openmp():
            for judge in judges:
                judge.start()
        (warmup_item, _), *_ = build_probe_items(workloads[0].rubrics.values())
        judges[0].judge_all([warmup_item])
        yield judges
    finally:
        for judge in judges:
            judge.close()


def measure_uncached(judge, function):
    """Time `function` after emptying the prefix cache, if `judge` has a server."""
    if judge.local_engine.backend_name == "vllm":
        judge.local_engine.backend.client.post("/reset_prefix_cache").raise_for_status()
    return measure_time(function)


def time_request(judge, prompts, **parameters):
    """Time a single completion request with all `prompts`."""
    engine = judge.local_engine
    body = {"model": engine.weights.name, "prompt": prompts, "temperature": 0} | parameters
    post = engine.backend.client.post
    return measure_uncached(judge, lambda: post("/v1/completions", json=body).raise_for_status())[0]


def build_prometheus_prompts(tokenizer, items):
    """Return the token ids of prometheus-eval's prompts for `items`."""
    # Importing the package would require dependencies that its prompts do not need.
    path = distribution("prometheus-eval").locate_file("prometheus_eval/prompts.py")
    templates = runpy.run_path(str(path))

    def build_chat(item):
        instruction = "\n".join([item.input_text, *item.context])
        fields = {"instruction": instruction, "rubric": item.rubric.criteria}
        if item.rubric.is_pairwise:
            fields |= {"response_A": item.response_a, "response_B": item.response_b}
            system, user = templates["REL_SYSTEM_PROMPT"], templates["RELATIVE_PROMPT_WO_REF"]
        else:
            fields |= {"response": item.response}
            system, user = templates["ABS_SYSTEM_PROMPT"], templates["ABSOLUTE_PROMPT_WO_REF"]
        text = user.format(**fields)
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]

    chats = list(map(build_chat, items))
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


def time_judge(weights, judge_directory, workload, engine):
    """Return the seconds and the verdicts of a fitted judge, or else of truncated `weights`."""
    if judge_directory:
        judge = Judge.load(judge_directory, engine=engine, max_tokens=MAX_TOKENS)
    else:
        judge = build_judge(truncate_weights(weights), workload.rubrics, engine)
    with judge:
        judge.start()
        seconds, verdicts = measure_uncached(judge, lambda: judge.judge_all(workload.items))
    if errors := {verdict.error for verdict in verdicts} - {None}:
        raise SystemExit(f"FAILED: {errors}")
    return seconds, verdicts


def time_bare_client(judge, workload):
    """Time one request with the sorted token ids of `workload`, which are computed beforehand."""
    queries = build_unique_queries(judge.local_engine.renderer, workload.items)
    label_ids = sorted({token for query in queries for token in query.label_ids})
    prompts = sorted(query.tokens for query in queries)
    return time_request(judge, prompts, max_tokens=1, logprobs=1, logprob_token_ids=label_ids)


def compare_with_whole_model(weights, cases):
    """Print the rows of `cases`, each a fitted judge's directory or None, and a workload."""
    workloads = [workload for _, workload in cases]
    with serve_judges(weights, workloads) as judges:
        bare_seconds = list(map(time_bare_client, judges, workloads, strict=True))
    for (directory, workload), client_seconds in zip(cases, bare_seconds, strict=True):
        manifest = directory and JudgeManifest.load(directory)
        is_pooled = manifest and manifest.template.pooled_label_ids
        note = f"{(manifest or truncate_weights(weights)).layer_count} layers"
        note += ", pooled" if is_pooled else ""
        baselines = {"A bare vLLM client": client_seconds}
        if not manifest:
            (seconds,), _ = run_baseline(time_sorted_batches, weights, [workload])
            baselines["Sorted batches"] = seconds
        expected = None
        # `engine: auto` does not select vLLM for a pooled judge.
        for engine in ["transformers", "vllm"] if manifest and not is_pooled else ["transformers"]:
            arguments = weights, directory, workload, engine
            (seconds, verdicts), _ = run_in_subprocess(time_judge, *arguments)
            if expected:
                note += f"; {describe_difference(verdicts, expected)}"
            expected, task = verdicts, f"Verdicts, {ENGINE_NAMES[engine]}"
            for name, baseline_seconds in baselines.items():
                print_row(task, workload.title, name, seconds, baseline_seconds, note)


def describe_difference(actual, expected):
    """Compare the labels and the probabilities of two lists of verdicts."""
    equal_count = sum(a.label == b.label for a, b in zip(actual, expected, strict=True))
    probs = ([verdict.probs.values() for verdict in verdicts] for verdicts in (actual, expected))
    return f"{equal_count} equal labels, max difference {compute_max_difference(*probs):.0e}"


def compare_prometheus(weights, workloads):
    """Print a row for each of `workloads`: prometheus-eval's prompts, on the same whole model."""
    with serve_judges(weights, workloads) as judges:
        for judge, workload in zip(judges, workloads, strict=True):
            seconds, _ = measure_uncached(judge, partial(judge.judge_all, workload.items))
            prompts = build_prometheus_prompts(
                judge.local_engine.renderer.tokenizer, workload.items
            )
            baseline = time_request(judge, prompts, max_tokens=FEEDBACK_TOKENS, ignore_eos=True)
            print_row("Verdicts, vLLM", workload.title, "prometheus-eval", seconds, baseline)
