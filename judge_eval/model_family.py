"""Infer a model's family from its name, to detect self-preference bias."""

import re

_FAMILY_PATTERNS = {
    # A parameter count after "gpt", as in cerebras-gpt-6.7b, indicates another vendor.
    "gpt": r"gpt-?(?:[3-9](?![\d.]*b\b|all)|oss)|chatgpt|o[134](?![a-z0-9])|text-davinci",
    **{name: name for name in ("claude", "deepseek", "llama", "qwen", "smollm", "grok")},
    "gemini": "gemini|gemma",
    "mistral": "m(?:is|ix|inis)tral",
    "phi": r"phi-?\d",
}


def get_model_family(model: str | None) -> str | None:
    """Return the family of `model`, or its base name if no family matches."""
    name = re.split("[/:]", (model or "").casefold().rstrip("/"))[-1]
    for family, pattern in _FAMILY_PATTERNS.items():
        if re.search(rf"(?<![a-z])(?:{pattern})", name):
            return family
    return name or None
