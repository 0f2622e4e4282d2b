"""`method: gradient`: train a LoRA adapter, then calibrate and test it."""

from collections import Counter
from pathlib import Path
from typing import Any

from judge_core.manifest import Probe
from judge_core.modeling.device import get_default_device, release_memory, translate_out_of_memory
from judge_core.modeling.loader import load_merged_model
from judge_core.modeling.model_runner import ModelRunner
from judge_core.modeling.types import Query
from judge_serve.engines.local.probes import build_probe_items, build_probe_queries
from judge_train.context import Candidate, FitContext
from judge_train.data.splits import DatasetSplits
from judge_train.data.tokenization import TokenizedDataset
from judge_train.gradient.distributed import gather_to_cpu
from judge_train.gradient.trainer import Trainer

# With fewer critiques under a rubric, a judge does not learn to reason before its verdict.
MIN_REASONING_CRITIQUES = 20
CHECKPOINT_FILENAME = "checkpoint.safetensors"
OUT_OF_MEMORY_REMEDY = (
    "In a --config file, try in order: `activation_checkpointing: true`, a lower `batch_tokens`, "
    "`max_tokens` with `shorten: true`, `quantize: true`, or a smaller `base`. "
    "With the first two, the fit resumes from its checkpoint."
)


def fit_gradient(context: FitContext, splits: DatasetSplits, directory: Path) -> Candidate | None:
    """Train on `splits` and write the checkpoint and the adapter under `directory`.

    Every rank must call this. Only the main process gets a result.
    """
    adapter_directory = directory / "gradient"
    probe_items = build_probe_items(context.rubrics.values())
    queries = build_probe_queries(context.renderer, [item for item, _ in probe_items])
    with translate_out_of_memory(OUT_OF_MEMORY_REMEDY):
        record, probe_probs = _train_adapter(context, splits, adapter_directory, queries)
    context.accelerator.free_memory()  # The accelerator holds a reference to the model.
    release_memory()
    if not context.accelerator.is_main_process:
        return None

    weights = context.base_model.weights.with_adapter(adapter_directory)
    if context.config.quantize:
        # The adapter is served on the unquantized base model, so its probes must come from there.
        precision, device = context.config.precision, get_default_device()
        probe_probs = [
            ModelRunner(load_merged_model(served, precision, device)).compute_label_probs(queries)
            for served in (weights, weights.without_adapter())
        ]
    probes = [
        Probe(rubric=item.rubric.name, fields=fields, tuned=tuned, base=base)
        for (item, fields), tuned, base in zip(probe_items, *probe_probs, strict=True)
    ]
    reasoning_rubrics = _select_reasoning_rubrics(context, splits, record["best_step"] > 0)
    manifest = context.build_manifest(
        weights, splits, record, probes=probes, reasoning_rubrics=reasoning_rubrics
    )
    return Candidate(adapter_directory, manifest, *context.evaluate(weights, manifest, splits))


def _select_reasoning_rubrics(
    context: FitContext, splits: DatasetSplits, has_improved: bool
) -> list[str]:
    """Return the rubrics under which this fit, or the --base judge, learned to reason first."""
    initial_manifest = context.base_model.manifest
    names = {
        name
        for name, rubric in context.base_model.rubrics.items()
        if initial_manifest and initial_manifest.can_reason_first(rubric)
    }
    if has_improved and context.config.feedback_weight:
        row_counts = Counter(row.item.rubric.name for row in splits.train)
        critique_counts = Counter(row.item.rubric.name for row in splits.train if row.feedback)
        names |= {
            name
            for name, count in critique_counts.items()
            if count >= min(MIN_REASONING_CRITIQUES, row_counts[name] / 2)
        }
    return sorted(names)


def _train_adapter(
    context: FitContext, splits: DatasetSplits, adapter_directory: Path, queries: list[Query]
) -> tuple[dict[str, Any], list[list[list[float]]]]:
    """Return the training record, and the probabilities of `queries` with and without LoRA."""
    base_model, config = context.base_model, context.config
    train_dataset, validation_dataset = (
        TokenizedDataset(examples, context.renderer, config.feedback_weight)
        for examples in (context.augment_examples(splits.train), splits.calibration)
    )
    trainer = Trainer(
        base_model.weights, config, context.accelerator, train_dataset, base_model.solved_ranks
    )
    # A checkpoint of another depth has other tensors.
    layer_count = base_model.weights.layer_count
    filename = f"{layer_count}-layers-{CHECKPOINT_FILENAME}" if layer_count else CHECKPOINT_FILENAME
    trainer.train(validation_dataset, adapter_directory.parent / filename)
    state, model = trainer.state, trainer.model
    tuned_probs = trainer.model_runner.compute_label_probs(queries)
    with model.disable_adapter():
        base_probs = trainer.model_runner.compute_label_probs(queries)
    # The state holds only trainable parameters, so a frozen closed-form head is added.
    tensors = {
        name: gather_to_cpu(parameter)
        for name, parameter in model.named_parameters()
        if ".lora_" in name and name not in state.parameters
    } | state.best_parameters
    if context.accelerator.is_main_process:
        model.save_pretrained(adapter_directory, state_dict=tensors, save_embedding_layers=False)
    record = {
        "seconds": state.seconds,
        "best_step": state.best_evaluation["step"],
        "curve": state.curve,
        "kept": "gradient" if state.best_evaluation["step"] else "start",
        "solved_ranks": base_model.solved_ranks,
    }
    return record, [tuned_probs, base_probs]
