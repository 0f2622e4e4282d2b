"""Cost per 1,000 verdicts, and the volume at which a local judge breaks even with an API."""

from collections.abc import Iterator

from judge_eval.judge_results import JudgeResults
from judge_eval.report.options import ReportOptions
from judge_eval.report.schema import JsonObject

SECONDS_PER_HOUR = 3600


def compute_usage_per_thousand(
    name: str, results: JudgeResults, options: ReportOptions
) -> dict[str, float | None]:
    """Return the tokens, cost and seconds of judge `name` per 1,000 verdicts. Unknown is None."""
    usages = [verdict.usage for verdict in results.verdicts if verdict.usage]
    # Failed calls that used tokens count. Missing verdicts would understate the cost.
    call_count = sum(bool(v.usage) or v.label is not None for v in results.verdicts)
    seconds = 1000 * results.seconds / len(results.verdicts) if results.seconds else None
    input_tokens = output_tokens = cost = None
    if usages:
        input_tokens = 1000 * sum(usage.input_tokens for usage in usages) / call_count
        output_tokens = 1000 * sum(usage.output_tokens for usage in usages) / call_count
        if name in options.token_prices:
            input_price, output_price = options.token_prices[name]
            cost = (input_tokens * input_price + output_tokens * output_price) / 1e6
        elif prices := results.identity.get("prices"):
            cost = (input_tokens * prices["input"] + output_tokens * prices["output"]) / 1e6
    if _is_self_hosted(results.identity) and seconds and options.hourly_price is not None:
        cost = options.hourly_price * seconds / SECONDS_PER_HOUR
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "cost": cost,
        "seconds": seconds,
    }


def summarize_costs(data: JsonObject, hourly_price: float | None) -> JsonObject:
    """Return the `costs` section of report.json, for hardware at `hourly_price`."""
    break_even = {
        name: 1000 * hourly_price / judge["per_1000"]["cost"]
        for name, judge in data["about"].items()
        if hourly_price and judge["per_1000"]["cost"] and not _is_self_hosted(judge["identity"])
    }
    if not _is_self_hosted(data["about"][data["subject"]]["identity"]):
        break_even = {}
    return {
        "hourly_price": hourly_price,
        "break_even_per_hour": break_even,
        "summary": list(_describe_costs(data, hourly_price, break_even)),
    }


def _describe_costs(
    data: JsonObject, hourly_price: float | None, break_even: dict[str, float]
) -> Iterator[str]:
    subject, costs = data["subject"], []
    for name, judge in data["about"].items():
        usage, is_self_hosted = judge["per_1000"], _is_self_hosted(judge["identity"])
        if usage["cost"] is not None:
            cost = format(usage["cost"], ",.2f" if usage["cost"] >= 0.1 else ".4f")
            costs.append(f"{name} {cost}{' at full utilization' * is_self_hosted}")
        elif is_self_hosted and name == subject and hourly_price is None:
            costs.append(f"{name} needs --hourly-price")
        elif not is_self_hosted and usage["input_tokens"]:
            costs.append(f"{name} needs --token-prices {name}=INPUT,OUTPUT")
    if costs:
        yield f"Cost per 1,000 verdicts: {'; '.join(costs)}."
    seconds = data["about"][subject]["per_1000"]["seconds"]
    throughput = seconds and 1000 * SECONDS_PER_HOUR / seconds
    for name, volume in break_even.items():
        text = (
            f"Break-even: at {hourly_price:g} an hour, {subject} is cheaper than {name} above "
            f"{volume:,.0f} verdicts an hour ({24 * volume:,.0f} a day if always on)."
        )
        if throughput:
            text += f" Its measured throughput is {throughput:,.0f} an hour"
            text += ", so it never breaks even on this hardware." if throughput < volume else "."
        yield text


def _is_self_hosted(identity: JsonObject) -> bool:
    return identity.get("made_by", identity).get("kind") in ("local", "remote")
