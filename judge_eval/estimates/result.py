"""The result of `estimate` and its terminal output."""

from dataclasses import dataclass

from judge_core.formatting import format_count
from judge_eval.analysis import AnalysisResult
from judge_eval.display import format_interval, print_table, print_text
from judge_eval.metrics.bootstrap import Interval


@dataclass(kw_only=True)
class Estimate:
    """One quantity of one rubric, by each estimator."""

    rubric: str
    kind: str
    quantity: str
    """`pass rate`, `mean score`, `win rate of SYSTEM` or `rate of LABEL`."""
    corrected: Interval
    """The reported estimate: `ppi` or `formula`, as named by `method`."""
    method: str
    why: str
    """The assumption of `method`."""
    ppi: Interval
    formula: Interval
    labels_alone: Interval
    """The mean of the labelled sample."""
    uncorrected: Interval
    """The judge's mean on the run."""
    tpr: Interval | None = None
    """Only for pass/fail rubrics. A positive is a failure."""
    tnr: Interval | None = None
    rows: int
    """The number of rows in the run, of which `answered` have a verdict."""
    answered: int
    labelled: int
    """The number of labelled rows, of which `labelled_answered` have a verdict."""
    labelled_answered: int
    labelled_groups: int

    def show(self) -> None:
        """Print the estimate to standard output."""
        spec = ".2f" if self.kind == "score" else ".1%"
        title = f"{self.rubric}: the {self.quantity} is {format_interval(self.corrected, spec)}"
        if self.tpr and self.corrected.value is not None:
            title += f", so {1 - self.corrected.value:.1%} fail"
        print_text(title, "bold")
        print_text(self.why)
        intervals = {
            "Prediction-powered (ppi)": self.ppi,
            "TPR/TNR formula" if self.tpr else "Formula": self.formula,
            "Labels only": self.labels_alone,
            "Judge only, uncorrected": self.uncorrected,
        }
        rows = [
            (name, format_interval(interval, spec), interval.reason or "")
            for name, interval in intervals.items()
        ]
        print_table(("Method", f"{self.quantity} [95%]", ""), rows)
        if self.tpr:
            tpr, tnr = format_interval(self.tpr, spec), format_interval(self.tnr, spec)
            print_text(f"TPR {tpr}, TNR {tnr}.")
        print_text(
            f"The judge answered {self.answered:,} of {self.rows:,} rows of the run, and "
            f"{self.labelled_answered:,} of {self.labelled:,} labelled rows "
            f"({format_count(self.labelled_groups, 'group')})."
        )
        print_text()


@dataclass(kw_only=True)
class Estimates(AnalysisResult):
    """The estimates for all rubrics."""

    estimates: list[Estimate]
    refused: dict[str, str]
    """Maps `rubric` or `rubric: quantity` to the reason why it has no estimate."""

    def show(self) -> None:
        for estimate in self.estimates:
            estimate.show()
        for name, reason in self.refused.items():
            print_text(f"No estimate for {name}. {reason}")
        super().show()
