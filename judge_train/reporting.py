"""Compare a fitted judge with its base model and other judges on the test rows."""

import logging
import platform
import time
from collections.abc import Mapping, Sequence

from judge_core.filesystem import get_cache_directory, hash_json, write_text_atomic
from judge_core.formatting import format_count
from judge_core.manifest import JudgeManifest
from judge_core.schema.item import Example
from judge_eval.audits.effects import MIN_BIAS
from judge_eval.display import truncate_text
from judge_eval.judge_results import JudgeResults, collect_results
from judge_eval.report import Report, ReportOptions, build_report
from judge_serve.engines.cache import CachedEngine
from judge_serve.judges.base import Judge
from judge_serve.judges.local import load_fitted_judge, resolve_fitted_weights
from judge_train.calibration import calibrate_verdict, fit_calibrations, get_label_probs
from judge_train.context import Candidate, FitContext
from judge_train.data.splits import DatasetSplits

logger = logging.getLogger(__name__)

MIN_TIMED_ROWS = 16
TIMED_FRACTION = 0.02
MAX_TIMING_AGE_SECONDS = 24 * 3600


def build_fit_report(
    context: FitContext,
    all_splits: Sequence[DatasetSplits],
    candidates: Sequence[Candidate],
    comparison_judges: Mapping[str, Judge],
    tests_base: bool,
    specs: Mapping[str, object],
    options: ReportOptions,
) -> Report:
    """Return the report on the test rows of `all_splits`.

    Args:
        context: The fit's inputs.
        all_splits: The splits of each fold, followed by those of the final judge.
        candidates: The selected candidate for each of `all_splits`.
        comparison_judges: The `--against` judges, by name.
        tests_base: Whether to include the untuned base model.
        specs: Each judge's path or spec by name, for the commands that the report recommends.
        options: The report's margin and prices.
    """
    examples = [example for splits in all_splits for example in splits.test]
    results = {"tuned": _concatenate_results([candidate.test_results for candidate in candidates])}
    if results["tuned"].seconds is None or candidates[-1].manifest.training["kept"] == "solve":
        results["tuned"].seconds = _measure_serving_seconds(context, candidates[-1], examples)
    if tests_base:
        logger.info(
            f"Calibrating and testing the base model on {format_count(len(examples), 'row')}."
        )
        results["base"] = _test_base_model(context, [fold for fold in all_splits if fold.test])
    for name, judge in comparison_judges.items():
        logger.info(f"Collecting {format_count(len(examples), 'verdict')} from {name}.")
        results[name] = collect_results(judge, [example.item for example in examples])
    manifest = candidates[-1].manifest
    notes = _build_notes(manifest, len(all_splits) - 1) + _build_distraction_notes(manifest)
    if not tests_base:
        notes.append("The untuned base model was not tested, to stay within --time-budget.")
    return build_report(
        examples,
        results,
        curve=manifest.training["curve"],
        learning_curve=manifest.training.get("learning_curve", ()),
        notes=notes,
        specs=specs,
        options=options,
    )


def _measure_serving_seconds(
    context: FitContext, candidate: Candidate, examples: Sequence[Example]
) -> float | None:
    """Extrapolate the time to judge `examples` from a sample.

    A closed-form judge's test verdicts come from cached features, so they have no timing. The
    time per layer is cached too, so that a refit on the same rows does not load the model.
    """
    from judge_core.modeling.device import get_device_name

    manifest = candidate.manifest
    weights = resolve_fitted_weights(candidate.directory, manifest)
    items = sorted((example.item for example in examples), key=lambda item: item.input_hash)
    sample = items[: max(MIN_TIMED_ROWS, round(TIMED_FRACTION * len(items)))]
    renderer, device = context.renderer, context.accelerator.device
    prompts = renderer.encode_prompts(
        [s for item in sample for s in renderer.get_scored_items(item)]
    )
    model = [weights.base, weights.revision, manifest.precision, manifest.layer_count is None]
    machine = [platform.node(), get_device_name(device)]
    key = hash_json([model, machine, [prompt.tokens for prompt in prompts]])
    path, layer_count = get_cache_directory() / "timings-v1" / key, manifest.layer_count or 1
    if not path.exists() or time.time() - path.stat().st_mtime > MAX_TIMING_AGE_SECONDS:
        judge = load_fitted_judge(weights, manifest, {}, context.options)
        if (seconds := collect_results(judge, sample).seconds) is None:
            return None
        write_text_atomic(path, str(seconds / layer_count))
    return float(path.read_text()) * layer_count * len(items) / len(sample)


def _test_base_model(context: FitContext, folds: Sequence[DatasetSplits]) -> JudgeResults:
    """Judge each row once with the untuned base model, then calibrate separately for each fold."""
    weights = context.base_model.resolve_untuned_weights()
    template = context.renderer.template.model_copy(
        update={"label_ids": {}, "pooled_label_ids": {}, "omitted_tokens": {}}
    )
    manifest = context.build_manifest(weights, folds[0], {}, template=template)
    judge = load_fitted_judge(weights, manifest, {}, context.options)
    if context.options.cache or "cache" not in context.options.model_fields_set:
        judge.engine = CachedEngine(judge.engine)  # A refit reuses the base model's verdicts.
    items = list(dict.fromkeys(row.item for fold in folds for row in fold.calibration + fold.test))
    with judge:
        # The first item loads the model, outside the timing, unless its verdict is cached.
        first_verdicts = judge.judge_all(items[:1])
        results = collect_results(judge, items[1:], preload=False)
    raw_verdicts = dict(zip(items, first_verdicts + results.verdicts, strict=True))
    verdicts = []
    for fold in folds:
        probs = [get_label_probs(raw_verdicts[example.item]) for example in fold.calibration]
        calibrations = fit_calibrations(fold.calibration, probs)
        verdicts += [
            calibrate_verdict(example.item, raw_verdicts[example.item], calibrations)
            for example in fold.test
        ]
    seconds = results.seconds and results.seconds * len(verdicts) / len(results.verdicts)
    return JudgeResults(verdicts, results.identity, seconds)


def _concatenate_results(all_results: Sequence[JudgeResults | None]) -> JudgeResults:
    folds = [results for results in all_results if results]
    if len(folds) == 1:
        return folds[0]
    identity = {key: folds[0].identity[key] for key in ("kind", "model", "revision", "engine")}
    seconds = [fold.seconds for fold in folds if fold.seconds]
    return JudgeResults(
        [verdict for fold in folds for verdict in fold.verdicts],
        identity | {"folds": len(folds)},
        sum(seconds) if len(seconds) == len(folds) else None,
    )


def _build_notes(manifest: JudgeManifest, fold_count: int) -> list[str]:
    notes = []
    if fold_count:
        notes.append(
            f"Cross-fitted in {fold_count} folds: each row was judged by a judge that was fitted "
            "without its group. The judge in this directory was then fitted on all rows."
        )
    if manifest.training["kept"] == "solve":
        notes.append(
            "This judge is a linear head, fitted by closed-form ridge regression on the first "
            f"{manifest.layer_count} layers of the base model. It has not learned feedback."
        )
    elif manifest.training["kept"] == "gradient" and manifest.layer_count:
        notes.append(
            f"This judge is the first {manifest.layer_count} layers of the base model, tuned with "
            "LoRA under a closed-form head. It has not learned feedback."
        )
    elif manifest.training["kept"] == "start":
        notes.append(
            "Training did not improve the validation loss, so this directory holds the initial "
            "weights. More labels or a larger base model may help."
        )
    trainable_names = {name for name, rubric in manifest.rubrics.items() if rubric.kind != "rule"}
    if uncalibrated := ", ".join(sorted(trainable_names - set(manifest.calibration))):
        notes.append(f"Too few held-out rows to calibrate: {truncate_text(uncalibrated, 200)}.")
    return notes


def _build_distraction_notes(manifest: JudgeManifest) -> list[str]:
    """Describe the notable gains that `constrain_head` found in a closed-form judge."""
    outcomes = {
        True: "That is removed. If the rubric should reward it, set `augmentations: []`.",
        False: "That is kept, because the labels appear to depend on it. If they should not, "
        "list it in the rubric's `augmentations` and fit again.",
    }
    return [
        f"{rubric_name}: responses gained {100 * result['gain']:.0f} points from {name}. "
        + outcomes[result["removed"]]
        for rubric_name, record in manifest.training.get("solve", {})
        .get("distractions", {})
        .items()
        for name, result in record.items()
        if result["gain"] >= MIN_BIAS
    ]
