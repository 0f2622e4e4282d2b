"""Renders a verdict as the text of a chat completion, according to `response_format`."""

import json
from typing import Any, Literal

from pydantic import BaseModel, Field

from judge_core.schema.rubric import Label, Rubric
from judge_core.schema.verdict import Verdict
from judge_serve.server.limits import HttpError

_LABEL_NAMES = ("label", "verdict", "grade", "result", "choice", "winner", "answer")
_SCORE_NAMES = ("score", "rating")
_PASS_NAMES = ("pass", "passed")
_FEEDBACK_NAMES = ("feedback", "reason", "reasoning", "explanation", "rationale", "critique")
_JSON_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, str: {"string"}}


class SchemaProperty(BaseModel):
    """The type and the allowed values of one property of a JSON schema."""

    type: str | list[str] | None = None
    enum: list[str | int | float | bool | None] | None = None


class ObjectSchema(BaseModel):
    """The JSON schema of an object."""

    properties: dict[str, SchemaProperty] = {}
    required: list[str] = []


class NamedSchema(BaseModel):
    """The `json_schema` field of `response_format`."""

    name: str = ""
    definition: ObjectSchema = Field(alias="schema")


class ResponseFormat(BaseModel):
    """OpenAI's `response_format`. The properties of a schema are filled by name."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @property
    def properties(self) -> dict[str, SchemaProperty]:
        """The schema's properties, or none without a schema."""
        return self.json_schema.definition.properties if self.json_schema else {}

    @property
    def requires_feedback(self) -> bool:
        """Whether the schema has a property for feedback."""
        return any(name.lower() in _FEEDBACK_NAMES for name in self.properties)

    def format_reply(self, rubric: Rubric, verdict: Verdict) -> str:
        """Render `verdict`. Raises HttpError if it cannot fill the schema."""
        if self.type == "text":
            return "\n\n".join(filter(None, [str(verdict.label), verdict.feedback]))
        values = _get_property_values(rubric, verdict)
        if self.type == "json_object":
            common = {name: values[name] for name in ("pass", "score", "reason") if name in values}
            return json.dumps(common | verdict.to_row())
        reply = {
            name: value
            for name, schema in self.properties.items()
            if (value := convert_value(values.get(name.lower()), verdict.label, schema)) is not None
        }
        required = self.json_schema.definition.required if self.json_schema else []
        if not reply or not reply.keys() >= set(required):
            raise HttpError(
                422,
                f"A verdict of {rubric.name} cannot fill this schema. Name its properties from: "
                f"{', '.join(values)}; an enum needs: {', '.join(map(str, rubric.labels))}.",
            )
        return json.dumps(reply)


def convert_value(value: Any, label: Label | float | None, schema: SchemaProperty) -> Any:
    """Convert `value` to the type of `schema`, or return None if that is impossible.

    Where `schema` needs a discrete value, a fractional score is replaced by `label`.
    """
    if value is None:
        return None
    if isinstance(value, float) and (schema.enum or schema.type == "integer"):
        value = round(float(label or 0))
    if schema.enum is not None:
        matches = (option for option in schema.enum if str(option).lower() == str(value).lower())
        return next(matches, None)
    types = [schema.type] if isinstance(schema.type, str) else schema.type
    if types is None or _JSON_TYPES[type(value)].intersection(types):
        return value
    return str(value) if "string" in types else None


def _get_property_values(rubric: Rubric, verdict: Verdict) -> dict[str, Any]:
    values: dict[str, Any] = dict.fromkeys(_LABEL_NAMES, verdict.label)
    values |= dict.fromkeys(_FEEDBACK_NAMES, verdict.feedback or "")
    if rubric.kind == "score":
        score = verdict.label if verdict.score is None else verdict.score
        values |= dict.fromkeys(_SCORE_NAMES, score)
    elif rubric.kind in ("pass_fail", "rule"):
        values |= dict.fromkeys(_PASS_NAMES, verdict.label == "pass")
        values |= dict.fromkeys(_SCORE_NAMES, int(verdict.label == "pass"))
    return values
