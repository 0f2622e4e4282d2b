"""The README of a judge directory, in the Hugging Face model card format."""

from pathlib import Path

import yaml

from judge_core.manifest import MANIFEST_FILENAME, JudgeManifest
from judge_eval.display import escape_markdown, format_markdown_table


def render_model_card(manifest: JudgeManifest) -> str:
    """Return Markdown with the base model, the rubrics and the test metrics of `manifest`."""
    is_hub_model = not Path(manifest.base).is_absolute()
    metadata = {
        "library_name": "peft" if manifest.adapter_hash else "transformers",
        "tags": ["judgesmith", "llm-as-a-judge"],
    } | ({"base_model": manifest.base} if is_hub_model else {})
    rubric_rows = [[name, r.kind, r.criteria] for name, r in manifest.rubrics.items()]
    metric_rows = [
        [rubric_name, name, "{value:.3f} ({low:.3f} to {high:.3f})".format_map(metric)]
        for rubric_name, metrics in manifest.metrics.items()
        for name, metric in metrics.items()
        if isinstance(metric, dict) and None not in map(metric.get, ("value", "low", "high"))
    ]
    truncation_note = (
        f"\nThe adapter applies to the first {manifest.layer_count} layers of the base model. "
        "`judge export` writes that as a standard model."
        if manifest.layer_count and manifest.adapter_hash
        else ""
    )
    return f"""---
{yaml.safe_dump(metadata)}---

# A judge tuned from {escape_markdown(manifest.base if is_hub_model else Path(manifest.base).name)}

Run it with `judge run DIRECTORY ITEMS --out verdicts.jsonl`. `{MANIFEST_FILENAME}` holds the
prompt and the calibration; with another prompt, the weights give different verdicts.
The base model's licence applies.{truncation_note}

## Rubrics

{format_markdown_table(["Name", "Kind", "Criteria"], rubric_rows)}

## Agreement with held-out labels

{format_markdown_table(["Rubric", "Metric", "Value (95% interval)"], metric_rows)}
"""
