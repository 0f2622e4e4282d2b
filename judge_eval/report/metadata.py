"""Each judge's identity and sources of bias."""

from collections import Counter

from judge_eval.display import truncate_text
from judge_eval.judge_results import JudgeResults
from judge_eval.metrics.partitions import PartitionSet
from judge_eval.model_family import get_model_family
from judge_eval.report.schema import JsonObject


def describe_judge(name: str, results: JudgeResults, partitions: PartitionSet) -> JsonObject:
    """Return the entry of judge `name` in the `about` section of report.json."""
    members = partitions.by_key.values()
    verdicts = [verdict for partition in members for verdict in partition.verdicts[name]]
    items = [example.item for partition in members for example in partition.examples]
    errors = Counter(truncate_text(v.error or "no label", 120) for v in verdicts if v.label is None)
    model = results.manifest.base if results.manifest else results.identity.get("model")
    family = get_model_family(str(model or name))
    system_counts = Counter((item.system, item.system_a, item.system_b) for item in items)
    training_hashes = results.training_hashes
    return {
        "identity": results.identity,
        "model": model,
        "tuned": training_hashes is not None,
        "verdicts": len(verdicts),
        "failed": errors.total(),
        "errors": dict(errors.most_common(5)),
        "shortened": sum(bool(verdict.shortened) for verdict in verdicts),
        "trained_rows": sum(int((~p.get_comparable_mask(name)).sum()) for p in members),
        "trained_inputs": sum(map(training_hashes.has_input, items)) if training_hashes else 0,
        "family": family,
        "rows_of_own_family": sum(
            count
            for systems, count in system_counts.items()
            if family and family in map(get_model_family, systems)
        ),
    }
