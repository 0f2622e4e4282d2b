"""Select the fit methods that apply, run them, and keep the best result."""

import logging
from collections.abc import Sequence
from pathlib import Path

from judge_core.errors import InputError
from judge_core.schema.item import Example
from judge_train.base_model import BaseModelSpec
from judge_train.config import FitConfig, Method
from judge_train.context import Candidate, FitContext
from judge_train.data.splits import DatasetSplits

logger = logging.getLogger(__name__)


def get_candidate_methods(
    config: FitConfig, base_model: BaseModelSpec | None, examples: Sequence[Example], on_gpu: bool
) -> list[Method]:
    """Return the methods that the time budget may select among, best first.

    Args:
        config: The fit's settings. An explicit `method` gives a single candidate.
        base_model: The `--base` model, or None if the time budget selects it.
        examples: The golden set.
        on_gpu: Whether the fit runs on a CUDA device.
    """
    if base_model and base_model.weights.layer_count is not None:
        return [_get_truncated_judge_method(config, base_model, examples)]
    restriction = _get_closed_form_restriction(config, base_model)
    if config.method == "solve" and restriction:
        raise InputError(f"`method: solve` {restriction}, or use `method: gradient`.")
    if config.method in ("solve", "gradient") or restriction:
        return ["solve" if config.method == "solve" else "gradient"]
    # Only gradient steps learn feedback, which validation loss on verdicts would not reward.
    critique_count = sum(bool(example.feedback) for example in examples)
    learns_feedback = config.feedback_weight and 2 * critique_count > len(examples)
    best_method: Method = "gradient" if learns_feedback else "both"
    if config.method == "both":
        return [best_method]
    if best_method == "both" and not (on_gpu or base_model):
        return ["solve"]  # On a CPU, time is better spent on a larger base model.
    return [best_method, "solve"]


def fit_best_candidate(
    context: FitContext, splits: DatasetSplits, directory: Path, is_final: bool
) -> Candidate | None:
    """Fit `splits` in `directory` by `context.config.method`; with `both`, keep the better.

    `is_final` is False for a cross-validation fold. Every rank must call this.
    Only the main process gets a result.
    """
    from judge_train.closed_form.method import fit_closed_form
    from judge_train.gradient.method import fit_gradient

    method, is_main_process = context.config.method, context.accelerator.is_main_process
    if method == "solve":
        return fit_closed_form(context, splits, directory, is_final) if is_main_process else None
    if method == "gradient":
        return fit_gradient(context, splits, directory)
    gradient = fit_gradient(_start_from_closed_form(context, splits, directory), splits, directory)
    if gradient is None:
        return None
    try:
        closed_form = fit_closed_form(context, splits, directory, is_final)
    except Exception as error:  # No failure here may discard the trained adapter.
        logger.warning(f"Keeping method=gradient, because method=solve failed: {error}")
        return gradient
    losses = {"held_out_loss": closed_form.validation_loss, "to_beat": gradient.validation_loss}
    # Without a useful step, the result is a closed-form head with fewer rows and more penalty.
    is_initial_head = (
        gradient.manifest.training["kept"] == "start" and gradient.manifest.layer_count
    )
    is_better = closed_form.validation_loss < gradient.validation_loss
    best = closed_form if is_better or is_initial_head else gradient
    best.manifest.training["solve"] = best.manifest.training.get("solve", {}) | losses
    logger.info(
        f"Selected method={'gradient' if best is gradient else 'solve'}. Validation loss: "
        f"solve {closed_form.validation_loss:.3f}, gradient {gradient.validation_loss:.3f}."
    )
    return best


def _start_from_closed_form(
    context: FitContext, splits: DatasetSplits, directory: Path
) -> FitContext:
    """Return `context` with a closed-form judge of `splits.train` as the initial weights.

    Gradient steps then run only the layers that the head reads. Critiques need the whole model,
    so with any of them `context` is returned unchanged. Every rank must call this.
    """
    from accelerate.utils import broadcast_object_list

    from judge_train.closed_form.method import fit_closed_form

    if context.config.learns_from_critiques(splits.train):
        return context
    trained_names = {example.item.rubric.name for example in splits.train}
    if any(r.kind != "rule" and r.name not in trained_names for r in context.rubrics.values()):
        return context  # A truncated model has no meaningful logits for a rubric without a head.
    initial = None
    if context.accelerator.is_main_process:
        training_split = DatasetSplits(splits.train, [], [])
        try:
            initial = fit_closed_form(
                context, training_split, directory / "initial", is_final=False, is_initial=True
            )
        except Exception as error:  # Gradient steps do not depend on the closed-form fit.
            logger.warning(f"Training all layers, because method=solve failed: {error}")
    (initial,) = broadcast_object_list([initial])
    return context.continue_from(initial) if initial else context


def _get_truncated_judge_method(
    config: FitConfig, base_model: BaseModelSpec, examples: Sequence[Example]
) -> Method:
    """Return the method that continues `base_model`, a judge with a closed-form head."""
    rubrics = {example.item.rubric for example in examples}
    if new_names := sorted(rubric.name for rubric in rubrics - {*base_model.rubrics.values()}):
        raise InputError(
            "The --base judge has a closed-form head, which cannot take new or edited rubrics: "
            f"{', '.join(new_names)}. Fit its base model on the old and new labels."
        )
    if config.method != "gradient" and not (config.quantize or base_model.has_tuned_layers):
        if config.method == "both":
            logger.warning("Using method=solve: `both` cannot continue a closed-form judge.")
        return "solve"
    if config.method == "solve" or config.quantize:
        raise InputError(
            "`quantize` cannot continue a judge with a closed-form head, and `method: solve` "
            "cannot continue one with tuned layers. Remove that setting."
        )
    if base_model.weights.adapter is None:
        raise InputError(
            "Gradient steps cannot continue an exported judge with a closed-form head. "
            "Pass the directory that `judge fit` wrote as --base."
        )
    return "gradient"


def _get_closed_form_restriction(config: FitConfig, base_model: BaseModelSpec | None) -> str | None:
    if base_model and base_model.rubrics:
        return "cannot continue a LoRA judge. Fit its base model on the old and new labels"
    if base_model and base_model.inherited_template and base_model.inherited_template.reasons_first:
        return "cannot train a judge whose prompt has `reasons_first`. Choose another --base"
    return "needs the unquantized base model. Remove `quantize`" if config.quantize else None
