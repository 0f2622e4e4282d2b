"""Merge a fitted judge into a standard model directory that is also a judge."""

import tempfile
from pathlib import Path

from judge_core.errors import InputError
from judge_core.filesystem import validate_model, write_text_atomic
from judge_core.manifest import MANIFEST_FILENAME, JudgeManifest
from judge_core.modeling.types import Precision
from judge_core.modeling.weights import Weights
from judge_serve.judges.local import load_fitted_judge, resolve_fitted_weights
from judge_serve.options import JudgeOptions
from judge_train.artifacts import publish_judge, translate_write_errors, validate_output_directory
from judge_train.model_card import render_model_card


def export(
    judge: str | Path, out: str | Path, *, precision: Precision = "auto", overwrite: bool = False
) -> Path:
    """Merge a judge's adapter into its base model, and write the result if it passes the probes.

    Args:
        judge: A directory that `fit` wrote.
        out: The output directory, which is also the return value.
        precision: The dtype of the merged weights.
        overwrite: Whether to replace a judge in `out`.
    """
    source, out = Path(judge), Path(out)
    manifest = JudgeManifest.load(source) if (source / MANIFEST_FILENAME).is_file() else None
    if manifest is None or manifest.adapter_hash is None:
        raise InputError(f"{judge} has no adapter to merge. Pass a directory from `judge fit`.")
    settings = {"engine": "transformers", "precision": precision}
    options = validate_model(JudgeOptions, settings, "options")
    validate_output_directory(out, [source, manifest.base], overwrite)
    weights = resolve_fitted_weights(source, manifest)

    from judge_core.modeling.loader import save_merged_model

    with translate_write_errors(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as name:
            temporary_directory = Path(name)
            save_merged_model(weights, precision, temporary_directory)
            manifest = manifest.model_copy(update={"adapter_hash": None})
            with load_fitted_judge(Weights.resolve(name), manifest, {}, options) as exported:
                exported.start()
            write_text_atomic(temporary_directory / "README.md", render_model_card(manifest))
            manifest.save(temporary_directory)
            publish_judge(temporary_directory, out)
    return out
