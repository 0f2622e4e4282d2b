"""API judges: `openai:MODEL`, `anthropic:MODEL`, or a YAML file with an `endpoint:` section."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from judge_core.errors import InputError
from judge_core.filesystem import validate_model
from judge_core.formatting import format_count
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubrics
from judge_core.schema.verdict import Usage, Verdict
from judge_serve.engines.api.endpoint import Endpoint
from judge_serve.engines.api.engine import ApiEngine
from judge_serve.engines.api.messages import build_call
from judge_serve.engines.base import EngineRequest
from judge_serve.judges.engine import EngineJudge
from judge_serve.options import FeedbackMode, JudgeOptions

logger = logging.getLogger(__name__)

# Heuristics for the cost estimate. The spending cap uses neither.
BYTES_PER_TOKEN = 4
TOKENS_PER_REPLY = 300


@dataclass(frozen=True)
class CostEstimate:
    """The approximate number of calls, tokens and cost of a run. `cost` is None without prices."""

    call_count: int
    usage: Usage
    cost: float | None

    def __bool__(self) -> bool:
        return self.call_count > 0

    def __add__(self, other: CostEstimate) -> CostEstimate:
        cost = None if self.cost is None or other.cost is None else self.cost + other.cost
        return CostEstimate(self.call_count + other.call_count, self.usage + other.usage, cost)

    def __str__(self) -> str:
        cost = "Set `prices` in an endpoint file to see the cost"
        if self.cost is not None:
            cost = f"That would cost about {self.cost:,.2f}"
        return (
            f"Up to {format_count(self.call_count, 'API call')}, about {self.usage.input_tokens:,} "
            f"tokens in and {self.usage.output_tokens:,} out. {cost}; hidden reasoning adds to it."
        )


class ApiJudge(EngineJudge):
    """A judge that calls `endpoint`, within the spending cap of `options`."""

    def __init__(self, endpoint: Endpoint, rubrics: Rubrics, options: JudgeOptions) -> None:
        if options.max_cost is not None and endpoint.prices is None:
            raise InputError(
                f"max_cost requires the prices of {endpoint}. Describe it in a YAML file: "
                f"`endpoint: {{provider: {endpoint.provider}, model: {endpoint.model}, "
                "prices: {input: PER_MILLION, output: PER_MILLION}}`."
            )
        self.api = ApiEngine(endpoint, options.budget)
        super().__init__(self.api, rubrics)
        if options.max_cost is not None and not (options.cache or endpoint.batch):
            # Without the cache, reaching the cap discards the replies of the current batch.
            self.batch_size = endpoint.concurrency

    @property
    def model_version(self) -> str | None:
        """The model name in the provider's replies, or None before the first reply."""
        return self.api.model_version

    def is_current_version(self, version: str | None) -> bool:
        """Return whether the endpoint still serves `version`. This may send one trivial call."""
        return self.api.is_current_version(version)

    def judge_all(
        self, items: Sequence[Item], feedback: FeedbackMode = "none", sample: int = 0
    ) -> list[Verdict]:
        if estimate := self.estimate_cost(items):
            logger.info(str(estimate))
        return super().judge_all(items, feedback, sample)

    def complete(self, prompt: str, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the model's reply to `prompt`, as an object that follows the JSON `schema`."""
        return self.api.complete(prompt, schema)

    def estimate_cost(self, items: Iterable[Item]) -> CostEstimate:
        """Estimate the cost of judging `items` without the cache. This sends no request."""
        call_count = byte_count = 0
        for item in items:
            if item.rubric.kind != "rule":
                order_count = 2 if item.rubric.is_pairwise else 1
                call = build_call(EngineRequest(item), self.api.template)
                call_count += order_count
                byte_count += order_count * call.byte_count
        usage = Usage(
            input_tokens=byte_count // BYTES_PER_TOKEN, output_tokens=call_count * TOKENS_PER_REPLY
        )
        prices = self.api.endpoint.prices
        return CostEstimate(call_count, usage, prices.compute_cost(usage) if prices else None)


def load_api_judge(spec: str, rubrics: Rubrics, options: JudgeOptions) -> ApiJudge:
    """Create the judge for a `spec` of the form PROVIDER:MODEL."""
    provider, _, model = spec.partition(":")
    if not model.strip():
        raise InputError(f"{spec!r} names no model. Write {provider}:MODEL.")
    endpoint = validate_model(Endpoint, {"provider": provider, "model": model}, spec)
    return ApiJudge(endpoint, rubrics, options)


def load_endpoint_config(
    body: Any, path: Path, rubrics: Rubrics, options: JudgeOptions
) -> ApiJudge:
    """Create the judge that `body`, the `endpoint:` section of the file at `path`, describes."""
    if isinstance(body, dict) and body.get("extra_body"):
        # `read_yaml` leaves scalars as strings, but JSON distinguishes `false` from "false".
        try:
            extra_body = yaml.safe_load(path.read_bytes())["endpoint"]["extra_body"]
        except (yaml.YAMLError, ValueError) as error:
            raise InputError(f"{path} is not valid YAML: {error}") from error
        body = body | {"extra_body": extra_body}
    return ApiJudge(validate_model(Endpoint, body, f"{path}: endpoint"), rubrics, options)
