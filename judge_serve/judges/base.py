"""The interface of every kind of judge."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, overload

from judge_core.datasets import TableSource
from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.manifest import JudgeManifest
from judge_core.project import check_rubric_overrides
from judge_core.schema.item import Item
from judge_core.schema.rubric import Label, Rubrics, RubricSource, load_rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.batching import BatchQueue, iter_index_batches
from judge_serve.item_reader import ItemReader, RubricSelector, format_verdicts
from judge_serve.options import FeedbackMode, JudgeOptions, validate_feedback_mode
from judge_serve.reward import RewardFunction

if TYPE_CHECKING:
    from pandas import DataFrame


class Judge(ABC):
    """A judge of any kind. Create one with `Judge.load`, in a `with` block to release its model.

    `run`, `grade` and their async forms are thread-safe, and concurrent calls share batches.

    Attributes:
        rubrics: The rubrics that items may name.
        manifest: The manifest of a fitted judge, otherwise None.
        batch_size: The number of items to pass to `judge_batch` at a time.
        accepts_new_items: False for recorded verdicts, which cover only the recorded items.
        source_paths: The files and directories that the judge was loaded from.
    """

    rubrics: Rubrics
    manifest: JudgeManifest | None = None
    batch_size: int = 256
    accepts_new_items: bool = True
    source_paths: tuple[Path, ...] = ()

    @staticmethod
    def load(spec: str | Path, rubrics: RubricSource = None, **options: Any) -> Judge:
        """Create a judge. Weights load and servers start at the first verdict.

        Args:
            spec: A fitted judge's directory or hub id, a model, `openai:MODEL`, `anthropic:MODEL`,
                a URL, a file of recorded verdicts or a YAML file.
            rubrics: A YAML file or a mapping of rubrics, in addition to those of a fitted judge.
            **options: The fields of `JudgeOptions`.
        """
        from judge_serve.factory import load_judge

        return load_judge(
            str(spec), load_rubrics(rubrics), validate_model(JudgeOptions, options, "options")
        )

    @property
    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """Everything that determines the verdicts, as JSON: always `kind`, and any `model`."""

    @abstractmethod
    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        """Return one verdict per item, in order.

        Args:
            items: At most `batch_size` items.
            feedback: Whether to write feedback, and whether before or after the verdict.
            sample: A value above 0 requests an independent sample, with that seed.
        """

    def generate_feedback(self, items: Sequence[Item], labels: Sequence[Label]) -> list[str | None]:
        """Return feedback on each of `items` that supports its label, or None if that failed."""
        raise InputError(
            f"A {self.identity['kind']} judge cannot write feedback for a given label. "
            "Use a model, a fitted judge or an API judge."
        )

    def start(self) -> None:  # noqa: B027
        """Load weights, start servers and check the probes now instead of at the first verdict."""

    @property
    def is_alive(self) -> bool:
        """False if a server that `start` launched has exited."""
        return True

    def close(self) -> None:  # noqa: B027
        """Release what `start` acquired. The judge restarts if it is used again."""

    @property
    def default_columns(self) -> dict[str, str]:
        """The column mapping of the judge's fit, to pass to the readers as `default_columns`."""
        return self.manifest.columns if self.manifest else {}

    def merge_rubrics(self, rubrics: Rubrics) -> Rubrics:
        """Return the judge's rubrics updated with `rubrics`, after `check_rubric_overrides`."""
        overrides = {name: r for name, r in rubrics.items() if self.rubrics.get(name, r) != r}
        if overrides and self.manifest:
            check_rubric_overrides(self.manifest.rubrics, overrides)
        return self.rubrics | rubrics

    def validate_items(self, items: Iterable[Item]) -> None:
        """Raise an `InputError` if all `items` of a rubric lack a field that training required."""
        if not (self.manifest and self.manifest.required_fields):
            return
        item_counts: Counter[str] = Counter()
        missing_counts: Counter[tuple[str, str]] = Counter()
        for item in items:
            item_counts[item.rubric.name] += 1
            for field in self.manifest.find_missing_fields(item):
                missing_counts[item.rubric.name, field] += 1
        for (rubric, field), count in missing_counts.items():
            if count == item_counts[rubric]:
                raise InputError(
                    f"No row has `{field}`, which every training row of rubric {rubric!r} had. Add "
                    f"the column {self.default_columns.get(field, field)!r}, or name another with "
                    f"--column {field}=COLUMN."
                )

    def judge_all(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        """Like `judge_batch` for any number of `items`, with batching and progress logging."""
        validate_feedback_mode(feedback)
        self.validate_items(items)
        verdicts: dict[int, Verdict] = {}
        for indices in iter_index_batches(items, self.batch_size, "Judging"):
            batch_verdicts = self._queue.run_request(
                (feedback, sample), [items[i] for i in indices]
            )
            verdicts.update(zip(indices, batch_verdicts, strict=True))
        return [verdicts[index] for index in range(len(items))]

    @overload
    def run(self, items: DataFrame, feedback: FeedbackMode = ..., **options: Any) -> DataFrame: ...
    @overload
    def run(  # type: ignore[overload-cannot-match]
        self, items: TableSource, feedback: FeedbackMode = ..., **options: Any
    ) -> list[Verdict]: ...
    def run(self, items: Any, feedback: FeedbackMode = "none", **options: Any) -> Any:
        """Judge a file, an iterable of rows or a pandas DataFrame.

        Args:
            items: The rows to judge.
            feedback: Whether to write feedback, and whether before or after the verdict.
            **options: `rubric`, the name or definition of the rubric for all rows, and the fields
                of `ReadOptions`. By default a row gets the rubric that it names, or else every
                rubric that applies to it.

        Returns:
            The verdicts in input order: a list, or for a DataFrame a DataFrame with its index.
        """
        parsed_items, index = self._create_reader(**options).read_indexed_items(items)
        return format_verdicts(self.judge_all(parsed_items, feedback), index)

    def grade(self, feedback: FeedbackMode = "none", **fields: Any) -> Verdict:
        """Judge one item, given by its `fields`: `input`, `response`, `rubric` and so on."""
        return self.judge_all([self._create_reader().read_single_item(fields)], feedback)[0]

    async def arun(
        self, items: TableSource, feedback: FeedbackMode = "none", **options: Any
    ) -> Any:
        """Like `run`, without blocking the event loop."""
        reader = self._create_reader(**options)
        parsed_items, index = await asyncio.to_thread(reader.read_indexed_items, items)
        return format_verdicts(await self._judge_all_async(parsed_items, feedback), index)

    async def agrade(self, feedback: FeedbackMode = "none", **fields: Any) -> Verdict:
        """Like `grade`, without blocking the event loop."""
        item = self._create_reader().read_single_item(fields)
        return (await self._judge_all_async([item], feedback))[0]

    def as_reward(
        self,
        rubric: RubricSelector = None,
        *,
        label: Label | None = None,
        columns: Mapping[str, str] | None = None,
    ) -> RewardFunction:
        """Return a reward function for TRL's `GRPOTrainer`, with rewards from 0 to 1.

        Args:
            rubric: The name or definition of the rubric. Optional if the judge has only one.
            label: The label whose probability is the reward. By default the reward is the
                probability of `pass`, or the expected score scaled to the range from 0 to 1.
            columns: The dataset columns of `context` and `reference`, if they have other names.
        """
        return RewardFunction(self.judge_all, self._create_reader(rubric, columns=columns), label)

    def _create_reader(self, rubric: RubricSelector = None, **read_options: Any) -> ItemReader:
        return ItemReader(
            self.rubrics, rubric, default_columns=self.default_columns, **read_options
        )

    async def _judge_all_async(self, items: list[Item], feedback: FeedbackMode) -> list[Verdict]:
        validate_feedback_mode(feedback)
        self.validate_items(items)
        order = sorted(range(len(items)), key=lambda index: items[index].group)
        verdicts = await self._queue.run_request_async((feedback, 0), [items[i] for i in order])
        verdict_by_index = dict(zip(order, verdicts, strict=True))
        return [verdict_by_index[index] for index in range(len(items))]

    @cached_property
    def _queue(self) -> BatchQueue[tuple[FeedbackMode, int]]:
        queue = BatchQueue[tuple[FeedbackMode, int]](
            lambda key, items: self.judge_batch(items, *key), lambda _: self.batch_size
        )
        # `cached_property` has no lock. Threads that race here must still get the same queue.
        return vars(self).setdefault("_queue", queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
