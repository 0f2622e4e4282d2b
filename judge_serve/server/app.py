"""The FastAPI application and its native routes."""

import asyncio
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from judge_core.errors import InputError
from judge_core.filesystem import hash_json
from judge_core.schema.verdict import Verdict
from judge_serve import protocol
from judge_serve.server.limits import HttpError
from judge_serve.server.metrics import MetricsMiddleware
from judge_serve.server.middleware import (
    PUBLIC_PATHS,
    STATIC_PATH,
    AccessMiddleware,
    build_error_response,
)
from judge_serve.server.openai_routes import build_chat_router
from judge_serve.server.scheduler import BatchKey
from judge_serve.server.service import JudgeService

_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": protocol.ErrorResponse, "description": description}
    for status, description in {
        400: "The body is not JSON.",
        401: "The API key is missing or invalid.",
        403: "A cross-site request, or a Host that is not loopback.",
        404: "No such judge.",
        408: "The body timed out.",
        413: "The request is too large.",
        422: "The request is not valid.",
        429: "The server is at capacity.",
        503: "The judges are loading, or an engine failed.",
    }.items()
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; form-action 'none'; frame-ancestors 'none'"
)
_TIMED_ROUTES = ("/v1/judge", "/v1/judge/batch", "/v1/chat/completions")


def build_app(service: JudgeService, api_key: str | None) -> ASGIApp:
    """Return the ASGI application for `service`, which requires `api_key` unless it is None."""
    app = FastAPIOffline(
        title="judgesmith",
        version=version("judgesmith"),
        redoc_url=None,
        static_url=STATIC_PATH,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.include_router(_build_judging_router(service), responses=_ERROR_RESPONSES)
    app.include_router(build_chat_router(service), responses=_ERROR_RESPONSES)
    app.include_router(_build_operations_router(service))
    for error_class in (HttpError, InputError, RequestValidationError, HTTPException):
        app.add_exception_handler(error_class, _handle_error)
    if api_key:
        _add_security_scheme(app)
    app.add_middleware(AccessMiddleware, api_key=api_key, limits=service.limits)
    return MetricsMiddleware(app, service.scheduler.metrics, _TIMED_ROUTES)


def _build_judging_router(service: JudgeService) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["Judging"])
    judge_infos = {
        name: protocol.JudgeInfo(
            name=name,
            identity=judge.identity,
            rubrics=judge.rubrics,
            batch_size=min(judge.batch_size, service.limits.max_request_items),
            takes_new_items=judge.accepts_new_items,
        )
        for name, judge in service.judges.items()
    }
    fingerprints = {name: hash_json(info.identity) for name, info in judge_infos.items()}

    @router.post("/judge", response_model=Verdict)
    async def judge_item(body: protocol.SingleRequest, request: Request) -> Response:
        """Judge one item. An item that cannot be judged gets `label: null`."""
        batch_key = BatchKey(service.resolve_judge_name(body.judge), body.feedback, body.sample)
        [verdict] = await service.judge_items(
            request, batch_key, [service.parse_single_item(batch_key.judge_name, body.to_row())]
        )
        return JSONResponse(verdict.to_row())

    @router.post("/judge/batch", response_model=protocol.BatchResponse)
    async def judge_batch(body: protocol.BatchRequest, request: Request) -> Response:
        """Judge several items. An item without `rubric` gets every rubric that fits."""
        batch_key = BatchKey(service.resolve_judge_name(body.judge), body.feedback, body.sample)
        service.validate_item_count(len(body.items))
        rows = [item.to_row() for item in body.items]
        items = await asyncio.to_thread(service.parse_items, batch_key.judge_name, rows)
        verdicts = [
            verdict.to_row() for verdict in await service.judge_items(request, batch_key, items)
        ]
        return JSONResponse(
            {"verdicts": verdicts, "fingerprint": fingerprints[batch_key.judge_name]}
        )

    @router.get("/judges", response_model_exclude_defaults=True)
    async def list_judges() -> protocol.JudgeList:
        """List the judges with their identities and rubrics."""
        return protocol.JudgeList(judges=list(judge_infos.values()))

    @router.get("/judges/{name}/card")
    def get_manifest(name: str) -> protocol.ManifestResponse:
        """Return a fitted judge's manifest, with hashes of its training rows; otherwise null."""
        return protocol.ManifestResponse(
            card=service.judges[service.resolve_judge_name(name)].manifest
        )

    return router


def _build_operations_router(service: JudgeService) -> APIRouter:
    router = APIRouter(tags=["Operations"])
    page = (files(__package__) / "page.html").read_text(encoding="utf-8")

    @router.get("/", include_in_schema=False)
    async def get_playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"content-security-policy": _CONTENT_SECURITY_POLICY})

    @router.get("/health")
    async def check_health() -> protocol.HealthResponse:
        """Liveness probe. Succeeds while the judges load."""
        return protocol.HealthResponse(status="alive")

    @router.get("/ready", responses={503: _ERROR_RESPONSES[503]})
    async def check_readiness() -> protocol.HealthResponse:
        """Readiness probe. Succeeds when every judge is loaded and its engine is alive."""
        if error := service.scheduler.get_readiness_error():
            raise error
        return protocol.HealthResponse(status="ready")

    @router.get(
        "/metrics", response_class=PlainTextResponse, responses={401: _ERROR_RESPONSES[401]}
    )
    async def get_metrics() -> Response:
        """Return metrics in Prometheus's text format."""
        text = generate_latest(service.scheduler.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        messages = [
            f"{'.'.join(map(str, issue['loc']))}: {issue['msg']}" for issue in error.errors()
        ]
        if isinstance(error.body, bytes):
            messages = ["Send the body with `Content-Type: application/json`."]
        error = InputError.from_messages(messages)
    if isinstance(error, HTTPException):
        response = build_error_response(HttpError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    return build_error_response(
        error if isinstance(error, HttpError) else HttpError(422, str(error))
    )


def _add_security_scheme(app: FastAPI) -> None:
    """Add the Authorize button to the OpenAPI page. `AccessMiddleware` enforces the key."""
    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in PUBLIC_PATHS else [{"key": []}]
