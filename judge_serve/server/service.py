"""Request handling shared by the judging routes: parse rows, enforce limits, await verdicts."""

import asyncio
from collections.abc import Sequence
from typing import Any

from starlette.requests import ClientDisconnect, Request

from judge_core.datasets import read_items
from judge_core.filesystem import hash_json
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict
from judge_serve.server.limits import HttpError, ServerLimits
from judge_serve.server.scheduler import BatchKey, BatchScheduler


class JudgeService:
    """Validates client rows against `limits` and submits them to `scheduler`."""

    def __init__(self, scheduler: BatchScheduler, limits: ServerLimits) -> None:
        self.scheduler = scheduler
        self.judges = scheduler.judges
        self.limits = limits

    def resolve_judge_name(self, name: str | None) -> str:
        """Return `name` if it is served. None selects the judge when there is only one."""
        if name is None and len(self.judges) == 1:
            return next(iter(self.judges))
        if name is None or name not in self.judges:
            status = 422 if name is None else 404
            raise HttpError(
                status, f"`judge` must be one of the judges served: {', '.join(self.judges)}."
            )
        return name

    def validate_item_count(self, item_count: int) -> None:
        """Reject a request whose `item_count` exceeds the limit."""
        if item_count > (limit := self.limits.max_request_items):
            raise HttpError(
                413, f"A request may have at most {limit:,} items, got {item_count:,}. Split it."
            )

    def parse_items(self, judge_name: str, rows: Sequence[dict[str, Any]]) -> list[Item]:
        """Convert `rows` to items under the rubrics of the judge `judge_name`."""
        inline_rubrics = [row["rubric"] for row in rows if isinstance(row.get("rubric"), dict)]
        # Compiling or matching a client's regular expression can take unbounded time and memory.
        if any(rubric.get("pattern") is not None for rubric in inline_rubrics):
            raise HttpError(422, "An inline rubric may not have a `pattern`. Serve it by name.")
        if len(set(map(hash_json, inline_rubrics))) > (limit := self.limits.max_inline_rubrics):
            raise HttpError(413, f"A request may have at most {limit} inline rubrics. Split it.")
        items = read_items(rows, self.judges[judge_name].rubrics)
        self.validate_item_count(len(items))
        return items

    def parse_single_item(self, judge_name: str, row: dict[str, Any]) -> Item:
        """Convert `row` to an item, rejecting it if more than one rubric applies."""
        items = self.parse_items(judge_name, [row])
        if len(items) > 1:
            names = ", ".join(item.rubric.name for item in items)
            raise HttpError(422, f"Several rubrics match this item ({names}). Specify one.")
        return items[0]

    async def judge_items(
        self, request: Request, batch_key: BatchKey, items: Sequence[Item]
    ) -> list[Verdict]:
        """Await the verdicts of `items`, cancelling them if the client of `request` disconnects."""
        result = asyncio.wrap_future(self.scheduler.submit(batch_key, items))
        disconnect = asyncio.ensure_future(request.receive())
        futures: list[asyncio.Future[Any]] = [result, disconnect]
        try:
            await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                raise ClientDisconnect
            return result.result()
        finally:
            result.cancel()
            disconnect.cancel()
