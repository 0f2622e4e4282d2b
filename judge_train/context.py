"""The inputs and the result type that both fit methods share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from judge_core.manifest import (
    JudgeManifest,
    TrainingDataHashes,
    find_required_fields,
    select_text_columns,
)
from judge_core.modeling.hardware import resolve_precision
from judge_core.modeling.weights import Weights
from judge_core.prompts.renderer import Renderer
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubrics
from judge_eval.judge_results import JudgeResults, collect_results
from judge_serve.judges.local import load_fitted_judge, resolve_fitted_weights
from judge_serve.options import JudgeOptions
from judge_train.base_model import BaseModelSpec
from judge_train.calibration import compute_calibrated_loss, fit_calibrations, get_label_probs
from judge_train.config import FitConfig
from judge_train.data.contrasts import Contrast, build_contrasts
from judge_train.data.distractions import add_distractions
from judge_train.data.splits import DatasetSplits

if TYPE_CHECKING:
    from accelerate import Accelerator


@dataclass(frozen=True)
class Candidate:
    """A calibrated judge that one method fitted on one fold."""

    directory: Path
    """Holds the adapter."""
    manifest: JudgeManifest
    validation_loss: float
    """The calibrated cross-entropy on the calibration split, which selects the method."""
    test_results: JudgeResults | None
    """None if the test split is empty."""


@dataclass(frozen=True)
class FitContext:
    """The inputs of a fit that are the same for every fold and method."""

    base_model: BaseModelSpec
    rubrics: Rubrics
    renderer: Renderer
    config: FitConfig
    options: JudgeOptions
    """For the judges that `evaluate` loads."""
    accelerator: Accelerator
    columns: dict[str, str]
    """The value of `JudgeManifest.columns`."""
    required_fields: dict[str, list[str]]
    """The value of `JudgeManifest.required_fields`."""
    contrasts: Sequence[Contrast] = ()
    """Built from the final judge's rows. They have no labels, so all folds can share them."""
    hidden_states: dict[Item, list[Any]] = field(default_factory=dict)
    """The closed-form features so far, so that a later fold does not tokenize its rows again."""

    def continue_from(self, candidate: Candidate) -> FitContext:
        """Return this context with `candidate` as the initial weights."""
        manifest = candidate.manifest
        weights = resolve_fitted_weights(candidate.directory, manifest)
        return replace(
            self,
            config=self.config.model_copy(update={"feedback_weight": 0}),
            base_model=BaseModelSpec(weights, manifest.template, manifest),
            renderer=self.renderer.with_template(manifest.template),
        )

    def exceeds_max_tokens(self, item: Item) -> bool:
        """Return whether a prompt of `item` is rejected or shortened for its length."""
        prompts = self.renderer.encode_prompts(self.renderer.get_scored_items(item))
        return any(prompt.error or prompt.shortened for prompt in prompts)

    def find_shortened_items(self, examples: Sequence[Example]) -> list[Item]:
        """Return the items of `examples` whose prompts are shortened."""
        items = [example.item for example in examples] if self.config.shorten else []
        return list(filter(self.exceeds_max_tokens, items))

    def augment_examples(self, examples: Sequence[Example]) -> list[Example]:
        """Add distractions to `examples`, except where the prompt would exceed `max_tokens`."""
        all_augmented = add_distractions(examples, self.config.distractions, self.config.seed)
        return [
            augmented
            if augmented is original or not self.exceeds_max_tokens(augmented.item)
            else original
            for original, augmented in zip(examples, all_augmented, strict=True)
        ]

    def build_manifest(
        self, weights: Weights, splits: DatasetSplits, record: dict[str, Any], **fields: Any
    ) -> JudgeManifest:
        """Return the manifest of a judge.

        Args:
            weights: The judge's base model and adapter.
            splits: The rows that it was fitted on.
            record: The method's entries of `JudgeManifest.training`.
            **fields: Further fields of `JudgeManifest`.
        """
        items = [example.item for example in (*splits.train, *splits.calibration)]
        initial_manifest = self.base_model.manifest
        common_fields: dict[str, Any] = {
            "base": weights.base,
            "revision": weights.hub_revision,
            "base_hash": weights.hash_base_checkpoint(),
            "precision": resolve_precision(self.options.precision),
            "adapter_hash": weights.adapter_hash,
            "layer_count": weights.layer_count,
            "writes_feedback": not initial_manifest or initial_manifest.writes_feedback,
            "rubrics": self.rubrics,
            "template": self.renderer.template,
            "max_tokens": self.renderer.max_tokens,
            "shorten": self.config.shorten,
            "columns": self.columns,
            "required_fields": self.required_fields,
            "reasoning_rubrics": [],
            "seen": self.base_model.seen | TrainingDataHashes.from_items(items),
            "training": {"config": self.config.model_dump(), "rows": splits.sizes} | record,
        }
        return JudgeManifest(**common_fields | fields)

    def evaluate(
        self, weights: Weights, manifest: JudgeManifest, splits: DatasetSplits
    ) -> tuple[float, JudgeResults | None]:
        """Load `weights` as they are served, set `manifest.calibration`, and test on `splits`.

        Returns:
            The validation loss, and the test results if there are test rows.
        """
        with load_fitted_judge(weights, manifest, {}, self.options) as judge:
            verdicts = judge.judge_all([example.item for example in splits.calibration])
            probs = list(map(get_label_probs, verdicts))
            shortened_items = self.find_shortened_items(splits.calibration)
            manifest.calibration = fit_calibrations(splits.calibration, probs, shortened_items)
            judge.calibration = manifest.calibration_by_fingerprint
            items = [example.item for example in splits.test]
            test_results = collect_results(judge, items) if items else None
        return compute_calibrated_loss(splits.calibration, probs), test_results


def build_context(
    base_model: BaseModelSpec,
    rubrics: Rubrics,
    splits: DatasetSplits,
    config: FitConfig,
    options: JudgeOptions,
    accelerator: Accelerator,
    columns: Mapping[str, str] | None,
) -> FitContext:
    """Validate the base model and the prompt lengths, and return the context of a fit.

    Args:
        base_model: The initial weights.
        rubrics: All known rubrics.
        splits: The splits of the final judge.
        config: The fit's settings.
        options: The user's inference options.
        accelerator: The process group.
        columns: The user's column mapping.
    """
    from judge_core.modeling.loader import validate_base_model
    from judge_train.data.tokenization import validate_prompt_lengths

    validate_base_model(base_model.weights)
    # The judge keeps inherited rubrics, rules, and the rubrics that have training rows.
    rules = {name: rubric for name, rubric in rubrics.items() if rubric.kind == "rule"}
    trained = {row.item.rubric.name: row.item.rubric for row in splits.train + splits.calibration}
    rubrics = dict(sorted((base_model.rubrics | rules | trained).items()))
    pairs = [example for example in splits.train if example.item.rubric.is_pairwise]
    template = base_model.get_template(
        pairs_alone=bool(pairs) and config.pairs == "alone",
        pair_critiques=bool(config.feedback_weight) and any(pair.feedback for pair in pairs),
    )
    renderer = Renderer.for_model(
        base_model.weights, template, rubrics.values(), config.max_tokens, config.shorten
    )
    examples = [*splits.train, *splits.calibration, *splits.test]
    validate_prompt_lengths(examples, renderer)
    # Calibration and testing run in this process: each vLLM start would merge and compile a model.
    # Autotuning would add its compilation to the report's timing.
    options = options.model_copy(
        update={"engine": "transformers", "vllm_args": (), "vllm_lora": False, "autotune": False}
    )
    required_fields = find_required_fields([example.item for example in examples])
    columns = select_text_columns(columns)
    if manifest := base_model.manifest:
        columns = manifest.columns | columns
        for name, fields in manifest.required_fields.items():
            required_fields[name] = [
                key for key in fields if key in required_fields.get(name, fields)
            ]
    contrasts = _select_valid_contrasts(
        build_contrasts(splits.train + splits.calibration, config), renderer
    )
    return FitContext(
        base_model,
        rubrics,
        renderer,
        config,
        options,
        accelerator,
        columns,
        required_fields,
        contrasts,
    )


def _select_valid_contrasts(contrasts: Sequence[Contrast], renderer: Renderer) -> list[Contrast]:
    """Omit the `contrasts` in which the added text makes a prompt too long."""

    def is_valid(item: Item) -> bool:
        return not any(p.error for p in renderer.encode_prompts(renderer.get_verdict_items(item)))

    return [c for c in contrasts if is_valid(c.control) and is_valid(c.treatment)]
