"""The parts of a local engine's identity that come from vLLM options, and its older format."""

from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from judge_core.modeling.hardware import resolve_precision
from judge_serve.options import JudgeOptions

# These affect only capacity, speed, logging or access. Any other flag may change a verdict.
NEUTRAL_VLLM_FLAGS = frozenset(
    {
        *("--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"),
        *("-tp", "-pp", "-dp", "--distributed-executor-backend", "--enable-expert-parallel"),
        *("--gpu-memory-utilization", "--kv-cache-memory-bytes", "--cpu-offload-gb"),
        *("--max-model-len", "--max-num-seqs", "--max-num-batched-tokens", "--block-size"),
        *("--enforce-eager", "--enable-prefix-caching", "--no-enable-prefix-caching"),
        *("--disable-log-stats", "--uvicorn-log-level", "--download-dir"),
        *("--api-key", "--hf-token"),
    }
)


def parse_vllm_flags(arguments: Sequence[str]) -> dict[str, str]:
    """Map each flag in `arguments` to its values, for either `--a b` or `--a=b`."""
    flags: dict[str, str] = {}
    flag = ""
    for argument in arguments:
        if argument.startswith("-") and argument.lstrip("-")[:1].isalpha():
            flag, _, value = argument.partition("=")
            flag = flag.replace("_", "-")
            flags[flag] = value
        else:
            flags[flag] = f"{flags.get(flag, '')} {argument}".lstrip()
    return flags


def get_vllm_identity(options: JudgeOptions) -> dict[str, Any]:
    """Return the vLLM settings in `options` that can change a verdict, without credentials."""
    if options.vllm_url:
        return {"vllm_url": urlsplit(options.vllm_url).netloc.rpartition("@")[2]}
    flags = parse_vllm_flags(options.vllm_args)
    flags = {flag: value for flag, value in flags.items() if flag not in NEUTRAL_VLLM_FLAGS}
    settings = {"vllm_args": flags, "vllm_lora": options.vllm_lora}
    return {name: value for name, value in settings.items() if value}


def list_v1_identities(identity: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the other forms in which caches and run records of format 1 hold `identity`.

    That format lacks the `base_hash` of a local engine, and stores the precision `auto` unresolved.
    Local engines may be nested in `identity`, as in a panel.
    """
    variants = []
    for restore_auto in (True, False):
        variant = _convert_to_v1(identity, restore_auto)
        if variant != identity and variant not in variants:
            variants.append(variant)
    return variants


def _convert_to_v1(value: Any, restore_auto: bool) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_convert_to_v1(element, restore_auto) for element in value)
    if not isinstance(value, dict):
        return value
    if value.get("kind") != "local":
        return {key: _convert_to_v1(element, restore_auto) for key, element in value.items()}
    # `vllm_url` and `vllm_lora` stay: without them this is the current identity of another engine.
    converted = {key: element for key, element in value.items() if key != "base_hash"}
    if restore_auto and value.get("precision") == resolve_precision("auto"):
        converted["precision"] = "auto"
    return converted
