"""Replays stored prompts at start-up, because a server can accept an adapter and ignore it."""

from collections.abc import Iterable, Sequence
from statistics import fmean

from judge_core.errors import EngineError
from judge_core.manifest import Probe
from judge_core.modeling.types import Query
from judge_core.prompts.renderer import Renderer
from judge_core.schema.item import Item
from judge_core.schema.rubric import Rubric

# Limits on the total variation distance, averaged over the probes.
TOLERANCE = 0.1
ROUNDING_NOISE = 0.03
MAX_PROBED_RUBRICS = 4
# Synthetic, so that a published judge contains no training row.
_PROBE_TEXTS = [
    ("What is the capital of France?", "The capital of France is Paris.", "Bananas bananas."),
    ("Help me reset my password.", "Sorry, I can't help with that.", "Choose Reset in Settings."),
    ("What is 12 times 12?", "It is 124.", "12 times 12 is 144."),
    ("Summarise: the shop opens at nine.", "shop the the nine at", "It opens at nine."),
]


def build_probe_items(rubrics: Iterable[Rubric]) -> list[tuple[Item, dict[str, str]]]:
    """Return the probe items for `rubrics`, each with its `Probe.fields`."""
    probed_rubrics = [rubric for rubric in rubrics if rubric.kind != "rule"][:MAX_PROBED_RUBRICS]
    items = []
    for index, (request, first, second) in enumerate(_PROBE_TEXTS * 2):
        rubric = probed_rubrics[(index + index // len(_PROBE_TEXTS)) % len(probed_rubrics)]
        if index >= len(_PROBE_TEXTS):
            first, second = second, first
        pair_fields = {"response_a": first, "response_b": second}
        fields = {"input": request} | (pair_fields if rubric.is_pairwise else {"response": first})
        items.append((build_probe_item(rubric, fields), fields))
    return items


def build_probe_item(rubric: Rubric, fields: dict[str, str]) -> Item:
    """Return the item of a probe with `rubric` and `fields`."""
    return Item(id="probe", rubric=rubric, **fields)  # type: ignore[arg-type]


def build_probe_queries(renderer: Renderer, items: Sequence[Item]) -> list[Query]:
    """Return a query for each of `items`. Of a pointwise pair, only response A is scored."""
    return renderer.build_queries([renderer.get_scored_items(item)[0] for item in items])


def check_probes(probes: Sequence[Probe], probs: Sequence[Sequence[float]]) -> None:
    """Raise `EngineError` unless a backend's `probs` match those stored in `probes`."""
    tuned_distance = _compute_mean_distance([probe.tuned for probe in probes], probs)
    base_probs = [probe.base for probe in probes]
    is_base = all(base_probs) and _compute_mean_distance(base_probs, probs) < tuned_distance / 2
    if is_base and tuned_distance > ROUNDING_NOISE:
        raise EngineError(
            "The probe check failed: the base model is answering, not the tuned judge. "
            "If you attached to a server, start it with this judge's adapter or its export."
        )
    if not tuned_distance <= TOLERANCE:
        raise EngineError(
            f"The probe check failed: probabilities differ from the trainer's by "
            f"{tuned_distance:.2f} (the limit is {TOLERANCE}). The base model, tokenizer or "
            "adapter has changed since the fit. Restore it, try --engine transformers, "
            "or fit again. An attached server must serve this judge's export."
        )


def _compute_mean_distance(
    expected: Sequence[Sequence[float]], actual: Sequence[Sequence[float]]
) -> float:
    return fmean(
        sum(abs(p - q) for p, q in zip(expected_row, actual_row, strict=True)) / 2
        for expected_row, actual_row in zip(expected, actual, strict=True)
    )
