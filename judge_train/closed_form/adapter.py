"""Store a verdict head as a LoRA adapter on the output head of the truncated base model."""

from dataclasses import replace
from functools import lru_cache
from itertools import chain, count
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save
from scipy.special import softmax

from judge_core.errors import InputError
from judge_core.filesystem import atomic_write_path
from judge_core.manifest import Probe
from judge_core.modeling.architecture import get_valid_layer_counts
from judge_core.modeling.loader import load_base_model, load_config
from judge_core.modeling.types import Precision
from judge_core.modeling.weights import ADAPTER_FILES, Weights
from judge_core.prompts.pointwise import build_pointwise_rubric
from judge_core.prompts.renderer import Renderer
from judge_core.prompts.template import PromptTemplate
from judge_core.schema.rubric import Rubrics
from judge_serve.engines.local.probes import build_probe_items
from judge_train.closed_form.features import Features
from judge_train.closed_form.head import HeadWeights, VerdictHead

WEIGHTS_FILENAME = ADAPTER_FILES[0]
HEAD_MODULE = "lm_head"
LORA_A, LORA_B = (f"base_model.model.{HEAD_MODULE}.lora_{matrix}.weight" for matrix in "AB")


def write_head_adapter(
    head: VerdictHead, weights: Weights, renderer: Renderer, rubrics: Rubrics, directory: Path
) -> PromptTemplate:
    """Write an adapter that replaces some rows of the output head by the rows of `head`.

    Args:
        head: The fitted head.
        weights: The base model.
        renderer: The renderer of the fit.
        rubrics: The judge's rubrics.
        directory: The output directory.

    Returns:
        The renderer's template, with the token id of each row.
    """
    label_ids: dict[str, tuple[int, ...]] = {}
    pooled_label_ids: dict[str, tuple[int, ...]] = {}
    rows: dict[int, np.ndarray] = {}
    for name, weight in head.weights.items():
        rubric = rubrics[name]
        rubric = build_pointwise_rubric(rubric) if renderer.is_pointwise(rubric) else rubric
        # A row takes its label's own token where that is free, and otherwise any free token.
        for ids_by_rubric, source in zip((label_ids, pooled_label_ids), weight, strict=False):
            token_ids = []
            for token_id, row in zip(renderer.get_label_tokens(rubric).ids, source, strict=True):
                free_id = next(i for i in chain([token_id], count()) if i not in rows)
                rows[free_id] = row
                token_ids.append(free_id)
            ids_by_rubric[name] = tuple(token_ids)

    base_rows, logit_scale = _load_output_rows(weights.without_adapter(), tuple(rows))
    new_rows = torch.from_numpy(np.stack(list(rows.values()))).float() / logit_scale
    selector = torch.zeros(load_config(weights).get_text_config().vocab_size, len(rows))
    selector[list(rows), range(len(rows))] = 1
    tensors = {LORA_A: new_rows - base_rows, LORA_B: selector}
    with atomic_write_path(directory / WEIGHTS_FILENAME) as path:
        path.write_bytes(save({name: tensor.contiguous() for name, tensor in tensors.items()}))
    LoraConfig(
        task_type="CAUSAL_LM",
        r=len(rows),
        lora_alpha=len(rows),
        target_modules=[HEAD_MODULE],
        base_model_name_or_path=weights.base,
        revision=weights.hub_revision,
    ).save_pretrained(directory)
    return renderer.template.model_copy(
        update={"label_ids": label_ids, "pooled_label_ids": pooled_label_ids}
    )


def read_head_weights(weights: Weights, template: PromptTemplate) -> HeadWeights:
    """Return the heads of the closed-form judge that has `weights` and `template`."""
    sources = (template.label_ids, template.pooled_label_ids)
    token_ids = [token for source in sources for ids in source.values() for token in ids]
    rows, logit_scale = _load_output_rows(weights.without_adapter(), tuple(token_ids))
    if weights.adapter:
        adapter = load_file(weights.adapter / WEIGHTS_FILENAME)
        rows = rows + adapter[LORA_B][token_ids] @ adapter[LORA_A]
    row_by_id = dict(zip(token_ids, (rows * logit_scale).double().numpy(), strict=True))
    return {
        name: np.array(
            [[row_by_id[token] for token in ids[name]] for ids in sources if name in ids]
        )
        for name in template.label_ids
    }


def build_head_probes(head: VerdictHead, features: Features, rubrics: Rubrics) -> list[Probe]:
    """Return probes with the regression's probabilities. `features` must cover the probe items."""
    return [
        Probe(
            rubric=item.rubric.name,
            fields=fields,
            tuned=softmax(head.compute_logits([item], features)[0, 0]).tolist(),
            base=[],
        )
        for item, fields in build_probe_items(rubrics.values())
    ]


@lru_cache(16)
def _load_output_rows(weights: Weights, token_ids: tuple[int, ...]) -> tuple[torch.Tensor, float]:
    """Return rows of the base model's output matrix, and the factor that it applies to logits."""
    config = load_config(weights)
    truncated = replace(weights, layer_count=get_valid_layer_counts(config)[0])
    precision: Precision = "bfloat16" if config.dtype == torch.bfloat16 else "float32"
    model = load_base_model(truncated, precision, torch.device("cpu"))
    output_head, config = model.get_output_embeddings(), model.config.get_text_config()
    if output_head.bias is not None:
        raise InputError(
            f"The output head of {weights.base} has a bias, so only `method: gradient` works."
        )
    logit_scale = (getattr(config, "logit_scale", 1) or 1) / getattr(config, "logits_scaling", 1)
    return output_head.weight.detach()[list(token_ids)].float(), logit_scale
