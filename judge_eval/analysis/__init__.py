"""Building blocks shared by audit, estimate, gate, rank, review and refine."""

from judge_eval.analysis.filters import (
    exclude_seen_examples,
    exclude_targeted_examples,
    is_seen_by_judge,
    note_excluded_examples,
    note_model_labels,
)
from judge_eval.analysis.judging import (
    JudgeSource,
    judge_allowing_missing,
    load_options,
    note_failures,
    use_judge,
)
from judge_eval.analysis.result import AnalysisResult
from judge_eval.analysis.rows import get_systems, group_by_rubric, read_partially_labelled

__all__ = [
    "AnalysisResult",
    "JudgeSource",
    "exclude_seen_examples",
    "exclude_targeted_examples",
    "get_systems",
    "group_by_rubric",
    "is_seen_by_judge",
    "judge_allowing_missing",
    "load_options",
    "note_excluded_examples",
    "note_failures",
    "note_model_labels",
    "read_partially_labelled",
    "use_judge",
]
