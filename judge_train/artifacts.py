"""Output locking and overwrite protection. An existing judge is replaced only by a finished one."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from judge_core.errors import InputError
from judge_core.filesystem import write_text_atomic
from judge_core.manifest import MANIFEST_FILENAME
from judge_core.overwrite import MODEL_FILE_PATTERNS, validate_output_paths

WORK_DIRECTORY = ".unfinished"
LOG_DIRECTORY = "logs"
FINGERPRINT_FILENAME = "plan"
JUDGE_FILE_PATTERNS = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "model*.safetensors*"),
    *("report.html", "report.json", "report.md", "verdicts/tuned.jsonl*", "verdicts/base.jsonl*"),
)


def validate_output_directory(out: Path, inputs: Iterable[object], overwrite: bool) -> None:
    """Raise `InputError` unless a judge may be written to `out`.

    Args:
        out: The output directory. Without `overwrite` it must be empty or hold an unfinished fit.
        inputs: The command's inputs, as for `validate_output_paths`. None may be replaced.
        overwrite: Whether other files may be replaced.
    """
    out = out.resolve()
    if out.exists() and not out.is_dir():
        raise InputError(f"--out must be a directory, but {out} is a file.")
    patterns = (*JUDGE_FILE_PATTERNS, *MODEL_FILE_PATTERNS, "README.md", "verdicts/*.jsonl*")
    output_paths = {path.resolve() for pattern in patterns for path in out.glob(pattern)}
    validate_output_paths(sorted(output_paths), inputs, overwrite=True)
    if overwrite or not out.exists() or (out / WORK_DIRECTORY / FINGERPRINT_FILENAME).exists():
        return
    if {path.name for path in out.iterdir()} - {WORK_DIRECTORY, LOG_DIRECTORY}:
        content = "a judge" if (out / MANIFEST_FILENAME).exists() else "other files"
        raise InputError(f"{out} already holds {content}. Change --out, or add --overwrite.")


@contextmanager
def translate_write_errors(out: Path) -> Iterator[None]:
    """Convert an I/O error, such as a full disk under `out` or the cache, to `InputError`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"I/O error while writing {out}: {error}. Check the free disk space and the "
            "permissions, then repeat the command."
        ) from error


@contextmanager
def lock_output_directory(out: Path, fingerprint: str, overwrite: bool) -> Iterator[None]:
    """Lock `out` and prepare its work directory, which is removed if the block succeeds.

    Args:
        out: The output directory.
        fingerprint: The hash of the fit's inputs. Checkpoints with the same hash are kept.
        overwrite: Whether checkpoints with another hash may be deleted.
    """
    work_directory = out / WORK_DIRECTORY
    with translate_write_errors(out):
        work_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(work_directory / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another fit is writing to {out}. Change --out.") from None
        with lock:
            fingerprint_path = work_directory / FINGERPRINT_FILENAME
            if fingerprint_path.exists() and fingerprint_path.read_text() != fingerprint:
                has_weights = any(work_directory.rglob("*.safetensors"))
                if (has_weights or (out / MANIFEST_FILENAME).exists()) and not overwrite:
                    raise InputError(
                        f"{out} holds an unfinished fit with other data or settings. Repeat that "
                        "command to resume it, or add --overwrite to discard it."
                    )
                for stale_directory in work_directory.glob("*/"):
                    shutil.rmtree(stale_directory)
            write_text_atomic(fingerprint_path, fingerprint)
            yield
        shutil.rmtree(work_directory)


def publish_judge(source: Path, out: Path) -> None:
    """Move the files of the finished judge in `source` to `out`, the manifest last."""
    targets = {path: out / path.relative_to(source) for path in source.rglob("*") if path.is_file()}
    if (out / MANIFEST_FILENAME).exists():
        # Transformers would load a stale adapter on top of merged weights.
        old_paths = {path for pattern in JUDGE_FILE_PATTERNS for path in out.glob(pattern)}
        for stale_path in old_paths - set(targets.values()):
            stale_path.unlink()
    for path in sorted(targets, key=lambda path: path.name == MANIFEST_FILENAME):
        target = targets[path]
        target.parent.mkdir(parents=True, exist_ok=True)
        # A new file gets the manifest's mode, because safetensors ignores the umask.
        shutil.copymode(target if target.exists() else source / MANIFEST_FILENAME, path)
        path.replace(target)
