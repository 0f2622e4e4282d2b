"""The result of `refine` and its terminal output."""

from dataclasses import dataclass, field
from typing import Any

from judge_core.formatting import format_count
from judge_eval.analysis import AnalysisResult
from judge_eval.display import format_interval, print_table, print_text
from judge_eval.metrics.bootstrap import Interval


@dataclass(kw_only=True)
class Refinement:
    """The outcome for one rubric. `before`, `after` and `gain` are held-out values of `metric`."""

    kept: bool = False
    """Whether `proposal` was accepted."""
    why: str
    """The reason for accepting or rejecting it."""
    metric: str = ""
    before: Interval = field(default_factory=Interval)
    after: Interval = field(default_factory=Interval)
    gain: Interval = field(default_factory=Interval)
    held_out_rows: int = 0
    proposal: dict[str, Any] | None = None
    """The best rewritten rubric on the training split."""
    diagnosis: str = ""
    """The proposer's explanation of the judge's errors."""


@dataclass(kw_only=True)
class Refinements(AnalysisResult):
    """The outcomes for all rubrics."""

    rubrics: dict[str, Refinement]
    test_rows: int
    """The number of rows that were excluded because `fit` tests on them."""
    written: str | None = None
    """The path of the new rubric file, if any rubric improved."""

    def show(self) -> None:
        for name, refinement in self.rubrics.items():
            status = "improved" if refinement.kept else "unchanged"
            print_text(f"{name}: {status}. {refinement.why}", "bold")
            if refinement.proposal:
                title = (
                    f"{refinement.metric} on "
                    f"{format_count(refinement.held_out_rows, 'held-out row')}"
                )
                rows = [
                    ("Before", format_interval(refinement.before)),
                    ("After", format_interval(refinement.after)),
                    ("Gain", format_interval(refinement.gain, "+.3f")),
                ]
                print_table((title, "[95%]"), rows)
                print_text(f"Diagnosis: {refinement.diagnosis}")
                print_text(f"Proposed criteria: {refinement.proposal['criteria']}")
        print_text(f"Did not use {format_count(self.test_rows, 'test row')}.")
        print_text(f"Wrote {self.written}." if self.written else "No rubric file was written.")
        super().show()
