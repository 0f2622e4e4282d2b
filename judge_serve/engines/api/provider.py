"""The base class of the adapters between `ApiCall`, `ApiReply` and a provider's SDK."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar
from urllib.parse import urlsplit

from judge_core.errors import import_extra
from judge_serve.engines.api.endpoint import AZURE_VERSION_PARAMETER, Endpoint, expand_secrets
from judge_serve.engines.api.errors import MALFORMED_PAYLOAD_ERRORS, ApiRequestError
from judge_serve.engines.api.types import ApiCall, ApiReply, RequestBody
from judge_serve.network import is_loopback

CONNECT_TIMEOUT_SECONDS = 10
MAX_RESPONSE_BYTES = 200_000_000
MAX_MESSAGE_LENGTH = 300
MAX_TOKEN_COUNT = 10**9
_MIN_SECRET_LENGTH = 8
_STANDARD_HEADERS = re.compile(
    "host|accept.*|content-.*|user-agent|authorization|anthropic-version|x-stainless-.*", re.I
)


class Provider(ABC):
    """Wraps one SDK for `endpoint`.

    SDK retries are disabled, because neither SDK honors both Retry-After and a deadline.
    """

    client_class_name: ClassVar[str]

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.url = endpoint.url
        self.query = endpoint.query_parameters
        self._secrets = endpoint.read_secrets()
        self.extra_body = expand_secrets(endpoint.extra_body, self._secrets)
        self.sdk = import_extra(endpoint.provider, endpoint.provider)
        # The SDKs do not wrap errors that occur while a response body is streamed.
        self.transport_error = import_extra("httpx2", endpoint.provider).RequestError
        self.client: Any = None

    def start(self) -> None:
        """Create the SDK client."""
        # Without an explicit key, the SDK would read the provider's from the environment.
        api_key = self._secrets.get(self.endpoint.key_env_var or "", "none")
        is_azure = AZURE_VERSION_PARAMETER in self.query
        is_isolated = self.endpoint.is_third_party or is_azure
        headers = {}
        if is_isolated:
            headers = {"api-key": api_key} if is_azure else {"authorization": f"Bearer {api_key}"}
        custom_headers = expand_secrets(self.endpoint.headers, self._secrets)
        headers |= {name.lower(): value.strip() for name, value in custom_headers.items()}

        def set_headers(request: Any) -> None:
            # The SDKs add account ids and headers from the environment, meant for the provider.
            for name in list(request.headers) if is_isolated else ():
                if name == "authorization" or not _STANDARD_HEADERS.fullmatch(name):
                    del request.headers[name]
            # A redirect to another origin must not receive credentials.
            if request.url.netloc == self.client.base_url.netloc:
                request.headers.update(headers)

        self.client = getattr(self.sdk, self.client_class_name)(
            api_key=api_key,
            base_url=self.url,
            max_retries=0,
            default_query=expand_secrets(self.query, self._secrets),
            http_client=self.sdk.DefaultHttpxClient(
                event_hooks={"request": [set_headers]},
                follow_redirects=not (custom_headers or is_azure),
                # A proxy from the environment cannot reach this machine's loopback interface.
                trust_env=not is_loopback(urlsplit(self.url).hostname or ""),
            ),
        )

    def close(self) -> None:
        """Close the SDK client."""
        if self.client is not None:
            self.client.close()
            self.client = None

    def send_request(self, body: RequestBody, timeout: float) -> Any:
        """Post `body` and return the decoded JSON response, within `timeout` seconds in total."""
        deadline = time.monotonic() + timeout
        sdk_timeout = self.sdk.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT_SECONDS))
        content = bytearray()
        # The SDK's timeout applies to each read, so it never fires while bytes keep arriving.
        with self._open_response(body, sdk_timeout) as response:
            for chunk in response.iter_bytes():
                content += chunk
                if time.monotonic() > deadline:
                    raise ApiRequestError(0, "no response (timed out while reading the body)")
                if len(content) > MAX_RESPONSE_BYTES:
                    raise ApiRequestError(200, f"the response exceeds {MAX_RESPONSE_BYTES:,} bytes")
        try:
            return json.loads(content)
        except ValueError, RecursionError:
            raise ApiRequestError(200, "the response is not JSON") from None

    def parse_response(self, payload: Any, body: RequestBody) -> ApiReply:
        """Convert `payload`, the response to `body`. A malformed one gives an unbilled error."""
        try:
            reply = self._parse_payload(payload, body)
        except MALFORMED_PAYLOAD_ERRORS:
            return ApiReply(error=f"the response is not in the {self.endpoint.provider} format")
        reply.text = self._redact_secrets(reply.text)
        model = payload.get("model")
        reply.details["model"] = self.sanitize_message(model) if model else None
        return reply

    def sanitize_message(self, message: object) -> str:
        """Return a server's `message` as one short, printable line without secrets."""
        text = self._redact_secrets(str(message))
        printable = "".join(character if character.isprintable() else " " for character in text)
        return " ".join(printable.split())[:MAX_MESSAGE_LENGTH]

    def find_rejected_feature(self, error_text: str, body: RequestBody) -> str | None:
        """Return the optional feature of `body` that `error_text` rejects, if any."""
        return None

    @abstractmethod
    def build_body(self, call: ApiCall, disabled_features: frozenset[str]) -> RequestBody:
        """Return the request body for `call`, without `disabled_features`."""

    @abstractmethod
    def submit_batch(self, bodies: Mapping[str, RequestBody]) -> str:
        """Create a batch of `bodies`, which are keyed by custom id, and return its id."""

    @abstractmethod
    def is_batch_finished(self, batch_id: str) -> bool:
        """Return whether the batch has reached a terminal status."""

    @abstractmethod
    def iter_batch_results(
        self, batch_id: str, bodies: Mapping[str, RequestBody]
    ) -> Iterator[tuple[str, ApiReply]]:
        """Yield the custom ids and replies of a finished batch, unordered. Some may be missing."""

    @abstractmethod
    def delete_batch(self, batch_id: str) -> None:
        """Delete the provider's copy of the batch."""

    @abstractmethod
    def _open_response(self, body: RequestBody, timeout: Any) -> AbstractContextManager[Any]:
        """Return the SDK's streaming response to `body`."""

    @abstractmethod
    def _parse_payload(self, payload: Any, body: RequestBody) -> ApiReply: ...

    def _redact_secrets(self, text: str) -> str:
        for secret in self._secrets.values():
            if len(secret) >= _MIN_SECRET_LENGTH:
                text = text.replace(secret, "[key]")
        return text


def get_token_count(usage: Any, name: str) -> int | None:
    """Return `usage[name]` if it is a plausible token count, and None otherwise."""
    count = usage.get(name) if isinstance(usage, dict) else None
    return int(count) if isinstance(count, int | float) and 0 <= count <= MAX_TOKEN_COUNT else None


def merge_extra_body(body: RequestBody, extra_body: Mapping[str, Any]) -> RequestBody:
    """Return `body` with the fields of `extra_body`, where a null value removes the field."""
    return {name: value for name, value in {**body, **extra_body}.items() if value is not None}
