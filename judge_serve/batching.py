"""Batch formation: by group for a sequence of items, and across callers for concurrent requests."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from threading import Condition

from judge_core.errors import EngineError, InputError
from judge_core.formatting import format_count
from judge_core.progress import track_progress
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict

LINGER_FRACTION = 0.1
MAX_LINGER_SECONDS = 0.25


def batch_by_group[Entry](
    entries: Iterable[Entry], batch_size: int, get_group: Callable[[Entry], str], window: int
) -> Iterator[list[Entry]]:
    """Yield batches of whole groups, oldest first, so that shared prefixes are computed once.

    Args:
        entries: The entries to batch.
        batch_size: The maximum batch length. Only a larger group is split.
        get_group: Returns an entry's group.
        window: How many entries are read ahead to find the other members of a group.
    """
    iterator = iter(entries)
    groups: OrderedDict[str, list[Entry]] = OrderedDict()
    buffered_count = 0
    while True:
        for entry in islice(iterator, max(window, batch_size) - buffered_count):
            groups.setdefault(get_group(entry), []).append(entry)
            buffered_count += 1
        batch: list[Entry] = []
        while groups:
            name, oldest_group = next(iter(groups.items()))
            if batch and len(batch) + len(oldest_group) > batch_size:
                break
            batch += oldest_group[:batch_size]
            del oldest_group[:batch_size]
            if not oldest_group:
                del groups[name]
        if not batch:
            return
        buffered_count -= len(batch)
        yield batch


def iter_index_batches(
    items: Sequence[Item], batch_size: int, description: str
) -> Iterator[list[int]]:
    """Yield the indices of `items` in batches by group, logging progress as `description`."""
    batches = batch_by_group(range(len(items)), batch_size, lambda i: items[i].group, len(items))
    with track_progress(description, len(items)) as advance_progress:
        for indices in batches:
            yield indices
            advance_progress(len(indices))


@dataclass(eq=False)
class _Request[Key]:
    key: Key
    items: Sequence[Item]
    verdicts: list[Verdict] = field(default_factory=list)
    future: Future[list[Verdict]] = field(default_factory=Future)


type _Batch[Key] = list[tuple[_Request[Key], Sequence[Item]]]


class BatchQueue[Key]:
    """Merges concurrent requests that have equal keys into batches, and runs one batch at a time.

    Batches run on a thread that calls `run_next_batch` or `run_request`.

    Args:
        judge_batch: Returns the verdicts for a key and a batch of items.
        get_batch_size: Returns the maximum batch length for a key.
    """

    def __init__(
        self,
        judge_batch: Callable[[Key, Sequence[Item]], list[Verdict]],
        get_batch_size: Callable[[Key], int],
    ) -> None:
        self.condition = Condition()
        self.item_count = 0
        self._judge_batch, self._get_batch_size = judge_batch, get_batch_size
        self._requests: list[_Request[Key]] = []
        self._is_busy = False
        self._expected_request_count = 0
        self._linger_deadline = 0.0
        self._executor = ThreadPoolExecutor(1, "judge-batches")

    def submit_request(self, key: Key, items: Sequence[Item]) -> Future[list[Verdict]]:
        """Queue `items` from any thread. Cancelling the future drops those not yet judged."""
        request = _Request(key, items)
        with self.condition:
            self._requests.append(request)
            self.item_count += len(items)
            request.future.add_done_callback(lambda _: self._remove_request(request))
            self.condition.notify_all()
        return request.future

    def run_request(self, key: Key, items: Sequence[Item]) -> list[Verdict]:
        """Queue `items` and return their verdicts, running batches while no other thread does."""
        future = self.submit_request(key, items)
        try:
            self._run_until_done(future)
            return future.result()
        finally:
            future.cancel()

    async def run_request_async(self, key: Key, items: Sequence[Item]) -> list[Verdict]:
        """Queue `items` and await their verdicts. Batches run on a worker thread."""
        future = self.submit_request(key, items)
        try:
            # Other ready tasks submit their requests before the first batch is formed.
            await asyncio.sleep(0)
            self._executor.submit(self._run_until_done, future)
            return await asyncio.wrap_future(future)
        finally:
            future.cancel()

    def run_next_batch(self, timeout: float) -> None:
        """Run one batch, if a request is queued within `timeout` seconds."""
        with self.condition:
            if not self.condition.wait_for(lambda: self._requests and not self._is_busy, timeout):
                return
            self._is_busy = True
        try:
            if batch := self._form_batch():
                self._run_batch(batch)
        finally:
            with self.condition:
                self._is_busy = False
                self.condition.notify_all()

    def fail_requests(self, error: Exception) -> None:
        """Fail every queued request with `error`."""
        with self.condition:
            for request in list(self._requests):
                _resolve_request(request, error)

    def _run_until_done(self, future: Future[list[Verdict]]) -> None:
        while True:
            with self.condition:
                self.condition.wait_for(lambda: future.done() or not self._is_busy)
            if future.done():
                return
            self.run_next_batch(timeout=0)

    def _remove_request(self, request: _Request[Key]) -> None:
        with self.condition:
            self._requests.remove(request)
            self.item_count -= len(request.items)
            self.condition.notify_all()

    def _form_batch(self) -> _Batch[Key]:
        with self.condition:
            # The callers of the last batch tend to send another request at once. A short wait for
            # them gives one full batch instead of two small ones. A single caller never waits.
            self.condition.wait_for(
                lambda: (
                    not 0 < len(self._requests) < self._expected_request_count
                    or self.item_count >= self._get_batch_size(self._requests[0].key)
                ),
                self._linger_deadline - time.monotonic(),
            )
            if not self._requests:
                return []
            key = self._requests[0].key
            free_count = self._get_batch_size(key)
            batch: _Batch[Key] = []
            for request in self._requests:
                if request.key == key and free_count:
                    start = len(request.verdicts)
                    items = request.items[start : start + free_count]
                    batch.append((request, items))
                    free_count -= len(items)
            return batch

    def _run_batch(self, batch: _Batch[Key]) -> None:
        start_time = time.monotonic()
        items = [item for _, request_items in batch for item in request_items]
        try:
            verdicts = self._judge_batch(batch[0][0].key, items)
            if len(verdicts) != len(items):
                raise EngineError(
                    f"Expected {format_count(len(items), 'verdict')}, got {len(verdicts)}."
                )
        except Exception as error:
            for request, request_items in batch:
                # One caller's invalid item must not fail the other callers.
                if len(batch) > 1 and isinstance(error, InputError):
                    self._run_batch([(request, request_items)])
                else:
                    _resolve_request(request, error)
            return
        end_time, remaining_verdicts = time.monotonic(), iter(verdicts)
        with self.condition:
            self._expected_request_count = len(self._requests)
            linger_seconds = min(LINGER_FRACTION * (end_time - start_time), MAX_LINGER_SECONDS)
            self._linger_deadline = end_time + linger_seconds
            for request, request_items in batch:
                request.verdicts += islice(remaining_verdicts, len(request_items))
                if len(request.verdicts) == len(request.items):
                    _resolve_request(request, request.verdicts)
                elif request in self._requests:  # Round-robin: a large request blocks no other.
                    self._requests.remove(request)
                    self._requests.append(request)


def _resolve_request[Key](request: _Request[Key], outcome: list[Verdict] | Exception) -> None:
    with suppress(InvalidStateError):  # The caller has cancelled the future.
        if isinstance(outcome, Exception):
            request.future.set_exception(outcome)
        else:
            request.future.set_result(outcome)
