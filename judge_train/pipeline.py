"""The fit pipeline: validate, split, train, calibrate, test and publish."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judge_core.datasets import ReadOptions, TableSource, read_items
from judge_core.datasets.golden import read_golden
from judge_core.errors import EngineError, InputError, JudgeError, import_extra
from judge_core.filesystem import hash_json, validate_model, write_text_atomic
from judge_core.manifest import (
    JudgeManifest,
    TrainingDataHashes,
)
from judge_core.modeling.hardware import limit_openmp_spinning
from judge_core.schema.rubric import Rubrics, RubricSource, load_rubrics
from judge_eval.benchmark import open_judges
from judge_eval.report import Report, ReportOptions
from judge_serve.engines.local.engine import select_backend
from judge_serve.judges.base import Judge
from judge_serve.options import JudgeOptions
from judge_train.artifacts import (
    LOG_DIRECTORY,
    WORK_DIRECTORY,
    lock_output_directory,
    publish_judge,
    validate_output_directory,
)
from judge_train.base_model import resolve_base_model
from judge_train.config import (
    DEFAULT_TIME_BUDGET,
    RUNTIME_KEYS,
    ConfigSource,
    FitConfig,
    load_config,
    parse_time_budget,
)
from judge_train.context import FitContext, build_context
from judge_train.data.distillation import DEFAULT_MAX_UNLABELED, distill_teacher, select_pool_items
from judge_train.data.splits import DatasetSplits, split_dataset
from judge_train.data.validation import check_examples
from judge_train.methods import fit_best_candidate
from judge_train.model_card import render_model_card
from judge_train.reporting import build_fit_report

logger = logging.getLogger(__name__)

MAX_FOLDS = 20


@dataclass(frozen=True)
class FitResult:
    """The judge that `fit` wrote, and its test report."""

    output_directory: Path
    manifest: JudgeManifest
    report: Report


def fit(
    golden: TableSource | Sequence[str | Path],
    rubrics: RubricSource,
    out: str | Path,
    *,
    test: TableSource | None = None,
    base: str | Path | None = None,
    against: Mapping[str, str | Path | Judge] | None = None,
    unlabeled: TableSource | None = None,
    teacher: str | Path | Judge | None = None,
    max_unlabeled: int = DEFAULT_MAX_UNLABELED,
    config: ConfigSource = None,
    folds: int | None = None,
    time_budget: str = DEFAULT_TIME_BUDGET,
    overwrite: bool = False,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    **options: Any,
) -> FitResult | None:
    """Tune a judge on labelled rows, calibrate it, and report its agreement on held-out rows.

    Args:
        golden: A file, a list of files, or rows. A later file's label replaces an earlier one.
        rubrics: A rubrics file or mapping.
        out: The output directory. Repeating an interrupted call resumes it.
        test: The rows of the report. By default they are held out from `golden`.
        base: A model id or directory, a model's YAML file, or a fitted judge to continue training.
        against: Judges to compare with, by name.
        unlabeled: Rows without labels, for `teacher` to label. They are only trained on.
        teacher: The judge to distil. Its labels are corrected by its errors on `golden`.
        max_unlabeled: The maximum number of rows of `unlabeled` to label.
        config: A YAML file, a preset's name, or a mapping of `FitConfig` keys.
        folds: The number of cross-validation folds, or 0 to hold out a quarter of the groups.
            By default a small set is cross-fitted if the time budget allows.
        time_budget: A duration such as `2h` or `90m`. It selects the base model, the method and
            the folds, where those are not specified.
        overwrite: Whether to replace a judge in `out`.
        columns: The column of each field, where it is not detected.
        label_map: The label of each cell value, where it is not detected.
        encoding: The encoding of `golden` and `test`, if it is not UTF-8.
        skip_invalid: Whether to skip invalid rows with a warning instead of raising an error.
        **options: Keyword arguments of `Judge.load`, and the report's `margin`, `hourly_price` and
            `token_prices`.

    Returns:
        The result on the main process, and None on the other ranks.
    """
    # Validate the arguments and the rows before importing torch, so that bad input fails quickly.
    limit_openmp_spinning()
    out, config_source = Path(out), config
    report_options = ReportOptions.pop_from(options, against or {})
    overrides = {name: options.pop(name, None) for name in ("max_tokens", "shorten", "precision")}
    config = load_config(config, base=base and str(base), **overrides)
    options["precision"] = config.precision
    judge_options = validate_model(JudgeOptions, options, "options")
    _validate_arguments(test, folds, against or {}, config, judge_options)
    if (unlabeled is None) != (teacher is None):
        raise InputError("--unlabeled and --teacher require each other. Pass both or neither.")
    budget_seconds = parse_time_budget(time_budget)
    base_model = resolve_base_model(config.base) if config.base else None
    inputs = [golden, rubrics, test, against, unlabeled, teacher, config_source, config.base]
    validate_output_directory(out, [*inputs, base_model and base_model.weights.base], overwrite)
    if base_model:
        config = base_model.merge_config(config)
    rubrics = (base_model.rubrics if base_model else {}) | load_rubrics(rubrics)
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    if base_model and base_model.manifest:
        read_options["default_columns"] = base_model.manifest.columns
    examples = read_golden(golden, rubrics, **read_options)
    test_examples = [] if test is None else read_golden(test, rubrics, **read_options)
    check_examples(examples, test=test_examples).raise_for_problems()
    if unlabeled is not None:
        pool = read_items(unlabeled, rubrics, **read_options)
        pool = select_pool_items(pool, examples, test_examples, max_unlabeled)
        # Reject a golden set that is too small to split before any billed teacher call.
        split_dataset(
            examples,
            test_examples or None,
            folds or 0,
            TrainingDataHashes(),
            config,
            is_dry_run=True,
        )

    from accelerate.utils import broadcast_object_list

    from judge_train.gradient.distributed import create_accelerator
    from judge_train.hardware import validate_cuda_driver
    from judge_train.planning import FitPlan, create_plan

    # Select the base model and the method. A resumed fit keeps its plan, whatever the load is now.
    validate_cuda_driver()
    accelerator = create_accelerator(config, str(out / LOG_DIRECTORY))
    if teacher is not None:
        if accelerator.is_main_process:
            examples, options = distill_teacher(teacher, examples, pool, rubrics, config, options)
        (examples,) = broadcast_object_list([examples])
    rows = [[example.to_row() for example in rows] for rows in (examples, test_examples)]
    plan_key = hash_json([rows, config.model_dump(exclude=RUNTIME_KEYS), folds, budget_seconds])
    plan_path = out / WORK_DIRECTORY / f"plan-{plan_key}.json"
    if plan_path.exists():
        plan = FitPlan.model_validate_json(plan_path.read_bytes())
    else:
        folds, device = folds if test is None else 0, accelerator.device
        plan = create_plan(
            base_model, examples, test_examples, folds, config, device, budget_seconds
        )
    (plan,) = broadcast_object_list([plan])
    if accelerator.is_main_process:
        logger.info(plan.format_summary())
    config = config.model_copy(update={"base": plan.base, "method": plan.method})
    base_model = base_model or resolve_base_model(plan.base)

    all_splits = split_dataset(examples, test_examples or None, plan.folds, base_model.seen, config)
    comparison_judges = _load_comparison_judges(against, rubrics, all_splits, config, options)
    uses_vllm = select_backend(judge_options) == "vllm"
    context = build_context(
        base_model, rubrics, all_splits[-1], config, judge_options, accelerator, columns
    )

    output_lock = lock_output_directory(out, _hash_fit_inputs(context, all_splits), overwrite)
    with output_lock if accelerator.is_main_process else nullcontext():
        if accelerator.is_main_process:
            write_text_atomic(plan_path, plan.model_dump_json())
        accelerator.init_trackers("judgesmith", config.model_dump())
        candidates = []
        for index, splits in enumerate(all_splits):
            if accelerator.is_main_process:
                _log_fold(splits, index, plan.folds)
            accelerator.wait_for_everyone()
            directory = out / WORK_DIRECTORY / f"fit-{index}"
            if candidate := fit_best_candidate(context, splits, directory, index == plan.folds):
                candidates.append(candidate)
        accelerator.end_training()
        if not accelerator.is_main_process:
            return None

        specs = {"tuned": out, **(against or {})}
        report = build_fit_report(
            context,
            all_splits,
            candidates,
            comparison_judges,
            plan.tests_base,
            specs,
            report_options,
        )
        directory, manifest = candidates[-1].directory, candidates[-1].manifest
        manifest.metrics = report.data["judges"]["tuned"]
        manifest.training["plan"] = plan.model_dump()
        report.save(directory)
        write_text_atomic(directory / "README.md", render_model_card(manifest))
        manifest.save(directory)
        publish_judge(directory, out)
    if uses_vllm:
        _check_vllm(out, options)
    return FitResult(out, manifest, report)


def _validate_arguments(
    test: object,
    folds: int | None,
    against: Mapping[str, Any],
    config: FitConfig,
    options: JudgeOptions,
) -> None:
    if folds and not 2 <= folds <= MAX_FOLDS:
        raise InputError(f"--folds must be from 2 to {MAX_FOLDS}, got {folds}.")
    if folds and test is not None:
        raise InputError("--folds tests on the golden set itself. Remove it or remove --test.")
    if reserved_names := {"tuned", "base"} & set(against):
        raise InputError(f"The --against name {reserved_names.pop()!r} is reserved. Rename it.")
    if options.vllm_url:
        raise InputError("A running server cannot serve an unfitted judge. Remove --vllm-url.")
    if config.quantize:
        import_extra("bitsandbytes", "qlora")
    if config.report_to != "none":
        import_extra(config.report_to, config.report_to)


def _load_comparison_judges(
    against: Mapping[str, str | Path | Judge] | None,
    rubrics: Rubrics,
    all_splits: Sequence[DatasetSplits],
    config: FitConfig,
    options: dict[str, Any],
) -> dict[str, Judge]:
    """Load the `against` judges, and check that recorded ones cover the test rows."""
    if not against:
        return {}
    # With the cache, a resumed fit does not pay for API verdicts again.
    overrides = {"cache": True, "shorten": config.shorten or None, "max_tokens": config.max_tokens}
    judges, _ = open_judges(against, rubrics, options | overrides)
    for judge in judges.values():
        if not judge.accepts_new_items:
            judge.judge_all([example.item for splits in all_splits for example in splits.test])
    return judges


def _hash_fit_inputs(context: FitContext, all_splits: Sequence[DatasetSplits]) -> str:
    """Hash everything that must be unchanged for a checkpoint to be resumed."""
    rows = [
        [[example.to_row() for example in rows] for rows in (splits.train, splits.calibration)]
        for splits in all_splits
    ]
    prompts = [context.renderer.template.fingerprint]
    prompts += [rubric.fingerprint for rubric in context.rubrics.values()]
    settings = context.config.model_dump(exclude=RUNTIME_KEYS)
    return hash_json([rows, prompts, settings, context.base_model.weights.name])


def _check_vllm(out: Path, options: dict[str, Any]) -> None:
    """Start the published judge on vLLM, which replays its probes."""
    logger.info("Checking that vLLM reproduces the judge.")
    try:
        with Judge.load(out, **options) as judge:
            judge.start()
    except JudgeError as error:
        raise EngineError(
            f"The judge and its report are in {out}, and it runs with --engine transformers, "
            f"but it failed on vLLM: {error}"
        ) from error


def _log_fold(splits: DatasetSplits, index: int, count: int) -> None:
    title = f"Fold {index + 1} of {count}" if index < count else "Final fit"
    sizes = ", ".join(f"{size:,} {name}" for name, size in splits.sizes.items() if size)
    logger.info(f"{title}: {sizes} rows.")
