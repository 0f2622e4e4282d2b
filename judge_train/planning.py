"""Select the base model, the method and the number of folds that fit a time budget."""

import logging
from collections.abc import Iterator, Sequence

import torch
from pydantic import BaseModel

from judge_core.prompts.renderer import Renderer
from judge_core.schema.item import Example
from judge_train.base_model import BaseModelSpec, resolve_base_model
from judge_train.closed_form.features import DEPTH_FRACTIONS
from judge_train.closed_form.method import MIN_FEEDBACK_PARAMETERS
from judge_train.config import FitConfig, Method
from judge_train.hardware import Hardware, measure_hardware
from judge_train.methods import get_candidate_methods
from judge_train.workload import ModelSize, Workload, get_model_size, measure_workload

logger = logging.getLogger(__name__)

GPU_BASES = [ModelSize("Qwen/Qwen3-4B-Instruct-2507", 3.63e9, 4.02e9)]
CPU_BASES = [
    ModelSize("HuggingFaceTB/SmolLM3-3B", 2.81e9, 3.08e9),
    ModelSize("HuggingFaceTB/SmolLM2-1.7B-Instruct", 1.61e9, 1.71e9),
    ModelSize("HuggingFaceTB/SmolLM2-360M-Instruct", 315e6, 362e6),
    ModelSize("HuggingFaceTB/SmolLM2-135M-Instruct", 106e6, 135e6),
]
DEFAULT_FOLDS = 5
# Above this size, a quarter of the rows is a precise enough test set and a small loss to training.
MAX_CROSS_FIT_ROWS = 2000
MIN_CROSS_FIT_GROUPS = 2 * DEFAULT_FOLDS
CLOSED_FORM_DEPTH_FRACTION = DEPTH_FRACTIONS[-1]
# The cost of a token in a gradient step, relative to a forward pass. Base weights need no gradient.
TRAINING_COST_FACTOR = 2.5
# The approximate fraction of the golden set in a gradient run's training split.
TRAINING_FRACTION = 0.7
BYTES_PER_PARAMETER = 2
RUNTIME_BYTES = 3e9


class FitPlan(BaseModel):
    """What a fit will do, and its estimated cost."""

    base: str
    method: Method
    folds: int
    tests_base: bool
    """Whether the report includes the untuned base model."""
    estimated_seconds: float
    verdicts_per_second: float
    download_bytes: float

    def format_summary(self) -> str:
        """Return the plan as a line for the log."""
        folds = f", cross-fitted in {self.folds} folds" if self.folds else ""
        return (
            f"Fitting {self.base} with method={self.method}{folds}. Estimated: "
            f"{max(1, self.estimated_seconds / 60):,.0f} min, a download of "
            f"{self.download_bytes / 1e9:.1f} GB unless it is cached, and "
            f"{self.verdicts_per_second:,.1f} verdicts per second."
        )


def create_plan(
    base_model: BaseModelSpec | None,
    examples: list[Example],
    test_examples: list[Example],
    folds: int | None,
    config: FitConfig,
    device: torch.device,
    budget_seconds: float,
) -> FitPlan:
    """Measure the device and the data, and select a plan.

    Args:
        base_model: The `--base` model, or None to select one.
        examples: The golden set.
        test_examples: The separate test set, which may be empty.
        folds: The number of folds, or None to select it.
        config: The fit's settings.
        device: The device that the fit runs on.
        budget_seconds: The time budget.
    """
    hardware = measure_hardware(device, config.precision)
    methods = get_candidate_methods(config, base_model, examples, device.type == "cuda")
    if base_model:
        sizes = [get_model_size(str(config.base), base_model.weights)]
    else:
        sizes = get_default_bases(hardware)
        # The candidates' tokenizers give similar counts, so one of them is used for all.
        base_model = resolve_base_model(sizes[-1].base)
    rubrics = base_model.rubrics | {row.item.rubric.name: row.item.rubric for row in examples}
    template = base_model.get_template(pairs_alone=config.pairs == "alone")
    # Prompt lengths are validated later, with the selected model's tokenizer.
    renderer = Renderer.for_model(
        base_model.weights, template, rubrics.values(), config.max_tokens, shorten=True
    )
    unseen = [example for example in examples if not base_model.seen.has_input(example.item)]
    on_cpu = device.type == "cpu"
    workload = measure_workload(examples, test_examples, unseen, renderer, config, on_cpu)
    if folds is None and config.method in ("gradient", "both"):
        folds = 0  # Each fold would repeat the training run that the user asked for.
    plan = select_plan(sizes, methods, folds, workload, hardware, budget_seconds)
    if plan.estimated_seconds > budget_seconds:
        logger.warning(
            f"The fit needs about {plan.estimated_seconds / 60:,.0f} min, more than the "
            f"--time-budget of {budget_seconds / 60:,.0f} min. It uses all rows regardless."
        )
    if plan.method == "solve" and "gradient" in methods:
        logger.warning(
            "Training on the critiques would exceed --time-budget, so feedback will come from the "
            "untuned base model. To train on them, raise the budget or set `method: gradient`."
        )
    is_small = plan.download_bytes < BYTES_PER_PARAMETER * MIN_FEEDBACK_PARAMETERS
    if is_small and plan.method != "solve" and workload.has_critiques:
        logger.warning(
            f"{plan.base} has under {MIN_FEEDBACK_PARAMETERS / 1e9:g}B parameters, too few for "
            "feedback that reliably supports its verdict. Use a larger --base for feedback."
        )
    return plan


def get_default_bases(hardware: Hardware) -> list[ModelSize]:
    """Return the default base models that `hardware` can hold, largest first."""
    if hardware.device_type == "cuda":
        return GPU_BASES
    max_parameters = (hardware.memory_bytes - RUNTIME_BYTES) / BYTES_PER_PARAMETER
    return [size for size in CPU_BASES if size.total_parameters <= max_parameters] or CPU_BASES[-1:]


def select_plan(
    sizes: Sequence[ModelSize],
    methods: Sequence[Method],
    folds: int | None,
    workload: Workload,
    hardware: Hardware,
    budget_seconds: float,
) -> FitPlan:
    """Return the most preferred plan within the budget, or the fastest if there is none.

    Args:
        sizes: The candidate base models, best first. The base takes precedence over the method.
        methods: The candidate methods, best first.
        folds: The number of folds, or None to cross-fit a small set if the budget allows.
        workload: The size of the data. Every plan uses all of its rows.
        hardware: The device's speed.
        budget_seconds: The time budget.
    """
    plans = [
        _estimate_plan(size, method, fold_count, tests_base, workload, hardware)
        for size in sizes
        for method in methods
        for fold_count, tests_base in _iter_evaluation_options(method, folds, workload)
    ]
    plans_within_budget = (plan for plan in plans if plan.estimated_seconds <= budget_seconds)
    return next(plans_within_budget, None) or min(plans, key=lambda plan: plan.estimated_seconds)


def _iter_evaluation_options(
    method: Method, folds: int | None, workload: Workload
) -> Iterator[tuple[int, bool]]:
    """Yield `(folds, tests_base)` in order of preference."""
    should_cross_fit = (
        folds is None
        and workload.holdout_row_count <= MAX_CROSS_FIT_ROWS
        and workload.holdout_group_count >= MIN_CROSS_FIT_GROUPS
    )
    fold_count = DEFAULT_FOLDS if should_cross_fit else folds or 0
    yield fold_count, True
    if method == "solve":  # The base model needs all layers, so it can cost more than the fit.
        yield fold_count, False
    elif method == "gradient" and should_cross_fit:
        yield 0, True


def _estimate_plan(
    size: ModelSize,
    method: Method,
    folds: int,
    tests_base: bool,
    workload: Workload,
    hardware: Hardware,
) -> FitPlan:
    all_tokens = workload.golden_tokens + workload.test_tokens
    held_out_tokens = all_tokens - TRAINING_FRACTION * workload.golden_tokens
    uses_all_layers = method == "gradient" or (method == "both" and workload.has_critiques)
    depth_fraction = 1 if uses_all_layers else CLOSED_FORM_DEPTH_FRACTION
    # The cost, in tokens of a forward pass through all layers.
    cost = 0.0
    if tests_base:
        cost += workload.golden_tokens if folds else held_out_tokens
    if method != "gradient":
        cost += CLOSED_FORM_DEPTH_FRACTION * (all_tokens + workload.contrast_tokens)
    if method != "solve":
        training_cost = TRAINING_COST_FACTOR * TRAINING_FRACTION * workload.gradient_tokens
        cost += (folds + 1) * depth_fraction * (training_cost + 2 * held_out_tokens)
    tokens_per_second = hardware.flops_per_second / (2 * size.decoder_parameters)
    verdict_cost = depth_fraction * workload.golden_tokens / workload.row_count
    return FitPlan(
        base=size.base,
        method=method,
        folds=folds,
        tests_base=tests_base,
        estimated_seconds=cost / tokens_per_second,
        verdicts_per_second=tokens_per_second / verdict_cost,
        download_bytes=BYTES_PER_PARAMETER * size.total_parameters,
    )
