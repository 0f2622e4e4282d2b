"""The result of `audit` and its terminal output."""

from dataclasses import dataclass, field
from typing import Any, Self

from judge_eval.analysis import AnalysisResult
from judge_eval.display import format_interval, print_table, print_text, truncate_text
from judge_eval.metrics.bootstrap import Interval

MAX_INPUT_CHARACTERS = 80


@dataclass(kw_only=True)
class Finding:
    """The result of one bias test on one rubric."""

    effect: Interval = field(default_factory=Interval)
    """The effect size as a fraction of the rubric's range: 0.1 is 10 points."""
    flagged: bool = False
    meaning: str = ""
    """A description of what `effect` measures."""
    rows: int = 0
    """The number of rows tested."""
    answered: int = 0
    """The number of rows for which every required verdict succeeded."""
    examples: list[dict[str, Any]] = field(default_factory=list)
    """The rows with the largest effect."""

    @classmethod
    def from_skip_reason(cls, reason: str) -> Self:
        """Return the finding of a test that was skipped for `reason`."""
        return cls(effect=Interval(reason=reason))

    @property
    def outcome(self) -> str:
        """The status shown in the terminal table."""
        if self.effect.low is None:
            return "not tested"
        return "FLAGGED" if self.flagged else "not flagged"


@dataclass(kw_only=True)
class Audit(AnalysisResult):
    """The findings of all bias tests."""

    judge: dict[str, Any]
    """The judge's identity."""
    rubrics: dict[str, dict[str, Finding]]
    """Findings by rubric name, then by test name."""

    def show(self) -> None:
        header = ("Test", "Result", "Effect [95%]", "Answered", "What it measures")
        for rubric_name, findings in self.rubrics.items():
            rows = [_format_row(test, finding) for test, finding in findings.items()]
            print_table(header, rows, rubric_name)
            for test, finding in findings.items():
                if finding.flagged:
                    _print_examples(test, finding)
        super().show()


def _format_row(test: str, finding: Finding) -> tuple[str, ...]:
    answered = f"{finding.answered:,} of {finding.rows:,}" if finding.rows else ""
    description = finding.effect.reason or finding.meaning
    return test, finding.outcome, format_interval(finding.effect, "+.1%"), answered, description


def _print_examples(test: str, finding: Finding) -> None:
    print_text(f"Examples of {test}:", "bold")
    for example in finding.examples:
        labels = ", ".join(f"{name}: {label}" for name, label in example["verdicts"].items())
        input_text = truncate_text(example["input"], MAX_INPUT_CHARACTERS)
        print_text(f"{example['id']} ({labels}) {input_text}")
    print_text()
