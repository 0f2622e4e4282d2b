"""A judge as a reward function for TRL's online trainers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from judge_core.errors import InputError
from judge_core.schema.item import Item
from judge_core.schema.rubric import Label
from judge_core.schema.verdict import Verdict
from judge_serve.item_reader import ItemReader

logger = logging.getLogger(__name__)

_DATASET_FIELDS = ("context", "reference")


class RewardFunction:
    """Maps prompts and completions to rewards from 0 to 1. Create one with `Judge.as_reward`.

    The completions of one prompt share a batch, so a local judge computes that prompt once.
    """

    def __init__(
        self,
        judge_all: Callable[[Sequence[Item]], list[Verdict]],
        reader: ItemReader,
        label: Label | None,
    ) -> None:
        if len(reader.rubrics) != 1:
            raise InputError(f"`rubric` must name one of: {', '.join(reader.rubrics)}.")
        [rubric] = reader.rubrics.values()
        if rubric.is_pairwise:
            raise InputError(f"A reward needs a pointwise rubric, and {rubric.name!r} is pairwise.")
        if label is None and rubric.kind in ("pass_fail", "rule"):
            label = "pass"
        if label not in rubric.labels and not (label is None and rubric.kind == "score"):
            labels = ", ".join(map(repr, rubric.labels))
            raise InputError(f"`label` must be one of {labels}, got {label!r}.")
        # TRL logs each reward function's statistics under its name.
        self.__name__ = rubric.name
        self._judge_all, self._rubric, self._label = judge_all, rubric, label
        default_columns = _select_dataset_columns(reader.read_options.get("default_columns"))
        columns = _select_dataset_columns(reader.read_options.get("columns"))
        self._reader = ItemReader(reader.rubrics, columns=columns, default_columns=default_columns)
        self._column_expressions = [*_DATASET_FIELDS, *default_columns.values(), *columns.values()]

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **dataset_columns: Any
    ) -> list[float | None]:
        """Return the reward of each completion, or None where the judge failed.

        Args:
            prompts: The prompt of each completion, as text or as messages.
            completions: The completions, as text or as messages.
            **dataset_columns: The dataset's other columns, with one value per completion.
        """
        columns = {
            name: values
            for name, values in dataset_columns.items()
            if any(expression.startswith(name) for expression in self._column_expressions)
        } | {"input": prompts, "response": completions}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        verdicts = self._judge_all([item for item, _ in self._reader.iter_items(rows)])
        if errors := [verdict.error for verdict in verdicts if verdict.label is None]:
            message = f"{len(errors)} of {len(verdicts)} completions have no reward: {errors[0]}"
            logger.warning("%s", message)
        return [self._compute_reward(verdict) for verdict in verdicts]

    def _compute_reward(self, verdict: Verdict) -> float | None:
        if verdict.label is None:
            return None
        if self._label is None:
            minimum, maximum = self._rubric.scale
            score = float(verdict.label) if verdict.score is None else verdict.score
            return (score - minimum) / (maximum - minimum)
        if verdict.probs:
            return verdict.probs[str(self._label)]
        return float(verdict.label == self._label)


def _select_dataset_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    return {name: column for name, column in (columns or {}).items() if name in _DATASET_FIELDS}
