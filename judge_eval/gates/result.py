"""The result of `gate`: terminal output, JSON, JUnit XML and Markdown."""

import re
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from judge_core.formatting import format_count
from judge_eval.analysis import AnalysisResult
from judge_eval.display import (
    escape_markdown,
    format_markdown_table,
    print_table,
    print_text,
    to_single_line,
)
from judge_eval.gates.checks import Check, Outcome
from judge_eval.gates.snapshot import MetricsSnapshot

SIGNATURE = "judge gate"
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 4}
_OUTPUT_PREFIX = re.compile(
    rb'(## |<\?xml.*\s*<testsuites name="|\{\s*"written_by": ")judge gate[:"]'
)
_TABLE_HEADER = ("Outcome", "Rubric", "Check", "Measured")


@dataclass(kw_only=True)
class GateResult(AnalysisResult):
    """The checks of a gate and the metrics behind them."""

    checks: list[Check]
    snapshot: MetricsSnapshot

    @property
    def outcome(self) -> Outcome:
        """`fail` if any check failed, `pass` if all passed, and otherwise `inconclusive`."""
        outcomes = {check.outcome for check in self.checks}
        return "fail" if "fail" in outcomes else "pass" if outcomes == {"pass"} else "inconclusive"

    @property
    def exit_code(self) -> int:
        """The process exit code for `outcome`."""
        return EXIT_CODES[self.outcome]

    def to_dict(self) -> dict[str, Any]:
        return {
            "written_by": SIGNATURE,
            "outcome": self.outcome,
            "checks": [asdict(check) for check in self.checks],
            "notes": self.notes,
            "standing": self.snapshot.model_dump(
                mode="json", exclude_none=True, exclude={"verdict_file"}
            ),
        }

    def show(self) -> None:
        print_table(_TABLE_HEADER, self._format_rows())
        super().show()
        print_text(self._format_title(), "bold")

    def markdown(self) -> str:
        """Return a Markdown summary, such as for a pull request."""
        table = format_markdown_table(_TABLE_HEADER, self._format_rows())
        blocks = [f"## {self._format_title()}", table, *map(escape_markdown, self.notes)]
        return "\n\n".join(blocks) + "\n"

    def render_junit(self) -> str:
        """Return JUnit XML, in which an inconclusive check is `skipped`."""
        counts = Counter(check.outcome for check in self.checks)
        attributes = {
            "name": SIGNATURE,
            "tests": str(len(self.checks)),
            "failures": str(counts["fail"]),
            "errors": "0",
            "skipped": str(counts["inconclusive"]),
        }
        suites = ElementTree.Element("testsuites", attributes)
        suite = ElementTree.SubElement(suites, "testsuite", attributes)
        for check in self.checks:
            rubric, name, detail = map(to_single_line, (check.rubric, check.name, check.detail))
            case = ElementTree.SubElement(suite, "testcase", classname=rubric, name=name)
            if check.outcome != "pass":
                tag = "failure" if check.outcome == "fail" else "skipped"
                ElementTree.SubElement(case, tag, message=detail)
            ElementTree.SubElement(case, "system-out").text = detail
        ElementTree.indent(suites)
        return ElementTree.tostring(suites, "utf-8", xml_declaration=True).decode() + "\n"

    def _format_title(self) -> str:
        pass_count = sum(check.outcome == "pass" for check in self.checks)
        checks = format_count(len(self.checks), "check")
        return f"{SIGNATURE}: {self.outcome} ({pass_count} of {checks} passed)"

    def _format_rows(self) -> list[tuple[str, ...]]:
        return [
            (check.outcome.upper(), check.rubric, check.name, check.detail) for check in self.checks
        ]


def is_replaceable_output(path: Path) -> bool:
    """Return whether `path` is an empty file or a file that a gate wrote."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        prefix = file.read(100)
    return not prefix or bool(_OUTPUT_PREFIX.match(prefix))
