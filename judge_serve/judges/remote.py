"""An HTTP client for a judge that `judge serve` hosts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import httpx
import tenacity
from pydantic import BaseModel, ValidationError

from judge_core.errors import EngineError, InputError
from judge_core.filesystem import hash_json
from judge_core.manifest import JudgeManifest
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Verdict
from judge_serve.judges.base import Judge
from judge_serve.judges.rules import apply_rule
from judge_serve.network import API_KEY_ENV_VAR, get_api_key, is_loopback
from judge_serve.options import FeedbackMode
from judge_serve.protocol import (
    BatchResponse,
    ErrorResponse,
    ItemFields,
    JudgeInfo,
    JudgeList,
    ManifestResponse,
)

BUSY_TIMEOUT_SECONDS = 900
"""How long to retry while the server is loading or at capacity."""
RETRY_INTERVAL_SECONDS = 1.0
MAX_CONNECTION_ATTEMPTS = 3
REQUEST_TIMEOUT = httpx.Timeout(3600, connect=10)
_ITEM_ERROR_STATUSES = (400, 413, 422)


class RemoteJudge(Judge):
    """A judge behind a URL.

    Args:
        url: The server's address. `URL#NAME` selects one of several judges.
        rubrics: Rubrics that extend or override the server's.
        key_env: The environment variable that holds the API key. None sends no key.
    """

    def __init__(self, url: str, rubrics: Rubrics, key_env: str | None = API_KEY_ENV_VAR) -> None:
        self.url, judge_name = _parse_url(url)
        self.key_env = key_env
        self._client: httpx.Client | None = None
        try:
            judge_list = self._parse_response(self._send_request("/v1/judges"), JudgeList)
            self._info = self._select_judge(judge_list.judges, judge_name)
            self.rubrics = self._info.rubrics
            self.rubrics = self.merge_rubrics(rubrics)
        finally:
            self.close()
        self.batch_size = self._info.batch_size
        self.accepts_new_items = self._info.takes_new_items

    @property
    def identity(self) -> dict[str, Any]:
        """The served judge's identity without the URL, so a run can resume at another address."""
        served = self._info.identity
        model = {"model": served["model"]} if "model" in served else {}
        return {"kind": "remote", **model, "served": served}

    @cached_property
    def manifest(self) -> JudgeManifest | None:  # type: ignore[override]
        response = self._send_request(f"/v1/judges/{self._info.name}/card")
        return self._parse_response(response, ManifestResponse).card

    def judge_batch(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        remote_items = [item for item in items if item.rubric.kind != "rule"]
        remote_verdicts = iter(
            self._request_verdicts(remote_items, feedback, sample) if remote_items else []
        )
        verdicts = [
            apply_rule(item) if item.rubric.kind == "rule" else next(remote_verdicts)
            for item in items
        ]
        if feedback == "none":
            for verdict in verdicts:
                verdict.feedback = None
        return verdicts

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def _request_verdicts(
        self, items: Sequence[Item], feedback: FeedbackMode, sample: int
    ) -> list[Verdict]:
        rows = [self._serialize_item(item) for item in items]
        body = {"judge": self._info.name, "items": rows, "feedback": feedback, "sample": sample}
        response = self._send_request("/v1/judge/batch", body)
        if response.status_code in _ITEM_ERROR_STATUSES:
            # Bisection fits any size limit and isolates a rejected item.
            if len(items) == 1:
                message = f"the server rejected it: {_get_error_message(response)}"
                return [Verdict.from_error(items[0], message)]
            midpoint = len(items) // 2
            first_half = self._request_verdicts(items[:midpoint], feedback, sample)
            return first_half + self._request_verdicts(items[midpoint:], feedback, sample)
        batch = self._parse_response(response, BatchResponse)
        if batch.fingerprint != hash_json(self._info.identity) or len(batch.verdicts) != len(items):
            raise EngineError(f"{self.url} now serves a different judge. Restore it or restart.")
        return [
            verdict.model_copy(update={"id": item.id, "rubric": item.rubric.name})
            for item, verdict in zip(items, batch.verdicts, strict=True)
        ]

    def _serialize_item(self, item: Item) -> dict[str, Any]:
        """Return only the fields that a judge reads, without the user's extra columns."""
        is_served = self._info.rubrics.get(item.rubric.name) == item.rubric
        row = replace(item, extra={}).to_row(inline_rubric=not is_served)
        return {name: row[name] for name in ItemFields.model_fields if name in row}

    def _select_judge(self, judge_infos: Sequence[JudgeInfo], name: str) -> JudgeInfo:
        matches = [info for info in judge_infos if name in ("", info.name)]
        if len(matches) != 1:
            choices = ", ".join(f"{self.url}#{info.name}" for info in judge_infos)
            raise InputError(f"Specify one of the server's judges: {choices}")
        return matches[0]

    def _send_request(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        client = self._client = self._client or self._create_client()
        retry_connection = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(httpx.RequestError),
            stop=tenacity.stop_after_attempt(MAX_CONNECTION_ATTEMPTS),
            wait=tenacity.wait_fixed(RETRY_INTERVAL_SECONDS),
            reraise=True,
        )
        retry_while_busy = tenacity.Retrying(
            retry=tenacity.retry_if_result(_is_busy),
            stop=tenacity.stop_after_delay(BUSY_TIMEOUT_SECONDS),
            wait=tenacity.wait_fixed(RETRY_INTERVAL_SECONDS),
        )
        method = "POST" if body else "GET"
        try:
            return retry_while_busy(
                lambda: retry_connection(client.request, method, path, json=body)
            )
        except tenacity.RetryError as error:
            return error.last_attempt.result()
        except httpx.RequestError as error:
            raise EngineError(
                f"Cannot reach {self.url}: {error}. Is `judge serve` running there?"
            ) from error

    def _create_client(self) -> httpx.Client:
        api_key = get_api_key(self.key_env) if self.key_env else None
        return httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=REQUEST_TIMEOUT,
            # Loopback traffic must bypass any proxy that the environment configures.
            trust_env=not is_loopback(httpx.URL(self.url).host),
        )

    def _parse_response[Model: BaseModel](
        self, response: httpx.Response, model: type[Model]
    ) -> Model:
        if response.status_code == 401:
            remedy = f"Set it in {self.key_env}."
            if self.key_env is None:
                remedy = f"In the YAML file, write it as {{url: ..., key_env: {API_KEY_ENV_VAR}}}."
            raise InputError(f"{self.url} requires a valid API key. {remedy}")
        if not response.is_success:
            message = _get_error_message(response)
            raise EngineError(f"{self.url} returned HTTP {response.status_code}: {message}")
        try:
            return model.model_validate_json(response.content)
        except ValidationError as error:
            raise EngineError(f"{self.url} did not return a `judge serve` response.") from error


def _is_busy(response: httpx.Response) -> bool:
    return response.status_code in (429, 503) and "retry-after" in response.headers


def _parse_url(text: str) -> tuple[str, str]:
    """Return the base URL and the judge's name. Errors omit `text`, which may contain a key."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL as error:
        raise InputError("The judge's URL is not valid. Write http://HOST:PORT.") from error
    if url.userinfo or url.query or not url.host:
        raise InputError(
            f"Write the judge's URL as http://HOST:PORT or http://HOST:PORT#NAME, "
            f"and set any key in {API_KEY_ENV_VAR}."
        )
    return str(url.copy_with(fragment=None)).rstrip("/"), url.fragment


def _get_error_message(response: httpx.Response) -> str:
    try:
        return ErrorResponse.model_validate_json(response.content).error.message
    except ValidationError:
        return f"{response.reason_phrase}. Is it the address of a `judge serve`?"
