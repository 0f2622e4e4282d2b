"""The `Report` class and its terminal, JSON, Markdown and HTML renderers."""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

import jinja2
from pydantic_core import to_json

from judge_core.filesystem import write_text_atomic
from judge_core.formatting import format_count
from judge_eval.display import (
    escape_markdown,
    format_bounds,
    format_markdown_table,
    format_number,
    print_table,
    print_text,
    replace_unprintable,
    to_single_line,
)
from judge_eval.judge_results import JudgeResults, get_verdict_path
from judge_eval.report import charts, tables
from judge_eval.report.schema import JsonObject

_STYLES = {
    "use": "bold green",
    "cascade": "bold green",
    "keep": "bold red",
    "too_few_labels": "bold yellow",
    "better": "green",
    "worse": "red",
}


@dataclass
class Report:
    """An evaluation report.

    Attributes:
        data: The content of report.json.
        judge_results: The verdicts that `data` was computed from, by judge name.
    """

    data: JsonObject = field(repr=False)
    judge_results: Mapping[str, JudgeResults] = field(default_factory=dict, repr=False)

    def save(self, directory: str | Path, verdicts: bool = True) -> None:
        """Write the report files to `directory`, and live judges' verdicts if `verdicts`."""
        directory = Path(directory)
        for name, results in self.judge_results.items():
            if verdicts and not results.is_recorded:
                results.save(get_verdict_path(directory, name))
        content = to_json(self.data, indent=1, inf_nan_mode="null").decode()
        write_text_atomic(directory / "report.json", content)
        write_text_atomic(directory / "report.md", self.render_markdown())
        write_text_atomic(directory / "report.html", self.render_html())

    def show(self) -> None:
        """Print the recommendations, each rubric's metrics, and the warnings and notes."""
        for key, recommendation in self.data["recommendations"].items():
            print_text(f"{key}: {recommendation['claim']}", _STYLES[recommendation["outcome"]])
            for text in (*recommendation["evidence"], *recommendation["details"]):
                print_text(text)
            if recommendation["cascade"]:
                print_text(recommendation["cascade"]["command"], "cyan")
            print_text()
        for text in self.data["costs"]["summary"]:
            print_text(text)
        print_text(f"Rule: {self.data['rule']}", "dim")
        print_text()
        for key in self.data["rubrics"]:
            table = tables.build_summary_table(self.data, key)
            print_table(table.header, table.text_rows, table.title)
            for statement in self._get_statements(key):
                print_text(statement["claim"], _STYLES.get(statement["outcome"], ""))
                print_text(statement["evidence"])
                print_text()
        for warning in self.data["warnings"]:
            print_text(f"Warning: {warning['text']}", "yellow")
        for note in self.data["notes"]:
            print_text(f"Note: {note}", "dim")

    def render_markdown(self) -> str:
        """Return the content of report.md, which quotes no prompt or response."""
        return "\n\n".join(self._iter_markdown_blocks()) + "\n"

    def render_html(self) -> str:
        """Return the content of report.html, a self-contained page."""
        script = (files("judge_eval.report") / "templates/page.js").read_text(encoding="utf-8")
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("judge_eval.report"),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            undefined=jinja2.StrictUndefined,
        )
        environment.policies["json.dumps_kwargs"] = {}
        environment.filters |= {
            "format_number": format_number,
            "format_bounds": format_bounds,
            "format_count": format_count,
        }
        page = environment.get_template("page.html.jinja").render(
            data=self.data,
            tables=tables,
            charts=charts,
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        return replace_unprintable(page)

    def _get_statements(self, key: str) -> list[JsonObject]:
        return [statement for statement in self.data["answer"] if statement["rubric"] == key]

    def _iter_markdown_blocks(self) -> Iterator[str]:
        data = self.data
        yield f"# Can {escape_markdown(data['subject'])} be trusted?"
        yield (
            f"{format_count(data['rows'], 'row')} in {format_count(data['groups'], 'group')}. "
            "Brackets hold 95% intervals."
        )
        yield "## Recommendation"
        for key, recommendation in data["recommendations"].items():
            yield f"**{escape_markdown(key)}: {escape_markdown(recommendation['claim'])}**"
            texts = [*recommendation["evidence"], *recommendation["details"]]
            yield "\n".join(f"- {escape_markdown(text)}" for text in texts)
            if recommendation["cascade"]:
                yield "Write the cascade with:"
                yield f"    {to_single_line(recommendation['cascade']['command'])}"
        yield from map(escape_markdown, [*data["costs"]["summary"], f"Rule: {data['rule']}"])
        warnings = [warning["text"] for warning in data["warnings"]]
        for title, texts in (("Warnings", warnings), ("Notes", data["notes"])):
            if texts:
                yield f"## {title}"
                yield "\n".join(f"- {escape_markdown(text)}" for text in texts)
        for key in data["rubrics"]:
            yield f"## {escape_markdown(tables.format_rubric_title(data, key))}"
            if statements := self._get_statements(key):
                yield "\n".join(map(_render_markdown_statement, statements))
            for build_tables in (tables.build_rubric_tables, tables.build_slice_tables):
                for table in build_tables(data, key):
                    yield from _render_markdown_table(table, "###")
        yield from _render_markdown_table(tables.build_cost_table(data), "##")


def _render_markdown_statement(statement: JsonObject) -> str:
    return f"- **{escape_markdown(statement['claim'])}** {escape_markdown(statement['evidence'])}"


def _render_markdown_table(table: tables.Table, heading_marker: str) -> Iterator[str]:
    yield f"{heading_marker} {escape_markdown(table.title)}"
    if table.caption:
        yield table.caption
    yield format_markdown_table(table.header, table.text_rows)
