"""Parsing of a row's texts into item fields."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from judge_core.datasets.column_names import RESPONSE_FIELDS, format_names, normalize_column_name
from judge_core.datasets.columns import ColumnMapping
from judge_core.datasets.conversations import (
    Content,
    format_response,
    prepend_prompt,
    prepend_system_turns,
    simplify_conversation,
    split_at_first_response,
    split_shared_prefix,
    strip_prompt,
    to_conversation,
    unwrap_payload,
)
from judge_core.datasets.decoding import decode_container
from judge_core.datasets.errors import MissingColumnError
from judge_core.datasets.formats.base import ForeignFormat
from judge_core.datasets.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from judge_core.datasets.messages import (
    format_tool_definitions,
    has_tool_calls,
    parse_conversation,
)
from judge_core.datasets.rubric_lookup import resolve_rubric
from judge_core.datasets.values import Row, is_blank, parse_name, parse_text, to_json
from judge_core.errors import InputError
from judge_core.filesystem import hash_json
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric, Rubrics

_TOTALS = re.compile(r"\s*((grand )?totals?|sum|average|avg|mean|count|pass rate)\W*", re.I)
_SENTENCE = re.compile(r"[.!?\u3002]$|.{60}|(\s\S+){4}")


class _Texts(NamedTuple):
    prompt: Content | None
    response: Content | None
    pair: tuple[Content, Content] | None


@dataclass(slots=True)
class RowParser:
    """A row under its column mapping. Errors are InputErrors without a location.

    Attributes:
        cells: Values by column name.
        values: Values by field.
        is_sheet: Whether the source cannot distinguish an empty string from a missing value.
        format: The foreign format that the row was converted from.
        needs_labels: Whether the caller reads labels as well as items.
        chosen_label: The side that holds `chosen`, in a row with `chosen` and `rejected`.
        warnings: Messages that the reader logs once per table, with a row count.
    """

    cells: Mapping[str, Any]
    mapping: ColumnMapping
    values: Row
    is_sheet: bool
    format: ForeignFormat | None = None
    needs_labels: bool = False
    chosen_label: str | None = None
    warnings: set[str] = field(default_factory=set)

    def parse_item_fields(self, rubrics: Rubrics) -> list[tuple[Rubric, Row]]:
        """Return each applicable rubric with the keyword arguments of its Item, except `id`."""
        texts = self._parse_texts()
        if (
            self.is_sheet
            and texts.response is None
            and self.values.keys().isdisjoint(RESPONSE_FIELDS)
        ):
            has_input = "input" in self.values or "input" in self.mapping.disabled_fields
            missing_fields = ["response"] if has_input else ["input", "response"]
            raise MissingColumnError(
                self.mapping.describe_missing(missing_fields, needs_labels=self.needs_labels)
            )
        applicable = self._select_rubrics(
            rubrics, texts.response is not None, texts.pair is not None
        )
        if texts.prompt is None and any(rubric.kind != "rule" for rubric in applicable):
            self._validate_missing_input()
        shared_fields: Row = {
            "context": self._parse_documents("context"),
            "reference": self._parse_documents("reference"),
            "group": parse_name(self.values.get("group")) or "",
            "extra": {name: self.cells[name] for name in self.mapping.extra_columns},
        }
        if self.is_sheet:
            has_response = bool(texts.response or any(texts.pair or ()))
            self._validate_filled(bool(texts.prompt or shared_fields["context"]), has_response)
        system_prompt, tools = self.values.get("system_prompt"), self.values.get("tools")
        if "tools" in self.values and format_tool_definitions(tools) is None:
            shared_fields["extra"][self.mapping.fields["tools"]] = tools
        if system := parse_name(self.values.get("system")):
            system_prompt = self._resolve_system(system, texts, shared_fields) or system_prompt
        if applicable and isinstance(texts.prompt, tuple) and not shared_fields["group"]:
            # Both scopes take the group of the opening turns, so that no split separates them.
            opening, remainder = split_at_first_response(texts.prompt)
            if remainder and any(rubric.scope == "conversation" for rubric in rubrics.values()):
                opening_item = Item(
                    id="", rubric=applicable[0], input=opening, context=shared_fields["context"]
                )
                shared_fields["group"] = opening_item.input_hash if opening else ""

        results = []
        for rubric in applicable:
            prompt, responses = self._split_turns(texts, rubric)
            if system_prompt or tools:
                prompt = prepend_system_turns(prompt, system_prompt, tools)
            fields = {**shared_fields, "input": prompt}
            if rubric.is_pairwise:
                fields["response_a"], fields["response_b"] = responses
                for name in ("system_a", "system_b"):
                    fields[name] = parse_name(self.values.get(name))
            else:
                fields["response"], fields["system"] = responses[0], system
            if rubric.variable_names:
                fields["variables"] = self._parse_variables(rubric)
            if sum(map(len, list_judged_texts(fields))) > MAX_ROW_CHARACTERS:
                raise InputError(ROW_TOO_LONG)
            if not (prompt or fields["context"] or fields["group"]):
                # Rows without an input must not all fall into the group of the empty input.
                fields["group"] = hash_json(sorted(responses))
            results.append((rubric, fields))
        return results

    def _parse_variables(self, rubric: Rubric) -> tuple[tuple[str, str], ...]:
        """Only extra columns can be inserted, so that a label cannot reach the prompt."""
        cells = {column: self.cells[column] for column in self.mapping.extra_columns}
        nested = decode_container(cells.get("variables"))
        values = {normalize_column_name(column): value for column, value in cells.items()} | cells
        values |= nested if isinstance(nested, dict) else {}
        variables = []
        for name in rubric.variable_names:
            if name not in values:
                raise InputError(
                    f"rubric {rubric.name!r} uses {{{{ {name} }}}}, which is not among the row's "
                    f"extra columns ({format_names(list(cells))}). Add the column, or write "
                    f"\\{{{{ {name} }}}} for literal text."
                )
            value = values[name]
            text = to_json(value) if isinstance(value, dict | list) else parse_text(value)
            if text is None or is_blank(text):
                raise InputError(f"{name!r} is blank, but rubric {rubric.name!r} uses it.")
            variables.append((name, text))
        return tuple(variables)

    def _parse_content(self, field_name: str) -> Content | None:
        value = self.values.get(field_name)
        if value is None or isinstance(value, str):
            return value
        if not isinstance(value, dict | list):
            return parse_text(value)
        if (content := unwrap_payload(value)) is not None:
            return content
        if field_name == "input" and isinstance(value, list):
            return parse_conversation(value)
        return self._serialize_with_warning(field_name, value)

    def _parse_documents(self, field_name: str) -> tuple[str, ...]:
        if (value := self.values.get(field_name)) is None:
            return ()
        texts = []
        for document in value if isinstance(value, list) else [value]:
            match document:
                case {"page_content": str(text)} | {"kwargs": {"page_content": str(text)}}:
                    texts.append(text)
                case dict() | list():
                    content = unwrap_payload(document)
                    if content is None:
                        content = self._serialize_with_warning(field_name, document)
                    texts.append(format_response(content))
                case _:
                    texts.append(parse_text(document) or "")
        return tuple(text for text in texts if not is_blank(text))

    def _serialize_with_warning(self, field_name: str, value: Any) -> str:
        column = self.mapping.fields[field_name]
        self.warnings.add(
            f"{column!r} holds an object or a list, which the judge sees as JSON text. To select "
            f"a part of it, use a JMESPath expression: --column {field_name}={column}.KEY."
        )
        return to_json(value)

    def _parse_texts(self) -> _Texts:
        prompt, response = self._parse_content("input"), self._parse_content("response")
        if column := self.mapping.prompt_column:
            prefix = unwrap_payload(self.cells[column]) or parse_text(self.cells[column])
            if isinstance(prompt, tuple) or isinstance(prefix, tuple):
                prompt = prepend_prompt(None if is_blank(prefix) else prefix, prompt)
            else:
                prompt = "\n\n".join(text for text in (prefix, prompt) if text and text.strip())
        a, b = self._parse_content("response_a"), self._parse_content("response_b")
        if a is not None and b is not None:
            return _Texts(prompt, response, (a, b))
        if self.values.get("chosen") is not None and self.values.get("rejected") is not None:
            return self._parse_preference(prompt, response)
        if not isinstance(prompt, tuple):
            return _Texts(prompt, response, None)
        if prompt[-1].role == "assistant":
            # Logs often hold the response twice: in its column and as the last turn.
            is_repeated = response in (prompt[-1].content, prompt[-1:])
            if response is None or (is_repeated and not self.mapping.is_canonical):
                return _Texts(simplify_conversation(prompt[:-1]), prompt[-1].content, None)
        elif response is None and self.values.keys().isdisjoint(RESPONSE_FIELDS):
            # A trace that ends on a user or tool turn has no last response to judge.
            leading_turns, remainder = split_at_first_response(prompt)
            if remainder:
                return _Texts(leading_turns, remainder, None)
        return _Texts(prompt, response, None)

    def _parse_preference(self, prompt: Content | None, response: Content | None) -> _Texts:
        chosen, rejected = (self._parse_content(name) or "" for name in ("chosen", "rejected"))
        if isinstance(chosen, tuple) and isinstance(rejected, tuple):
            shared, chosen, rejected = split_shared_prefix(chosen, rejected)
            prompt = prepend_prompt(prompt, shared) if shared else prompt
        if not (isinstance(chosen, str) and isinstance(rejected, str)):
            raise InputError("`chosen` and `rejected` must both be text or both be messages.")
        # If `chosen` were always A, a position-biased judge would look perfect.
        a, b = sorted((chosen, rejected), key=lambda text: hash_json([str(prompt), text.strip()]))
        self.chosen_label = "A" if a == chosen else "B"
        return _Texts(prompt, response, (a, b))

    def _split_turns(self, texts: _Texts, rubric: Rubric) -> tuple[Content, list[str]]:
        """Return the input and the responses that `rubric` judges."""
        prompt = texts.prompt or ""
        if isinstance(prompt, str) and isinstance(texts.response, str) and not rubric.is_pairwise:
            return prompt, [texts.response]
        contents = (texts.pair if rubric.is_pairwise else None) or (texts.response or "",)
        if isinstance(prompt, tuple) and rubric.scope == "conversation":
            leading_turns, remainder = split_at_first_response(prompt)
            if remainder:
                final_turns = [to_conversation(content, "assistant") for content in contents]
                return leading_turns, [
                    format_response(remainder + strip_prompt(turns, prompt))
                    for turns in final_turns
                ]
        elif not (rubric.is_pairwise or self.mapping.is_canonical) and has_tool_calls(prompt):
            self.warnings.add(
                f"rubric {rubric.name!r} judges only the last response of an agent trace, with "
                "the tool calls as its input. To judge the whole trace, add "
                "`scope: conversation` to the rubric."
            )
        return prompt, [
            text if isinstance(text, str) else format_response(strip_prompt(text, prompt))
            for text in contents
        ]

    def _resolve_system(self, system: str, texts: _Texts, shared_fields: Row) -> str | None:
        """Return `system` if it is a system prompt instead of the name of the response's author."""
        column = self.mapping.fields["system"]
        if texts.response is None:
            if self.chosen_label and column == "system" and "system_prompt" not in self.values:
                return system
            shared_fields["extra"][column] = self.values["system"]
        if _SENTENCE.search(system):
            self.warnings.add(
                f"no judge sees {column!r}, which names the model that wrote the response. If it "
                f"holds a system prompt, add --column system_prompt={column}."
            )
        return None

    def _validate_missing_input(self) -> None:
        if "input" in self.mapping.disabled_fields:
            return
        if self.is_sheet and "input" not in self.values:
            raise MissingColumnError(
                self.mapping.describe_missing(["input"], needs_labels=self.needs_labels)
            )
        raise InputError(
            f"there is no input among {format_names(self.mapping.names)}. Add it, or name its "
            "column with --column input=COLUMN (input=none if there is no input)."
        )

    def _validate_filled(self, has_input: bool, has_response: bool) -> None:
        if not (has_input or has_response):
            raise InputError("the row has no input and no response. Fill it in or remove it.")
        if not has_response and any(_TOTALS.fullmatch(str(cell)) for cell in self.cells.values()):
            raise InputError("this looks like a row of totals. Remove it.")
        is_exported = self.mapping.is_canonical and parse_name(self.values.get("group"))
        if not (has_input or is_exported or "input" not in self.values):
            raise InputError(
                "the input is blank. If it repeats the row above, fill it in; if no row has "
                "an input, use --column input=none."
            )

    def _select_rubrics(self, rubrics: Rubrics, is_single: bool, is_pair: bool) -> list[Rubric]:
        if not (is_single or is_pair):
            raise InputError(self._describe_missing_response())
        rubric_value = self.values.get("rubric")
        if isinstance(rubric_value, Rubric | dict) or parse_name(rubric_value):
            rubric = resolve_rubric(rubric_value, rubrics)
            has_columns = is_pair if rubric.is_pairwise else is_single
            # In a sheet of pairs and single responses, the text may be in the wrong columns.
            is_misplaced = is_single and is_pair and not self._is_filled(rubric.is_pairwise)
            if not has_columns or (is_misplaced and self._is_filled(not rubric.is_pairwise)):
                required = "response_a and response_b" if rubric.is_pairwise else "one `response`"
                raise InputError(f"rubric {rubric.name!r} needs {required}. Correct the row.")
            return [rubric]
        if is_single and is_pair and self.is_sheet:
            is_pair = self._is_filled(pairwise=True)
            is_single = self._is_filled(pairwise=False) or not is_pair
        applicable = [r for r in rubrics.values() if (is_pair if r.is_pairwise else is_single)]
        if not applicable:
            raise InputError(
                f"no rubric fits {'a pair' if is_pair else 'a single response'}: "
                f"it needs a {'pairwise' if is_pair else 'pointwise'} rubric, and those in use are "
                f"[{', '.join(rubrics)}]. Add one with --rubrics, or in the row's `rubric`."
            )
        return applicable

    def _is_filled(self, pairwise: bool) -> bool:
        names = RESPONSE_FIELDS[1:] if pairwise else ("response",)
        return not all(is_blank(self.values.get(name)) for name in names)

    def _describe_missing_response(self) -> str:
        for name in RESPONSE_FIELDS:
            if name in self.values and parse_text(self.values[name]) is None:
                return f'`{name}` is null. Fill it in; an empty response is written "".'
        return (
            "there is no response (or response_a and response_b) among "
            f"{format_names(self.mapping.names)}. Add it, or name its column with "
            "--column response=COLUMN."
        )


def list_judged_texts(fields: Mapping[str, Any]) -> list[str]:
    """Return the texts in an item's `fields` that a judge sees, with "" between the sections."""
    prompt = fields["input"]
    if not isinstance(prompt, str):
        prompt = "\n".join(f"{turn.role}: {turn.content}" for turn in prompt)
    names = ("response",) if "response" in fields else ("response_a", "response_b")
    return [
        prompt,
        *fields["context"],
        "",
        *fields["reference"],
        "",
        *map(fields.__getitem__, names),
        *(value for _, value in fields.get("variables", ())),
    ]
