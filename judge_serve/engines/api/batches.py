"""Sends calls through a provider's batch API, and resumes pending batches after a restart."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from threading import Event

from judge_core.errors import EngineError
from judge_core.formatting import format_count
from judge_serve.engines.api.client import ApiClient
from judge_serve.engines.api.errors import ApiRequestError, BatchQueueFullError
from judge_serve.engines.api.types import ApiCall, ApiReply, RequestBody
from judge_serve.engines.store import KeyValueStore

logger = logging.getLogger(__name__)

MAX_BATCH_CALLS = 50_000
MAX_BATCH_TEXT_BYTES = 30_000_000
"""JSON escaping can expand text sixfold, and the providers accept 200 MB."""
INITIAL_POLL_SECONDS, MAX_POLL_SECONDS = 0.25, 60.0

type ReplyCallback = Callable[[Mapping[str, ApiReply]], None]


class BatchClient:
    """Uses the retries and the budget of `client` for its provider's batch API."""

    def __init__(self, client: ApiClient) -> None:
        self.client = client
        self.provider = client.provider
        # Maps the key of each pending call to its batch id. It holds no text.
        self._batch_ids = KeyValueStore("batches-v1")
        self._max_queued_calls = float("inf")

    def send_calls(
        self, calls: Mapping[str, ApiCall], on_replies: ReplyCallback, is_cached: bool
    ) -> None:
        """Pass a reply for each key of `calls` to `on_replies`, one batch at a time.

        Args:
            calls: The calls by key.
            on_replies: Receives replies by key. An EngineError from it discards their batch.
            is_cached: Whether `on_replies` persists the replies. If not, the provider keeps every
                batch until all have finished, so that an interrupted run can fetch them again.
        """
        pending_calls = dict(calls)
        batches: dict[str, dict[str, ApiCall]] = {}
        for key, batch_id in self._batch_ids.get(calls).items():
            batches.setdefault(batch_id, {})[key] = calls[key]
        fetched_batches: list[tuple[str, list[str], list[str]]] = []

        def collect_batch(batch_id: str, batch_calls: Mapping[str, ApiCall]) -> float:
            """Deliver the batch's replies and return their cost."""
            try:
                all_replies = self._fetch_replies(batch_id, batch_calls)
            except BatchQueueFullError as error:
                self._release_batch(batch_id, list(batch_calls), [])
                self._halve_queue_limit(len(batch_calls), error)
                return 0.0
            missing_reply = ApiReply(error="the batch ended without a reply to this call")
            replies = {key: all_replies.get(key, missing_reply) for key in batch_calls}
            batch = (batch_id, list(batch_calls), list(all_replies))
            try:
                self._validate_replies(replies)
                on_replies(replies)
            except EngineError:
                self._release_batch(*batch)
                raise
            if is_cached:
                self._release_batch(*batch)
            else:
                fetched_batches.append(batch)
            for key in replies:
                del pending_calls[key]
            billed_keys = [key for key, reply in replies.items() if reply.details]
            return sum(self.client.compute_cost(calls[key], replies[key]) for key in billed_keys)

        for batch_id, batch_calls in batches.items():
            logger.info(f"Resuming batch {batch_id}.")
            collect_batch(batch_id, batch_calls)
        while pending_calls:
            chunks, max_cost = self._plan_batches(pending_calls)
            self.client.budget.reserve(max_cost)
            cost = max_cost
            try:
                batches = {self._submit_batch(chunk): chunk for chunk in chunks}
                cost = sum(collect_batch(batch_id, chunk) for batch_id, chunk in batches.items())
            finally:
                self.client.budget.settle(max_cost, cost)
        for batch in fetched_batches:
            self._release_batch(*batch)

    def _plan_batches(self, calls: Mapping[str, ApiCall]) -> tuple[list[dict[str, ApiCall]], float]:
        """Return the batches that fit the cap and the queue limit, and their maximum cost."""
        chunks: list[dict[str, ApiCall]] = []
        max_cost, chunk_bytes = 0.0, 0
        for call_count, (key, call) in enumerate(calls.items()):
            call_cost = self.client.compute_max_cost(call)
            if call_count >= self._max_queued_calls:
                break
            if chunks and max_cost + call_cost > self.client.budget.remaining:
                self._warn_about_cap(call_count, calls)
                break
            chunk_bytes += call.byte_count
            if (
                not chunks
                or len(chunks[-1]) == MAX_BATCH_CALLS
                or chunk_bytes > MAX_BATCH_TEXT_BYTES
            ):
                chunks.append({})
                chunk_bytes = call.byte_count
            chunks[-1][key] = call
            max_cost += call_cost
        return chunks, max_cost

    def _warn_about_cap(self, covered_count: int, calls: Mapping[str, ApiCall]) -> None:
        max_costs = map(self.client.compute_max_cost, calls.values())
        required_cap = self.client.budget.total_cost + sum(max_costs)
        logger.warning(
            f"The spending cap is guaranteed to cover only {covered_count:,} of these "
            f"{len(calls):,} calls, so the rest wait for this batch, which can take 24 hours. To "
            f"send all at once, raise --max-cost above {required_cap:,.2f} or lower "
            "max_output_tokens."
        )

    def _halve_queue_limit(self, call_count: int, error: BatchQueueFullError) -> None:
        if call_count == 1:
            raise self.client.build_engine_error(
                f"the provider's batch queue is full: {error}. Wait for the account's other "
                "batches to finish, or set `batch: false`."
            )
        self._max_queued_calls = call_count // 2
        logger.warning(
            f"A batch of {call_count:,} calls exceeds the provider's token queue. "
            f"Sending {self._max_queued_calls:,} at a time."
        )

    def _submit_batch(self, calls: Mapping[str, ApiCall]) -> str:
        bodies = self._build_bodies(calls)
        try:
            # After a lost response the batch may exist, so a retry could be billed twice.
            batch_id = self._run_with_retries(
                lambda: self.provider.submit_batch(bodies), max_attempts=1
            )
        except ApiRequestError as error:
            raise self.client.build_engine_error(
                f"cannot send a batch: {error}. Try again, or set `batch: false`."
            ) from None
        if not isinstance(batch_id, str):
            raise self.client.build_engine_error("the response to a new batch has no id.")
        self._batch_ids.put(dict.fromkeys(calls, batch_id))
        logger.info(
            f"Sent batch {batch_id} of {format_count(len(calls), 'call')}. The same command "
            "resumes it."
        )
        return batch_id

    def _fetch_replies(self, batch_id: str, calls: Mapping[str, ApiCall]) -> dict[str, ApiReply]:
        poll_interval = INITIAL_POLL_SECONDS
        try:
            while not self._run_with_retries(lambda: self.provider.is_batch_finished(batch_id)):
                time.sleep(poll_interval)
                poll_interval = min(poll_interval * 1.5, MAX_POLL_SECONDS)
            bodies = self._build_bodies(calls)
            return self._run_with_retries(
                lambda: dict(self.provider.iter_batch_results(batch_id, bodies))
            )
        except ApiRequestError as error:
            if error.status == 404:
                self._batch_ids.delete(calls)
            remedy = "resend its calls" if error.status == 404 else "resume it"
            raise self.client.build_engine_error(
                f"cannot fetch batch {batch_id}: {error}. Run the same command to {remedy}."
            ) from None

    def _validate_replies(self, replies: Mapping[str, ApiReply]) -> None:
        """Treat the same unbilled error on every call as a failure of the service."""
        errors = {None if reply.details else reply.error for reply in replies.values()}
        if len(replies) > 1 and len(errors) == 1 and (error := errors.pop()):
            raise self.client.build_engine_error(f"{error}. Run the same command to resend it.")

    def _release_batch(self, batch_id: str, used_keys: list[str], all_keys: list[str]) -> None:
        """Unregister `used_keys`, and delete the batch unless it has unused replies."""
        self._batch_ids.delete(used_keys)
        if batch_id not in self._batch_ids.get(all_keys).values():
            with suppress(EngineError, ApiRequestError):
                self._run_with_retries(lambda: self.provider.delete_batch(batch_id), max_attempts=2)

    def _build_bodies(self, calls: Mapping[str, ApiCall]) -> dict[str, RequestBody]:
        disabled_features = self.client.disabled_features
        return {
            key: self.provider.build_body(call, disabled_features) for key, call in calls.items()
        }

    def _run_with_retries[Result](
        self, action: Callable[[], Result], max_attempts: int = 10
    ) -> Result:
        try:
            return self.client.run_with_retries(lambda _: action(), Event(), max_attempts)
        except EngineError, ApiRequestError, BatchQueueFullError:
            raise
        except Exception as error:
            # The SDKs do not validate responses, so a malformed one can raise any exception.
            reason = self.provider.sanitize_message(repr(error))
            raise ApiRequestError(200, f"the response is malformed ({reason})") from None
