"""Read outputs and labels, collect verdicts and build a leaderboard per rubric."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from judge_core.datasets import (
    ReadOptions,
    TableSource,
    read_items,
    validate_table_suffix,
    write_table,
)
from judge_core.datasets.golden import GoldenSource, read_golden
from judge_core.errors import InputError
from judge_core.overwrite import validate_output_paths
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric, RubricSource, load_rubrics
from judge_eval.analysis import (
    JudgeSource,
    exclude_targeted_examples,
    group_by_rubric,
    note_failures,
    note_model_labels,
    use_judge,
)
from judge_eval.display import to_single_line
from judge_eval.metrics.bootstrap import Array
from judge_eval.ranking.leaderboard import Leaderboard, build_leaderboard
from judge_eval.ranking.pairing import build_comparisons, list_system_names, schedule_pairs
from judge_eval.ranking.result import Ranking, Rankings, compute_rank_agreement
from judge_eval.scale import LabelScale
from judge_serve.judges.base import Judge
from judge_serve.judges.ensemble import collect_training_hashes

# Names a placeholder rubric that lets the reader accept single responses under pairwise rubrics.
_UNPAIRED_NAME = "(an output to be paired)"


def rank(
    judge: JudgeSource | None = None,
    outputs: TableSource | None = None,
    rubrics: RubricSource = None,
    *,
    labels: GoldenSource | None = None,
    rubric: str | None = None,
    pairs_per_input: int | None = None,
    save_pairs: str | Path | None = None,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
    label_map: Mapping[str, str] | None = None,
    encoding: str | None = None,
    skip_invalid: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Rankings:
    """Rank systems by a judge, by labels, or by both.

    Args:
        judge: A judge, or a spec for `Judge.load`.
        outputs: Pairs, or single responses with their `system`. Defaults to the rows of `labels`.
        rubrics: Rubrics in addition to the judge's.
        labels: Labelled rows to rank by, or a list of such files.
        rubric: Rank only under the rubric with this name.
        pairs_per_input: The number of pairs to schedule per input. Defaults to systems - 1.
        save_pairs: Write the judged pairs to this new table.
        seed: The seed of the pair schedule.
        columns: Maps fields to column names.
        label_map: Maps cell values to labels.
        encoding: The codec of text files. Defaults to UTF-8.
        skip_invalid: Write invalid rows to a file and continue.
        out: Also write the result to this JSON file.
        overwrite: Replace `out` if it exists.
        **options: Passed to `Judge.load`.
    """
    read_options = ReadOptions(
        columns=columns, label_map=label_map, encoding=encoding, skip_invalid=skip_invalid
    )
    if labels is None and (judge is None or outputs is None):
        raise InputError("Pass JUDGE and OUTPUTS to rank, or --labels to rank by, or both.")
    if judge is None and (outputs is not None or save_pairs):
        raise InputError("OUTPUTS and --save-pairs require a JUDGE.")
    if pairs_per_input is not None and pairs_per_input < 1:
        raise InputError(f"`pairs_per_input` must be at least 1, got {pairs_per_input}.")
    validate_output_paths([save_pairs], [], overwrite=None)
    validate_output_paths([out, save_pairs], [judge, outputs, labels, rubrics], overwrite=overwrite)
    if save_pairs:
        validate_table_suffix(save_pairs)
    rankings: dict[str, Ranking] = defaultdict(Ranking)
    notes: list[str] = []
    with ExitStack() as stack:
        rubrics = load_rubrics(rubrics)
        if judge is not None:
            judge, rubrics = stack.enter_context(use_judge(judge, rubrics, options))
            read_options["default_columns"] = judge.default_columns
        items = []
        if labels is not None:
            examples = read_golden(labels, rubrics, **read_options)
            examples = examples and exclude_targeted_examples(examples, notes)
            note_model_labels(examples, notes)
            items = [example.item for example in examples]
            for subset in _exclude_choice_rubrics(group_by_rubric(examples, rubric), notes):
                scale = LabelScale(subset[0].item.rubric)
                rankings[scale.rubric.name].labels = _rank_by_values(
                    [example.item for example in subset], scale.encode_gold_labels(subset)
                )
        if isinstance(judge, Judge):
            if outputs is not None:
                pairwise = [
                    candidate
                    for candidate in rubrics.values()
                    if candidate.is_pairwise and rubric in (None, candidate.name)
                ]
                # With their text, it reads the columns of the pairwise rubrics' variables.
                texts = [text for r in pairwise for text in (r.criteria, *r.levels.values())]
                fields = {"kind": "pass_fail", "criteria": "\n".join(texts)}
                placeholder = load_rubrics({_UNPAIRED_NAME: fields}) if pairwise else {}
                items = read_items(outputs, rubrics | placeholder, **read_options)
                items = _pair_outputs(items, pairwise, judge, pairs_per_input, seed)
            batches = _exclude_choice_rubrics(group_by_rubric(items, rubric), notes)
            for batch in batches:
                rankings[batch[0].rubric.name].judge = _rank_by_judge(judge, batch, notes)
            # Written last: the file is never overwritten, so it would block a rerun after an error.
            if save_pairs:
                validate_output_paths([save_pairs], [], overwrite=None)
                write_table(save_pairs, (item.to_row() for batch in batches for item in batch))
    for ranking in rankings.values():
        if ranking.labels and ranking.judge:
            ranking.agreement = compute_rank_agreement(ranking.labels, ranking.judge)
    result = Rankings(rubrics=dict(rankings), notes=list(dict.fromkeys(notes)))
    result.save(out)
    return result


def _pair_outputs(
    outputs: list[Item],
    pairwise_rubrics: list[Rubric],
    judge: Judge,
    pairs_per_input: int | None,
    seed: int,
) -> list[Item]:
    """Replace the `outputs` that have the placeholder rubric with scheduled pairs."""
    items = [item for item in outputs if item.rubric.name != _UNPAIRED_NAME]
    unpaired = [item for item in outputs if item.rubric.name == _UNPAIRED_NAME]
    if unpaired and judge.accepts_new_items:
        for rubric in pairwise_rubrics:
            items += schedule_pairs(unpaired, rubric, pairs_per_input, seed)
    elif unpaired and not items:
        raise InputError(
            "Recorded verdicts cannot judge new pairs. Pass the pairs that they were recorded on, "
            "or use a live judge."
        )
    return items


def _exclude_choice_rubrics[Row](
    rows_by_rubric: dict[Rubric, list[Row]], notes: list[str]
) -> list[list[Row]]:
    retained = [rows for rubric, rows in rows_by_rubric.items() if rubric.kind != "choice"]
    if excluded := [rubric.name for rubric in rows_by_rubric if rubric.kind == "choice"]:
        message = (
            f"The labels of a choice rubric are unordered ({', '.join(excluded)}). "
            "`judge estimate --system` gives each system's rates."
        )
        if not retained:
            raise InputError(message)
        notes.append(message)
    return retained


def _rank_by_values(items: Sequence[Item], values: Array) -> Leaderboard:
    names = list_system_names(items)
    return build_leaderboard(build_comparisons(items, values, names), names)


def _rank_by_judge(judge: Judge, items: Sequence[Item], notes: list[str]) -> Leaderboard:
    # Validates the rows before any verdict is paid for.
    build_comparisons(items, np.zeros(len(items)), list_system_names(items))
    verdicts = judge.judge_all(items)
    note_failures(verdicts, notes)
    if all(verdict.error for verdict in verdicts):
        raise InputError(to_single_line(f"There is nothing to rank by: {notes[-1]}"))
    training_hashes = collect_training_hashes(judge)
    if training_hashes.rows and (seen_count := sum(map(training_hashes.has_row, items))):
        notes.append(
            f"The judge was fitted on {seen_count:,} of these {len(items):,} rows, so it agrees "
            "with their labels more than it would on new rows."
        )
    return _rank_by_values(items, LabelScale(items[0].rubric).encode_verdicts(verdicts))
