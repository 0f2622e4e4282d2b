"""Compares the model that an engine runs with the model that a judge was calibrated on."""

import logging

from judge_core.manifest import JudgeManifest
from judge_serve.engines.local.engine import LocalEngine

logger = logging.getLogger(__name__)

QUANTIZATION_FLAGS = ("--quantization", "-q", "--kv-cache-dtype")


def check_calibrated_model(manifest: JudgeManifest, engine: LocalEngine) -> bool:
    """Warn of each difference, and return whether the calibration in `manifest` is still valid.

    Another precision changes only the rounding. Quantization and another base change the weights,
    and another token limit changes which passages shortening keeps.
    """
    identity = engine.identity
    flags = identity.get("vllm_args", {})
    precision = flags.get("--dtype", identity["precision"])
    if manifest.precision and precision not in (manifest.precision, "auto"):
        logger.warning(
            f"This judge was calibrated in {manifest.precision} and runs in {precision}, "
            "so its probabilities differ slightly from those in its report."
        )
    changes = [
        f"vLLM runs with {flag}={flags[flag]}"
        for flag in QUANTIZATION_FLAGS
        if flags.get(flag, "auto") != "auto"
    ]
    # The directory of an export is not its base model.
    is_base_hashed = manifest.adapter_hash and manifest.base_hash
    if is_base_hashed and manifest.base_hash != identity.get("base_hash"):
        changes.append(f"the weight files in {manifest.base} have changed since the fit")
    if manifest.shorten and identity["max_tokens"] != manifest.max_tokens:
        changes.append(f"the fit shortened rows to max_tokens={manifest.max_tokens}")
    if changes:
        logger.warning(f"Verdicts are marked as not calibrated, because {' and '.join(changes)}.")
    return not changes
