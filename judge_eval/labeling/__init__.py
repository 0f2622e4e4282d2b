"""Select the most informative rows for human annotation."""

from judge_eval.labeling.selection import Review, review

__all__ = ["Review", "review"]
