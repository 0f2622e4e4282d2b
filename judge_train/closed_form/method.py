"""`method: solve`: fit a linear head on frozen features, and calibrate it out of fold."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from judge_core.modeling.loader import build_empty_model
from judge_core.prompts.renderer import Renderer
from judge_core.schema.calibration import Calibration
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict
from judge_eval.judge_results import JudgeResults, collect_results
from judge_serve.engines.local.probes import build_probe_items
from judge_serve.judges.base import Judge
from judge_serve.judges.local import load_fitted_judge
from judge_train.calibration import compute_calibrated_loss
from judge_train.closed_form.adapter import build_head_probes, read_head_weights, write_head_adapter
from judge_train.closed_form.evaluation import (
    calibrate_head,
    compute_learning_curve,
    predict_verdicts,
)
from judge_train.closed_form.features import Features, extract_features
from judge_train.closed_form.head import VerdictHead, fit_verdict_head
from judge_train.context import Candidate, FitContext
from judge_train.data.splits import DatasetSplits

# Smaller models do not write useful feedback without training.
MIN_FEEDBACK_PARAMETERS = 1e9


def fit_closed_form(
    context: FitContext,
    splits: DatasetSplits,
    directory: Path,
    is_final: bool,
    is_initial: bool = False,
) -> Candidate:
    """Fit a head on the training and calibration rows of `splits`, and write it under `directory`.

    Features are cached on disk, so only the first fold runs the base model. The learning
    curve is computed only if `is_final`. For `is_initial`, see `fit_verdict_head`.
    """
    start_time, directory = time.monotonic(), directory / "solve"
    base_model, config, renderer = context.base_model, context.config, _build_renderer(context)
    examples = context.augment_examples(splits.train) + splits.calibration
    test_items = [example.item for example in splits.test]
    trained_names = {example.item.rubric.name for example in examples} | set(base_model.rubrics)
    trained_rubrics = {name: context.rubrics[name] for name in sorted(trained_names)}
    items = [example.item for example in examples]
    items += [item for item in test_items if item.rubric.name in trained_names]
    items += [item for item, _ in build_probe_items(trained_rubrics.values())]
    contrasts = () if is_initial else context.contrasts
    items += [item for _, *versions in contrasts for item in versions]
    base_weights, layer_count = base_model.resolve_untuned_weights(), base_model.weights.layer_count
    weights = replace(base_weights, layer_count=layer_count)
    new_items = [item for item in items if item not in context.hidden_states]
    features = extract_features(weights, renderer, new_items, config)
    context.hidden_states.update(features.states)
    features = replace(features, states=context.hidden_states)
    prior = read_head_weights(base_model.weights, renderer.template) if layer_count else None
    head = fit_verdict_head(examples, features, prior, is_initial, contrasts)
    calibrations = calibrate_head(
        head, examples, base_model.seen, context.find_shortened_items(examples)
    )

    template = write_head_adapter(head, weights, renderer, context.rubrics, directory)
    weights = replace(weights, layer_count=head.layer_count).with_adapter(directory)
    record = {"kept": "solve", "seconds": time.monotonic() - start_time, "curve": []}
    if is_final and prior is None:
        record["learning_curve"] = compute_learning_curve(examples, features, contrasts)
    manifest = context.build_manifest(
        weights,
        splits,
        record | {"solve": head.record},
        template=template.model_copy(update={"reasons_over_pairs": False}),
        probes=build_head_probes(head, features, trained_rubrics),
        writes_feedback=build_empty_model(base_weights).num_parameters() >= MIN_FEEDBACK_PARAMETERS,
        calibration=calibrations,
    )
    validation_probs = head.out_of_fold_probs[len(splits.train) :]
    validation_loss = math.inf
    if splits.calibration:
        validation_loss = compute_calibrated_loss(splits.calibration, validation_probs)
    if not test_items:
        return Candidate(directory, manifest, validation_loss, None)
    judge = load_fitted_judge(weights, manifest, {}, context.options)
    verdicts = _judge_test_items(context, judge, head, features, test_items, calibrations)
    results = JudgeResults(verdicts, judge.identity, manifest=manifest)
    return Candidate(directory, manifest, validation_loss, results)


def _build_renderer(context: FitContext) -> Renderer:
    """Return a renderer whose prompts end before an empty thinking block.

    No two responses share those tokens, and a head is as accurate without them.
    """
    renderer = context.renderer
    if renderer.template.label_ids:  # An earlier head keeps its prompts.
        return renderer
    counts = {
        name: count
        for name, rubric in context.rubrics.items()
        if rubric.kind != "rule"
        and (count := renderer.count_tokens_from_thinking_block(build_probe_items([rubric])[0][0]))
    }
    return renderer.with_template(renderer.template.model_copy(update={"omitted_tokens": counts}))


def _judge_test_items(
    context: FitContext,
    judge: Judge,
    head: VerdictHead,
    features: Features,
    items: Sequence[Item],
    calibrations: Mapping[str, Calibration],
) -> list[Verdict]:
    """Use cached features where the rubric has a head, and run `judge` on unknown rubrics."""
    head_items = [item for item in items if item.rubric.name in head.weights]
    head_verdicts = predict_verdicts(head, features, head_items, calibrations)
    verdicts = dict(zip(head_items, head_verdicts, strict=True))
    if context.config.shorten:
        for item, verdict in verdicts.items():
            verdict.shortened = context.exceeds_max_tokens(item) or None
            if calibration := calibrations.get(item.rubric.name):
                verdict.calibrated = calibration.is_valid_for(bool(verdict.shortened))
    if other_items := [item for item in items if item.rubric.name not in context.rubrics]:
        verdicts.update(zip(other_items, collect_results(judge, other_items).verdicts, strict=True))
    error = "this fold has no training rows of the rubric"
    return [verdicts.get(item) or Verdict.from_item(item, error=error) for item in items]
