"""Select a cascade's thresholds on labelled rows, and write its YAML file."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from judge_core.datasets import ReadOptions, TableSource
from judge_core.datasets.golden import read_labelled_source
from judge_core.errors import InputError
from judge_core.filesystem import validate_model, write_text_atomic
from judge_core.formatting import format_count
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Example
from judge_core.schema.rubric import RubricSource, load_rubrics
from judge_eval.analysis import (
    AnalysisResult,
    exclude_seen_examples,
    exclude_targeted_examples,
    group_by_rubric,
    load_options,
    note_failures,
)
from judge_eval.cascades.guarantee import (
    THRESHOLD_GRID,
    CascadeGoal,
    CascadeOutcomes,
    choose_threshold,
)
from judge_eval.display import print_table, print_text, to_single_line
from judge_eval.metrics.bootstrap import Array
from judge_serve.factory import load_judge
from judge_serve.judges.cascade import Cascade, CascadeConfig
from judge_serve.judges.ensemble import MemberSpec, RemoteMember
from judge_serve.network import API_KEY_ENV_VAR

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ThresholdSelection:
    """One rubric's threshold, with its group-averaged results on the rows that selected it."""

    threshold: float | None
    """None escalates every row."""
    row_count: int
    group_count: int
    escalation_rate: float
    first_agreement: float
    second_agreement: float | None
    """None under a budget, for which the second judge is not called."""
    agreement: float | None


@dataclass(kw_only=True)
class CascadePlan(AnalysisResult):
    """The result of `choose_cascade`: the `goal`, and the `selections` by rubric name."""

    goal: CascadeGoal | None
    """None if the thresholds were passed in."""
    selections: dict[str, ThresholdSelection] = field(default_factory=dict)

    def show(self) -> None:
        """Print the thresholds, the guarantee and the notes."""
        if self.goal is None:
            return
        rows = [
            [name, s.row_count, s.group_count, "none" if s.threshold is None else s.threshold]
            + [
                "n/a" if rate is None else f"{rate:.1%}"
                for rate in (s.escalation_rate, s.first_agreement, s.second_agreement, s.agreement)
            ]
            for name, s in self.selections.items()
        ]
        print_table(
            ("rubric", "rows", "groups", "threshold", "escalated", "first", "second", "cascade"),
            rows,
            "Escalation rate and agreement on the calibration rows, averaged over groups",
        )
        print_text(f"On new groups like these, for each rubric with a threshold: {self.goal}.")
        super().show()


def choose_cascade(
    golden: TableSource | None,
    first: str | Path,
    second: str | Path,
    rubrics: RubricSource = None,
    *,
    target: float | None = None,
    within: float | None = None,
    budget: float | None = None,
    thresholds: Mapping[str, float] | None = None,
    confidence: float = 0.9,
    always_send: Sequence[str] = (),
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> CascadePlan:
    """Select each rubric's threshold for one goal: `target`, `within` or `budget`.

    Args:
        golden: Labelled rows that neither judge was trained on. None with `thresholds`.
        first: The judge that is called first. It must return probabilities.
        second: The judge that receives the escalated rows.
        rubrics: The rubrics. Defaults to those of `first`.
        target: The minimum agreement with the labels.
        within: The maximum loss of agreement against `second`.
        budget: The maximum fraction of rows to escalate.
        thresholds: Thresholds by rubric name, to write as they are, in place of a goal.
        confidence: The confidence level of the guarantee.
        always_send: Labels that are escalated at any confidence.
        columns: The source column of each field.
        label_map: The label that each raw value stands for.
        encoding: The text encoding of `golden`. Defaults to UTF-8.
        skip_invalid: Whether to skip invalid rows instead of raising an error.
        out: The YAML file to write, which loads as a judge.
        overwrite: Whether to replace `out`.
        **options: Passed to `Judge.load`.
    """
    limits: dict[Any, float | None] = {"target": target, "within": within, "budget": budget}
    goals = [
        CascadeGoal(kind, value, confidence) for kind, value in limits.items() if value is not None
    ]
    if len(goals) + bool(thresholds) != 1:
        raise InputError("Pass exactly one of --target, --within, --budget and --threshold.")
    if (golden is None) != bool(thresholds):
        raise InputError("--target, --within and --budget need GOLDEN; --threshold takes none.")
    if out is not None and Path(out).suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"--out must end in .yaml to load as a judge, got {out}.")
    validate_output_paths([out], [golden, first, second, rubrics], overwrite=overwrite)
    # Caching makes a rerun with another goal free. Shared options share the spending cap.
    judge_options = load_options({"cache": True} | options)
    first_judge = load_judge(str(first), load_rubrics(rubrics), judge_options)
    second_judge = load_judge(str(second), first_judge.rubrics, judge_options)
    plan = CascadePlan(goal=goals[0] if goals else None)
    with Cascade(first_judge, second_judge, {}, always_send) as cascade:
        active_rubrics = dict(cascade.rubrics)
        if plan.goal and golden is not None:
            read_options = ReadOptions(
                columns=columns,
                label_map=label_map,
                encoding=encoding,
                skip_invalid=skip_invalid,
                default_columns=cascade.default_columns,
            )
            examples = read_labelled_source(golden, cascade.rubrics, **read_options)
            usable = _select_calibration_examples(examples, cascade, plan.notes)
            for rubric, rows in group_by_rubric(usable).items():
                active_rubrics[rubric.name] = rubric
                selection = _select_threshold(rows, cascade, plan.goal, plan.notes)
                plan.selections[rubric.name] = selection
    thresholds = thresholds or {
        name: s.threshold for name, s in plan.selections.items() if s.threshold is not None
    }
    if not thresholds or (budget and len(thresholds) < len(plan.selections)):
        raise InputError("\n".join(map(to_single_line, plan.notes)))
    if active_rubrics and (unknown := thresholds.keys() - active_rubrics.keys()):
        raise InputError(
            f"--threshold names {min(unknown)!r}, but the rubrics are {', '.join(active_rubrics)}."
        )
    if out is not None:
        fields = {
            "first": _to_member_spec(first, Path(out).parent),
            "second": _to_member_spec(second, Path(out).parent),
            "threshold": thresholds,
            "always_send": list(always_send),
            "first_adapter": first_judge.manifest and first_judge.manifest.adapter_hash,
            "rubric_hashes": {
                name: rubric.fingerprint
                for name, rubric in active_rubrics.items()
                if name in thresholds
            },
        }
        config = validate_model(CascadeConfig, fields, "--threshold")
        content = {"cascade": config.model_dump(exclude_defaults=True)}
        comment = f"# Selected so that, {plan.goal}.\n" if plan.goal else ""
        write_text_atomic(Path(out), comment + yaml.safe_dump(content, sort_keys=False))
        logger.info(f"Wrote the cascade to {out}.")
    return plan


def _select_calibration_examples(
    examples: list[Example], cascade: Cascade, notes: list[str]
) -> list[Example]:
    unseen = exclude_seen_examples(exclude_targeted_examples(examples, notes), cascade, notes)
    usable = [e for e in unseen if e.gold_label is not None and e.item.rubric.kind != "rule"]
    if len(usable) < len(unseen):
        notes.append(
            f"Excluded {format_count(len(unseen) - len(usable), 'row')} with no majority label, or "
            "whose rubric is a rule."
        )
    if not usable:
        raise InputError(notes[-1])
    return usable


def _select_threshold(
    examples: Sequence[Example], cascade: Cascade, goal: CascadeGoal, notes: list[str]
) -> ThresholdSelection:
    items = [example.item for example in examples]
    rubric_name = items[0].rubric.name
    first_verdicts = second_verdicts = cascade.first.judge_all(items)
    note_failures(first_verdicts, notes)
    if not any(verdict.probs for verdict in first_verdicts):
        cause = f" ({to_single_line(error)})" if (error := first_verdicts[0].error) else ""
        raise InputError(
            f"--first returned no probabilities for rubric {rubric_name}{cause}, so there is no "
            "confidence to threshold. Use a local judge or a panel."
        )
    if needs_second := goal.kind != "budget":
        second_verdicts = cascade.second.judge_all(items)
        note_failures(second_verdicts, notes)
    outcomes = CascadeOutcomes.from_verdicts(
        examples, first_verdicts, second_verdicts, cascade.always_send
    )
    threshold = choose_threshold(outcomes, goal)
    group_count = len({item.group for item in items})

    def get_mean(values: Array) -> float:
        return float(outcomes.average_by_group(values).mean())

    if threshold is None:
        max_agreement = max(get_mean(outcomes.is_correct(t)) for t in THRESHOLD_GRID)
        detail = (
            f"the best agreement was {max_agreement:.1%}"
            if needs_second
            else f"{get_mean(outcomes.is_escalated(0)):.1%} of the rows escalate at any threshold"
        )
        notes.append(
            f"{rubric_name}: {format_count(group_count, 'group')} cannot show for any threshold "
            f"that, {goal} ({detail}). Relax --{goal.kind} or --confidence, or label more groups."
        )
    effective_threshold = math.inf if threshold is None else threshold
    return ThresholdSelection(
        threshold=threshold,
        row_count=len(items),
        group_count=group_count,
        escalation_rate=get_mean(outcomes.is_escalated(effective_threshold)),
        first_agreement=get_mean(outcomes.first_correct),
        second_agreement=get_mean(outcomes.second_correct) if needs_second else None,
        agreement=get_mean(outcomes.is_correct(effective_threshold)) if needs_second else None,
    )


def _to_member_spec(spec: str | Path, directory: Path) -> MemberSpec:
    """Return the form of `spec` that loads the same judge from a YAML file in `directory`."""
    if str(spec).startswith(("http://", "https://")):
        return RemoteMember(url=str(spec), key_env=API_KEY_ENV_VAR)
    path = Path(spec).expanduser()
    return os.path.relpath(path.resolve(), directory.resolve()) if path.exists() else str(spec)
