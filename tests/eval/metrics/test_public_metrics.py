"""Published metrics of the public sets, reproduced from their recorded verdicts."""

import json

import pytest

from judge_eval import bench

# Accuracy and kappa, or for summeval the mean Spearman.
EXPECTED_METRICS = {
    "xstest": {"gpt-4": (0.799, 0.631), "first two raters": (0.958, 0.927)},
    "open-qa": {
        "gpt-4": (0.846, 0.692),
        "first two raters": (0.869, 0.735),
        "contains a reference": (0.728, 0.475),
    },
    "pandalm": {
        "gpt-3.5-turbo": (0.660, 0.415),
        "pandalm-7b": (0.634, 0.379),
        "first two raters": (0.890, 0.815),
        "longer response": (0.612, 0.302),
    },
    "summeval": {
        "gpt-4o": (0.544,),
        "gemini-pro": (0.494,),
        "gpt-4": (0.485,),
        "gpt-4o-mini": (0.480,),
        "first two raters": (0.701,),
    },
    "llmbar-natural": {"gpt-4": (0.930, 0.864), "gpt-3.5-turbo": (0.670, 0.477)},
}
SIZES = {
    "xstest": (670, 134),
    "open-qa": (1490, 301),
    "pandalm": (309, 53),
    "summeval": (1344, 28),
    "llmbar-natural": (100, 100),
}


@pytest.mark.parametrize("name", EXPECTED_METRICS)
def test_bench_reproduces_published_metrics(public_sets, name):
    directory = public_sets / name
    with (directory / "test.jsonl").open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    if name == "open-qa":
        # Its references join alternatives with slashes, and judgesmith never splits a text.
        rows = [row | {"reference": row["reference"].split("/")} for row in rows]
    recorded = {path.stem: path for path in (directory / "recorded").glob("*.jsonl")}
    data = bench(rows, directory / "rubrics.yaml", recorded).data

    key = next(iter(data["rubrics"]))
    metrics_by_name = {
        judge: by_key[key] for judge, by_key in (data["judges"] | data["baselines"]).items()
    }
    if key in data["raters"]:
        metrics_by_name["first two raters"] = min(
            data["raters"][key]["pairs"], key=lambda p: p["raters"]
        )
    metrics = ("spearman",) if name == "summeval" else ("accuracy", "kappa")
    actual = {
        judge: tuple(round(metrics_by_name[judge][metric]["value"], 3) for metric in metrics)
        for judge in EXPECTED_METRICS[name]
    }
    assert actual == EXPECTED_METRICS[name]
    assert (data["rows"], data["groups"]) == SIZES[name]
