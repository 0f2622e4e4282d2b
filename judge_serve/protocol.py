"""Request and response bodies of the HTTP API, shared by the server and `RemoteJudge`."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from judge_core.datasets.column_names import FIELD_BY_ALIAS, normalize_column_name
from judge_core.manifest import JudgeManifest
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.options import FeedbackMode

_Response = str | dict[str, Any] | list[dict[str, Any]] | None
_EXAMPLE_ITEM: dict[str, Any] = {"input": "What is 2 + 2?", "response": "4"}


class ItemFields(BaseModel):
    """One row of an items file. Unknown fields are ignored."""

    id: str | int | None = None
    rubric: str | dict[str, Any] | None = Field(
        None, description="A name or an inline rubric. By default, every rubric that fits."
    )
    input: str | list[dict[str, Any]] = Field(
        description="The request as text or as chat messages, or empty text if there is none."
    )
    system_prompt: str | None = None
    tools: list[dict[str, Any]] | None = Field(None, description="The agent's tool definitions.")
    response: _Response = None
    response_a: _Response = None
    response_b: _Response = None
    context: str | list[str] | None = None
    reference: str | list[str] | None = None
    variables: dict[str, str] | None = Field(
        None, description="Values for `{{ NAME }}` in a rubric."
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_aliases(cls, fields: Any) -> Any:
        """Reject column aliases: the file loader uses them, so ignoring them changes verdicts."""
        for name in fields if isinstance(fields, dict) else ():
            field = FIELD_BY_ALIAS.get(normalize_column_name(name))
            if field in ("context", "reference", "rubric", "system_prompt") and field not in fields:
                raise ValueError(f"send `{name}` as `{field}`")
        return fields

    def to_row(self) -> dict[str, Any]:
        """Return the item fields that are set."""
        return self.model_dump(include=set(ItemFields.model_fields), exclude_none=True)


class _JudgeSettings(BaseModel):
    judge: str | None = Field(None, description="Required when several judges are served.")
    feedback: FeedbackMode = Field(
        "none", description="Generate feedback after or before the verdict."
    )
    sample: int = Field(0, ge=0, lt=2**31, description="Above 0, an independent sample.")


class SingleRequest(_JudgeSettings, ItemFields):
    """One item. A field that is not listed here is rejected."""

    model_config = ConfigDict(extra="forbid", json_schema_extra={"examples": [_EXAMPLE_ITEM]})


class BatchRequest(_JudgeSettings):
    """Several items with the same settings."""

    model_config = ConfigDict(
        extra="forbid", json_schema_extra={"examples": [{"items": [_EXAMPLE_ITEM]}]}
    )

    items: list[ItemFields] = Field(min_length=1, fail_fast=True)


class BatchResponse(BaseModel):
    """The verdicts of a batch."""

    verdicts: list[Verdict] = Field(description="In the order of the items.")
    fingerprint: str = Field(description="A hash of the identity of the judge that responded.")


class JudgeInfo(BaseModel):
    """A served judge's identity, rubrics and batch size."""

    name: str
    identity: dict[str, Any]
    rubrics: Rubrics
    batch_size: int = Field(ge=1)
    takes_new_items: bool


class JudgeList(BaseModel):
    """The served judges."""

    judges: list[JudgeInfo]


class ManifestResponse(BaseModel):
    """A fitted judge's manifest in `card`; null for any other judge."""

    card: JudgeManifest | None = None


class HealthResponse(BaseModel):
    """The result of a liveness or readiness probe."""

    status: str


class ErrorDetail(BaseModel):
    """An error's message, and the lower-case name of its HTTP status."""

    message: str
    type: str


class ErrorResponse(BaseModel):
    """An error in OpenAI's format, so that its SDK shows the message."""

    error: ErrorDetail
