"""Sends single calls, with retries, feature negotiation and cost accounting."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError
from functools import partial
from threading import Event
from typing import Any

import tenacity

from judge_core.errors import EngineError
from judge_core.schema.verdict import Usage
from judge_serve.budget import Budget
from judge_serve.engines.api.errors import ApiRequestError, find_embedded_error, get_error_message
from judge_serve.engines.api.messages import build_object_schema
from judge_serve.engines.api.openai import TOKEN_LIMIT_FIELDS
from judge_serve.engines.api.provider import Provider
from judge_serve.engines.api.types import ApiCall, ApiReply, RequestBody

logger = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
"""Rate limits do not count: they are retried until the deadline."""
INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
MIN_TIMEOUT_SECONDS = 0.1
MAX_FRAMING_TOKENS = 512
"""An upper bound on the tokens that a provider adds around the messages and the schema."""
_PING_CALL = ApiCall(
    "Reply with one JSON object.",
    'Write {"ok": true}',
    build_object_schema(ok={"type": "boolean"}),
    labels=("yes", "no"),
)


class ApiClient:
    """Sends calls through `provider` and charges them to `budget`. Thread-safe.

    Attributes:
        disabled_features: Optional request features that the server has rejected.
        has_succeeded: Whether any call has returned a reply.
    """

    def __init__(self, provider: Provider, budget: Budget) -> None:
        self.provider = provider
        self.endpoint = provider.endpoint
        self.budget = budget
        self.disabled_features: frozenset[str] = frozenset()
        self.has_succeeded = False
        self._output_token_bound = self.endpoint.max_output_tokens
        self._paused_until = 0.0

    def send_call(self, call: ApiCall, cancelled: Event) -> ApiReply:
        """Return the reply to `call`, which holds an error if only this call fails.

        Raises:
            EngineError: The service fails for every call.
            CancelledError: `cancelled` was set before the request was sent.
        """
        try:
            return self._send_with_negotiation(call, cancelled)
        except ApiRequestError as error:
            if not error.is_permanent_row_error:
                self.send_ping(cancelled)
            return ApiReply(error=str(error), is_permanent_error=error.is_permanent_row_error)

    def send_ping(self, cancelled: Event) -> ApiReply:
        """Send a trivial call. If it fails, the service is at fault: raise EngineError."""
        try:
            return self._send_with_negotiation(_PING_CALL, cancelled, max_attempts=2)
        except ApiRequestError as error:
            remedy = "Check the model name and the address."
            if error.is_context_overflow or any(n in error.body_text for n in TOKEN_LIMIT_FIELDS):
                remedy = f"Lower max_output_tokens ({self.endpoint.max_output_tokens})."
            raise self.build_engine_error(f"{error}. {remedy}") from None

    def compute_max_cost(self, call: ApiCall) -> float:
        """Return an upper bound on the cost of `call`."""
        input_tokens = call.byte_count + MAX_FRAMING_TOKENS
        usage = Usage(input_tokens=input_tokens, output_tokens=self._output_token_bound)
        prices = self.endpoint.prices
        return prices.compute_cost(usage, cache_write_tokens=input_tokens) if prices else 0.0

    def compute_cost(self, call: ApiCall, reply: ApiReply) -> float:
        """Return the cost of `reply`, or the maximum cost of `call` if it reports no usage."""
        if reply.usage is None or self.endpoint.prices is None:
            return self.compute_max_cost(call)
        # Some servers exclude thinking from the token limit, so later calls must reserve more.
        self._output_token_bound = max(self._output_token_bound, reply.usage.output_tokens)
        return self.endpoint.prices.compute_cost(reply.usage, reply.cache_write_tokens)

    def build_engine_error(self, message: str) -> EngineError:
        """Return an error that stops the run, with `message` prefixed by the endpoint."""
        return EngineError(f"{self.endpoint} at {self.provider.url}: {message}")

    def run_with_retries[Result](
        self, action: Callable[[float], Result], cancelled: Event, max_attempts: int = MAX_ATTEMPTS
    ) -> Result:
        """Call `action(timeout)` until it succeeds, `max_attempts` fail or the deadline passes."""
        deadline = time.monotonic() + self.endpoint.deadline
        backoff = tenacity.wait_exponential_jitter(
            multiplier=INITIAL_BACKOFF_SECONDS,
            max=MAX_BACKOFF_SECONDS,
            jitter=INITIAL_BACKOFF_SECONDS / 2,
        )
        failure_count = 0

        def run_attempt() -> Result:
            if cancelled.wait(self._paused_until - time.monotonic()):
                raise CancelledError
            try:
                return action(max(deadline - time.monotonic(), MIN_TIMEOUT_SECONDS))
            except (self.provider.sdk.APIError, self.provider.transport_error) as error:
                raise self._convert_sdk_error(error) from None

        def should_stop(state: tenacity.RetryCallState) -> bool:
            nonlocal failure_count
            error, retry_time = _get_error(state), time.monotonic() + state.upcoming_sleep
            if retry_time > deadline and (error.is_rate_limit or error.retry_after):
                raise self.build_engine_error(
                    f"{error}. Waiting {state.upcoming_sleep:,.0f} s more would pass the deadline "
                    f"of {self.endpoint.deadline:g} s. Run the same command later, or lower "
                    "`concurrency` or raise `deadline` in an endpoint file."
                )
            if error.is_rate_limit:
                # The limit applies to the account, so all threads pause.
                self._paused_until = max(self._paused_until, retry_time)
            else:
                failure_count += 1
            return retry_time > deadline or failure_count >= max_attempts

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, ApiRequestError) and error.is_retryable
            ),
            wait=lambda state: _get_error(state).retry_after or backoff(state),
            stop=should_stop,
            sleep=tenacity.sleep_using_event(cancelled),
            reraise=True,
        )
        return retrying(run_attempt)

    def _send_with_negotiation(
        self, call: ApiCall, cancelled: Event, max_attempts: int = MAX_ATTEMPTS
    ) -> ApiReply:
        """Disable each optional feature that the server rejects, and store that set on success."""
        disabled_features = self.disabled_features
        omitted_limits: tuple[str, ...] = ()
        body = self.provider.build_body(call, disabled_features)
        while True:
            try:
                send = partial(self._send_once, call, body, cancelled)
                reply = self.run_with_retries(send, cancelled, max_attempts)
                break
            except ApiRequestError as error:
                if error.is_context_overflow:
                    # The prompt may fit without the output limit. The remaining context is then
                    # a tighter limit, for this call only.
                    omitted_limits = TOKEN_LIMIT_FIELDS
                elif error.is_validation_error and (
                    feature := self.provider.find_rejected_feature(error.body_text, body)
                ):
                    disabled_features |= {feature}
                rejected_body = body
                body = self.provider.build_body(call, disabled_features.union(omitted_limits))
                is_unbounded = disabled_features.issuperset(TOKEN_LIMIT_FIELDS)
                if body == rejected_body or (is_unbounded and self.budget.max_cost is not None):
                    raise
        if disabled_features - self.disabled_features:
            self.disabled_features |= disabled_features
            names = ", ".join(sorted(disabled_features))
            logger.warning(f"Continuing without features that {self.endpoint} rejects: {names}.")
        self.has_succeeded = True
        return reply

    def _send_once(
        self, call: ApiCall, body: RequestBody, cancelled: Event, timeout: float
    ) -> ApiReply:
        # A call whose cost remains unknown, for example after a timeout, is charged the maximum.
        cost = max_cost = self.compute_max_cost(call)
        self.budget.reserve(max_cost)
        try:
            if cancelled.is_set():
                cost = 0
                raise CancelledError
            payload = self.provider.send_request(body, timeout)
            if embedded_error := find_embedded_error(payload):
                cost = max_cost if payload.get("choices") else 0
                raise self._build_request_error(*embedded_error, headers={})
            reply = self.provider.parse_response(payload, body)
            cost = self.compute_cost(call, reply)
        except self.provider.sdk.APIStatusError:
            cost = 0
            raise
        except UnicodeEncodeError:
            cost = 0
            return ApiReply(error="the text is not valid Unicode", is_permanent_error=True)
        finally:
            self.budget.settle(max_cost, cost)
        if reply.error and not reply.details:
            raise ApiRequestError(200, reply.error)
        return reply

    def _convert_sdk_error(self, error: Any) -> Exception:
        if not isinstance(error, self.provider.sdk.APIStatusError):
            cause = self.provider.sanitize_message(error.__cause__ or error)
            return ApiRequestError(0, f"no response ({cause})")
        body = error.body or error.message
        return self._build_request_error(error.status_code, body, error.response.headers)

    def _build_request_error(self, status: int, body: Any, headers: Mapping[str, str]) -> Exception:
        """Return an EngineError for an account's failure, and an ApiRequestError otherwise."""
        if status == 401:
            # The provider's message is omitted because it quotes part of the key.
            name = self.endpoint.key_env_var
            remedy = f"Check {name}." if name else "Name the key's variable with `key_env`."
            return self.build_engine_error(f"the key was not accepted (HTTP 401). {remedy}")
        message = f"HTTP {status}: {self.provider.sanitize_message(get_error_message(body))}"
        error = ApiRequestError(status, message, str(body), headers)
        if error.is_quota_exhausted:
            return self.build_engine_error(
                f"{message}. Add credit or raise the account's limit, then run the same command."
            )
        return error


def _get_error(state: tenacity.RetryCallState) -> ApiRequestError:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, ApiRequestError)
    return error
