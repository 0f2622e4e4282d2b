"""A judge backed by an engine: order swapping, averaging, calibration and feedback."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from judge_core.manifest import JudgeManifest
from judge_core.schema.calibration import (
    Calibration,
    average_orders,
    build_verdict,
    select_top_label,
)
from judge_core.schema.item import Item
from judge_core.schema.rubric import SWAPPED_LABELS, Label, Rubric, Rubrics
from judge_core.schema.verdict import Usage, Verdict
from judge_serve.engines.base import Engine, EngineOutput, EngineRequest
from judge_serve.judges.base import Judge
from judge_serve.judges.rules import apply_rule
from judge_serve.options import FeedbackMode


class EngineJudge(Judge):
    """Converts the outputs of an engine to verdicts.

    Args:
        engine: The engine that runs the model.
        rubrics: The rubrics that items may name.
        manifest: The manifest of a fitted judge.
        calibration: Calibration parameters by rubric fingerprint, so an edited rubric has none.
    """

    def __init__(
        self,
        engine: Engine,
        rubrics: Rubrics,
        manifest: JudgeManifest | None = None,
        calibration: Mapping[str, Calibration] | None = None,
    ) -> None:
        self.engine = engine
        self.rubrics = rubrics
        self.manifest = manifest
        self.calibration = calibration or {}
        self.batch_size = engine.batch_size

    @property
    def identity(self) -> dict[str, Any]:
        calibration = {key: value.model_dump() for key, value in self.calibration.items()}
        return self.engine.identity | ({"calibration": calibration} if calibration else {})

    def start(self) -> None:
        self.engine.start()

    def close(self) -> None:
        self.engine.close()

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        requests_by_item = [self._build_requests(item, feedback, sample) for item in items]
        outputs = iter(
            self._infer_requests([request for batch in requests_by_item for request in batch])
        )
        verdicts = []
        for item, requests in zip(items, requests_by_item, strict=True):
            if not requests:
                verdicts.append(self._judge_without_engine(item))
                continue
            # Calibration is fitted on direct verdicts, which differ from reasoned verdicts.
            is_direct = not requests[0].reason_first
            calibration = self.calibration.get(item.rubric.fingerprint) if is_direct else None
            verdicts.append(_combine_outputs(item, [*islice(outputs, len(requests))], calibration))
        if feedback == "none":
            for verdict in verdicts:
                verdict.feedback = None
        else:
            self._fill_feedback(items, verdicts)
        return verdicts

    def generate_feedback(self, items: Sequence[Item], labels: Sequence[Label]) -> list[str | None]:
        return [
            None if (output.details or {}).get("feedback_cut_off") else output.feedback
            for output in self._infer_feedback(items, labels)
        ]

    def _build_requests(
        self, item: Item, feedback: FeedbackMode, sample: int
    ) -> list[EngineRequest]:
        manifest, rubric = self.manifest, item.rubric
        if rubric.kind == "rule" or (manifest and manifest.find_missing_fields(item)):
            return []
        reason_first = feedback == "before" and (not manifest or manifest.can_reason_first(rubric))
        orders = [item, item.swap_responses()] if rubric.is_pairwise else [item]
        return [EngineRequest(order, reason_first, sample=sample) for order in orders]

    def _judge_without_engine(self, item: Item) -> Verdict:
        if self.manifest and (missing_fields := self.manifest.find_missing_fields(item)):
            error = f"the row has no {' or '.join(missing_fields)}, which every training row had"
            return Verdict.from_item(item, error=error, details={"lasting": True})
        return apply_rule(item)

    def _infer_requests(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        return self.engine.infer(requests) if requests else []

    def _infer_feedback(self, items: Sequence[Item], labels: Sequence[Any]) -> list[EngineOutput]:
        pairs = zip(items, labels, strict=True)
        return self._infer_requests([EngineRequest(item, explain=label) for item, label in pairs])

    def _fill_feedback(self, items: Sequence[Item], verdicts: Sequence[Verdict]) -> None:
        pending = [
            (item, verdict)
            for item, verdict in zip(items, verdicts, strict=True)
            if verdict.feedback is None and verdict.label in item.rubric.labels
        ]
        outputs = self._infer_feedback([item for item, _ in pending], [v.label for _, v in pending])
        for (_, verdict), output in zip(pending, outputs, strict=True):
            verdict.feedback = output.feedback
            verdict.usage = sum_usage([verdict.usage, output.usage])
            details = {"feedback_error": output.error} if output.error else output.details or {}
            verdict.details = details | (verdict.details or {}) or None


def sum_usage(usages: Sequence[Usage | None]) -> Usage | None:
    """Return the sum of `usages`, or None if all of them are None."""
    reported = [usage for usage in usages if usage]
    return sum(reported[1:], reported[0]) if reported else None


def is_permanent_error(result: EngineOutput | Verdict) -> bool:
    """Return whether `result` is a failure that a retry would repeat."""
    return bool((result.details or {}).get("lasting"))


def _get_label(rubric: Rubric, output: EngineOutput) -> Label | None:
    return select_top_label(rubric, output.probs) if output.probs else output.label


def _combine_outputs(
    item: Item, outputs: Sequence[EngineOutput], calibration: Calibration | None
) -> Verdict:
    rubric, first, last = item.rubric, outputs[0], outputs[-1]
    labels = [_get_label(rubric, output) for output in outputs]
    if rubric.is_pairwise:
        labels[1] = SWAPPED_LABELS[labels[1]]

    most_severe = max(outputs, key=lambda output: (is_permanent_error(output), bool(output.error)))
    if error := most_severe.error:
        verdict = Verdict.from_error(item, error)
    elif first.probs and last.probs:
        probs = average_orders([first.probs, last.probs][: len(outputs)])
        verdict = build_verdict(
            item, calibration.calibrate_probs(item, probs) if calibration else probs
        )
        is_shortened = first.shortened or last.shortened
        verdict.calibrated = calibration is not None and calibration.is_valid_for(is_shortened)
    else:
        verdict = Verdict.from_item(item, label=labels[0] if labels[0] == labels[-1] else "tie")

    if rubric.is_pairwise:
        verdict.orders = {"ab": labels[0], "ba": labels[1]}
    # Only the first order uses the item's A and B, and its feedback may support another label.
    if not error and (not rubric.is_pairwise or labels[0] == verdict.label):
        verdict.feedback = first.feedback
    verdict.shortened = first.shortened or last.shortened or None
    verdict.usage = sum_usage([output.usage for output in outputs])
    verdict.details = most_severe.details
    return verdict
