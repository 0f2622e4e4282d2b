"""The result of `judge data check`, and its terminal output."""

import logging
from dataclasses import dataclass, field
from typing import Any

from judge_core.errors import InputError
from judge_core.formatting import format_count
from judge_eval.display import format_interval, print_table, print_text
from judge_eval.metrics import METRICS
from judge_train.data.profile import SIMULATED_AGREEMENT

logger = logging.getLogger(__name__)


@dataclass
class DataCheckResult:
    """The findings about a golden set.

    Attributes:
        problems: Errors, for which `judge fit` rejects the set.
        warnings: Findings that do not stop a fit.
        statistics: Row counts, token counts and a profile of each rubric.
    """

    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    statistics: dict[str, Any] = field(default_factory=dict)

    def raise_for_problems(self) -> None:
        """Log the warnings, then raise `InputError` if there are problems."""
        for warning in self.warnings:
            logger.warning("%s", warning)
        if self.problems:
            raise InputError.from_messages(self.problems)

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `judge data check --json`."""
        return {**self.statistics, "problems": self.problems, "warnings": self.warnings}

    def show(self) -> None:
        """Print the statistics, if any row could be read."""
        statistics = self.statistics
        if "rubrics" not in statistics:
            return
        print_text(
            f"{format_count(statistics['rows'], 'labelled row')} in "
            f"{format_count(statistics['groups'], 'group')}: "
            f"{statistics['model_labelled']:,} model-labelled, "
            f"{statistics['with_feedback']:,} with a critique. "
            f"Rows without a label: {statistics['unlabelled']:,}. "
            f"Repeated items: {statistics['duplicates']:,} with one label, "
            f"{statistics['contradictions']:,} with several."
        )
        tokens = statistics["tokens"]
        title = (
            f"Prompt tokens for {tokens['model']}, in {format_count(tokens['rows'], 'row')}"
            if tokens["model"]
            else "Estimated tokens (--base counts them)"
        )
        print_text(
            f"{title}: median {tokens['median']:,}, longest {tokens['longest']:,}; "
            f"{tokens['over_limit']:,} over the limit of {tokens['limit']:,}."
        )
        print_text()
        header = ["Rubric", "Rows", "Groups", "Labels", "Raters' alpha", "Metric"]
        rows = [_format_row(name, profile) for name, profile in statistics["rubrics"].items()]
        print_table([*header, "Length baseline", "Test margin", "Full-set margin"], rows)
        print_text(
            "The margins forecast the metric's 95% interval for a judge that reaches "
            f"{SIMULATED_AGREEMENT}. The test margin is for a held-out test set, and the full-set "
            "margin for `judge bench`. That of a cross-fitted judge is 1.5 times the latter."
        )
        if hidden_count := statistics["smaller_rubrics"]:
            print_text(f"Checked but not shown: {format_count(hidden_count, 'smaller rubric')}.")


def _format_row(name: str, profile: dict[str, Any]) -> list[str]:
    return [
        name,
        f"{profile['rows']:,}",
        f"{profile['groups']:,}",
        ", ".join(f"{label}: {count:,}" for label, count in profile["labels"].items()),
        format_interval(profile["rater_alpha"], ".2f"),
        METRICS[profile["metric"]].title,
        format_interval(profile["length_alone"], ".2f"),
        *("n/a" if margin is None else f"±{margin:.2f}" for margin in profile["margin"].values()),
    ]
