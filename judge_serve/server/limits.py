"""Resource limits of the server, and the error that rejects a request."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerLimits:
    """Upper bounds on what clients may send.

    Attributes:
        max_body_bytes: Size of one request body.
        header_timeout: Seconds for the headers of a request to arrive.
        body_timeout: Seconds for the body of a request to arrive.
        max_request_items: Verdicts in one request.
        max_inline_rubrics: Distinct inline rubrics in one request, each of which needs set-up.
        max_queued_items: Items that are accepted and not yet judged.
        max_active_requests: Requests in progress.
        max_buffered_bytes: Total body size of the requests in progress.
    """

    max_body_bytes: int = 4_000_000
    header_timeout: float = 10
    body_timeout: float = 30
    max_request_items: int = 1024
    max_inline_rubrics: int = 32
    max_queued_items: int = 4096
    max_active_requests: int = 1024
    max_buffered_bytes: int = 256_000_000


class HttpError(Exception):
    """An error response with `status`, and with a `Retry-After` header if `retry` is set."""

    def __init__(self, status: int, message: str, *, retry: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.retry = retry
