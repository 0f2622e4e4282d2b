"""OpenAI-compatible routes, which let a judge replace a grader model."""

import json
import math
import time
import uuid
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import from_json

from judge_core.filesystem import validate_model
from judge_core.schema.calibration import MIN_PROBABILITY
from judge_core.schema.verdict import Usage, Verdict
from judge_serve.options import FeedbackMode
from judge_serve.protocol import ItemFields
from judge_serve.server.graders import deepeval, mlflow, promptfoo
from judge_serve.server.graders.base import GradingTask
from judge_serve.server.limits import HttpError
from judge_serve.server.response_format import ResponseFormat
from judge_serve.server.scheduler import BatchKey
from judge_serve.server.service import JudgeService


class TextPart(BaseModel):
    """A text part of a message's content."""

    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    """One message of a chat completion request."""

    role: str
    content: str | list[TextPart] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        """The content as one string."""
        if isinstance(self.content, list):
            return "\n".join(part.text for part in self.content)
        return self.content or ""


class StreamOptions(BaseModel):
    """With `include_usage`, a stream ends with a chunk of token counts."""

    include_usage: bool = False


class ChatRequest(BaseModel):
    """Sampling settings are accepted and ignored, since a verdict is not sampled."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"model": "judge", "messages": [{"role": "assistant", "content": "4"}]}]
        }
    )

    model: str = Field(description="JUDGE or JUDGE/RUBRIC, as listed by /v1/models.")
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    n: Literal[1] | None = None
    tools: list[Any] | None = Field(None, max_length=0, description="A judge calls no tools.")
    feedback: FeedbackMode | None = Field(None, description="By default, if the format needs it.")


def build_chat_router(service: JudgeService) -> APIRouter:
    """Return the routes that expose the judges of `service` as chat models."""
    router = APIRouter(prefix="/v1", tags=["OpenAI-compatible"])
    start_time = int(time.time())
    models: dict[str, tuple[str, str | None]] = {}
    for name, judge in service.judges.items():
        models[name] = (name, None)
        models |= {f"{name}/{rubric}": (name, rubric) for rubric in judge.rubrics}

    def resolve_model(model: str) -> tuple[str, str | None]:
        if model not in models:
            raise HttpError(404, f"`model` must be one of: {', '.join(models)}.")
        return models[model]

    @router.get("/models")
    async def list_models() -> dict[str, Any]:
        """List each judge, alone and with each of its rubrics."""
        return {"object": "list", "data": [await get_model(model) for model in models]}

    @router.get("/models/{model:path}")
    async def get_model(model: str) -> dict[str, Any]:
        resolve_model(model)
        return {"id": model, "object": "model", "created": start_time, "owned_by": "judgesmith"}

    @router.post("/chat/completions", responses={200: {"content": {"text/event-stream": {}}}})
    async def create_completion(body: ChatRequest, request: Request) -> Response:
        """Judge the last message, an item sent as JSON, or an evaluation tool's grading prompt."""
        judge_name, rubric_name = resolve_model(body.model)
        response_format = body.response_format or ResponseFormat()
        row = _parse_item(body.messages)
        task = None if row else _parse_grading_prompt(body.messages, response_format)
        if isinstance(task, str):
            return _build_completion(body, task, None)
        # Calibration does not cover a whole prompt as the response, or a missing input.
        is_in_distribution = bool(row or (task and task.fields.get("input")))
        if task:
            rubric = task.resolve_rubric(service.judges[judge_name].rubrics)
            row = {"input": "", **task.fields, "rubric": rubric}
        row = row or _parse_conversation(body.messages)
        item = service.parse_single_item(
            judge_name, row | {"rubric": rubric_name} if rubric_name else row
        )
        format_reply = task.format_reply if task else response_format.format_reply
        # A format that some label cannot fill is rejected before any inference.
        for label in item.rubric.labels:
            format_reply(item.rubric, Verdict(id=item.id, rubric=item.rubric.name, label=label))
        feedback = body.feedback or (
            "after" if task or response_format.requires_feedback else "none"
        )
        [verdict] = await service.judge_items(request, BatchKey(judge_name, feedback), [item])
        if verdict.label is None:
            raise HttpError(422, f"The judge returned no verdict: {verdict.error}")
        if verdict.calibrated and not is_in_distribution:
            verdict = verdict.model_copy(update={"calibrated": False})
        return _build_completion(body, format_reply(item.rubric, verdict), verdict)

    return router


def _parse_item(messages: list[ChatMessage]) -> dict[str, Any] | None:
    """Return the row of a conversation, or of an item sent as JSON in the last user message."""
    if messages[-1].role in ("assistant", "tool"):
        return _parse_conversation(messages)
    if messages[-1].role != "user":
        return None
    try:
        fields = from_json(messages[-1].text, allow_inf_nan=False)
    except ValueError:
        return None
    if not isinstance(fields, dict) or not {"response", "response_a"} & fields.keys():
        return None
    return validate_model(ItemFields, fields, "the last message").to_row()


def _parse_conversation(messages: list[ChatMessage]) -> dict[str, Any]:
    """Return a row whose response is the last of `messages`."""
    *earlier, last = messages
    if len(earlier) == 1 and earlier[0].role == "user" and not last.tool_calls:
        return {"input": earlier[0].text, "response": last.text}
    turns = [
        message.model_dump(exclude_none=True) | {"content": message.text} for message in messages
    ]
    if last.tool_calls or last.role == "tool":
        return {"input": turns}
    return {"input": turns[:-1] or "", "response": last.text}


def _parse_grading_prompt(
    messages: list[ChatMessage], response_format: ResponseFormat
) -> GradingTask | str | None:
    texts = [message.text for message in messages]
    prompt = "\n".join(texts).strip()
    return (
        mlflow.parse_prompt(texts, response_format)
        or promptfoo.parse_prompt(prompt)
        or deepeval.parse_prompt(prompt)
    )


def _build_completion(body: ChatRequest, text: str, verdict: Verdict | None) -> Response:
    token_counts = (verdict and verdict.usage) or Usage()
    usage = {
        "prompt_tokens": token_counts.input_tokens,
        "completion_tokens": token_counts.output_tokens,
        "total_tokens": token_counts.input_tokens + token_counts.output_tokens,
    }
    metadata = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": body.model,
    }
    message = {"role": "assistant", "content": text}
    logprobs = _build_logprobs(verdict, body.top_logprobs) if verdict and body.logprobs else None
    choice = {"index": 0, "finish_reason": "stop", "logprobs": logprobs}
    extra_fields = {"verdict": verdict and verdict.to_row()}
    if not body.stream:
        completion = {"object": "chat.completion", "choices": [choice | {"message": message}]}
        return JSONResponse(metadata | completion | {"usage": usage} | extra_fields)
    chunks: list[dict[str, Any]] = [{"choices": [choice | {"delta": message}], **extra_fields}]
    if body.stream_options and body.stream_options.include_usage:
        chunks.append({"choices": [], "usage": usage})
    events = [
        json.dumps(metadata | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks
    ]
    text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
    return Response(text, media_type="text/event-stream")


def _build_logprobs(verdict: Verdict, top_count: int | None) -> dict[str, Any] | None:
    """Return the label as one token, with the other labels as its alternatives."""
    if not (probs := verdict.probs):
        return None

    def build_entry(label: str) -> dict[str, Any]:
        logprob = math.log(max(probs.get(label, 0), MIN_PROBABILITY))
        return {"token": label, "logprob": logprob, "bytes": list(label.encode())}

    top_labels = sorted(probs, key=probs.__getitem__, reverse=True)[: top_count or 0]
    return {
        "content": [
            build_entry(str(verdict.label)) | {"top_logprobs": list(map(build_entry, top_labels))}
        ]
    }
