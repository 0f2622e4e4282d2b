"""Classification of failed API requests."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

MALFORMED_PAYLOAD_ERRORS = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError)
"""What code that indexes into a response raises when the response has another structure."""
_CONTEXT_OVERFLOW = re.compile(r"context.(length|window|size)|too long", re.I)
_CONTENT_POLICY = re.compile(r"content.(filter|policy|management)|invalid_prompt", re.I)
_QUOTA_EXHAUSTED = re.compile(r"insufficient_quota|spend(ing)?.(limit|cap)|api usage limits", re.I)
_STATUS_BY_ERROR_CODE = {
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "overloaded_error": 529,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "invalid_request_error": 400,
    "context_length_exceeded": 400,
}


class ApiRequestError(Exception):
    """A request that failed.

    Args:
        status: The HTTP status, or 0 if there was no response.
        message: The text for the user, with secrets redacted.
        body_text: The unredacted error body, used only for classification.
        headers: The response headers.
    """

    def __init__(
        self,
        status: int,
        message: str,
        body_text: str = "",
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body_text = body_text
        self.headers = headers or {}
        self.retry_after = _parse_retry_after(self.headers)

    @property
    def is_validation_error(self) -> bool:
        """Whether the server rejected the content of the request."""
        return self.status in (400, 403, 422)

    @property
    def is_context_overflow(self) -> bool:
        """Whether the prompt and the output limit together exceed the context window."""
        return self.is_validation_error and bool(_CONTEXT_OVERFLOW.search(self.body_text))

    @property
    def is_permanent_row_error(self) -> bool:
        """Whether the row's own text caused the error."""
        is_filtered = self.is_validation_error and bool(_CONTENT_POLICY.search(self.body_text))
        return self.status == 413 or self.is_context_overflow or is_filtered

    @property
    def is_quota_exhausted(self) -> bool:
        """Whether the account has no credit left, which providers report as 402 or 429."""
        return self.status == 402 or (
            self.status == 429 and bool(_QUOTA_EXHAUSTED.search(self.body_text))
        )

    @property
    def is_rate_limit(self) -> bool:
        """Whether waiting helps. It does not for a request above the per-minute token limit."""
        return self.status in (429, 529) and "too large" not in self.body_text

    @property
    def is_retryable(self) -> bool:
        """Whether the same request may succeed later."""
        is_transient = self.is_rate_limit or self.status in (0, 408, 409) or self.status >= 500
        return is_transient and self.headers.get("x-should-retry") != "false"


class BatchQueueFullError(Exception):
    """A provider batch was rejected because it exceeds the account's enqueued token limit."""


def find_embedded_error(payload: Any) -> tuple[int, Any] | None:
    """Return the status and the error object of an HTTP 200 `payload` that reports a failure."""
    match payload:
        case {"error": error} if error:
            pass
        case {"choices": [{"error": error}, *_]} if error:
            pass
        case {"choices": [{"finish_reason": "error"}, *_]}:
            error = "generation failed"
        case _:
            return None
    codes = [str(error.get(key)) for key in ("code", "type")] if isinstance(error, dict) else []
    for code in codes:
        if re.fullmatch("[45][0-9][0-9]", code):
            return int(code), error
        if code in _STATUS_BY_ERROR_CODE:
            return _STATUS_BY_ERROR_CODE[code], error
    return 502, error


def get_error_message(body: Any) -> object:
    """Return the message in an error `body` of either provider's format, or else `body` itself."""
    match body:
        case {"error": {"message": message}} | {"message": message}:
            return message
    return body


def _parse_retry_after(headers: Mapping[str, str]) -> float | None:
    parsers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    ]
    for parse in parsers:
        with suppress(KeyError, ValueError, OverflowError):
            if (seconds := parse()) > 0:
                return seconds
    return None
