"""Overwrite protection: decides whether a command may write its output paths."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from judge_core.errors import InputError
from judge_core.filesystem import read_yaml
from judge_core.judge_spec import split_label_map
from judge_core.manifest import MANIFEST_FILENAME

RUN_RECORD_SUFFIX = ".run.json"
MODEL_FILE_PATTERNS = (
    *(MANIFEST_FILENAME, "*config.json", "*.safetensors*", "*.bin", "*.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
)
# The top-level keys of YAML judges that refer to other files.
_COMPOSITE_JUDGE_KEYS = ("panel", "cascade", "model")


def validate_output_paths(
    outputs: Iterable[str | Path | None], inputs: Iterable[object], *, overwrite: bool | None
) -> None:
    """Raise an `InputError` unless every path in `outputs` may be written.

    Paths are compared by the file that they resolve to, so `..`, symlinks and hard links cannot
    hide an input. An input is never replaced, even with `overwrite=True`.

    Args:
        outputs: Every file that the command would write or delete. None is skipped.
        inputs: The command's input arguments as it received them: paths (also `book.xlsx#Sheet`
            and directories), judge specs, loaded judges, and lists or mappings of these. A judge
            includes its model files, its members and their run records. Other values, such as
            in-memory rows, are ignored.
        overwrite: Whether an existing file may be replaced. None if the command has no
            `--overwrite` option.
    """
    input_arguments, resolved_paths = list(inputs), set()
    for output in filter(None, outputs):
        try:
            path = Path(output).resolve()
        except ValueError as error:
            raise InputError(f"{str(output)!r} is not a valid path: {error}.") from error
        if path in resolved_paths:
            raise InputError(f"{output} is named for two outputs. Give each its own path.")
        resolved_paths.add(path)
        if not path.exists():
            continue
        if not path.is_file():
            raise InputError(f"{output} is a directory or a device. Name a regular file to write.")
        if any(map(path.samefile, _iter_input_files(input_arguments, set()))):
            raise InputError(f"{output} is one of the inputs of this command. Name a new file.")
        if overwrite is None:
            raise InputError(f"{output} exists, and may hold someone's work. Name a new file.")
        if not overwrite:
            raise InputError(f"{output} exists. Name a new file, or replace it with --overwrite.")


def has_run_record(path: str) -> bool:
    """Return whether the file at `path` is the journal or the table of a recorded run."""
    journal_paths = (path, f"{path}.jsonl") if path else ()
    return any(Path(journal_path + RUN_RECORD_SUFFIX).is_file() for journal_path in journal_paths)


def _iter_input_files(
    source: object, visited: set[Path], base_directory: Path = Path()
) -> Iterator[Path]:
    if isinstance(source, str | os.PathLike):
        spec = str(os.fspath(source))
        for name in {spec, spec.rpartition("#")[0], split_label_map(spec)[0]} - {""}:
            # Not every string is a valid path.
            with suppress(OSError, ValueError):
                path = base_directory / os.path.expanduser(name)  # noqa: PTH111
                if path.exists() and path.resolve() not in visited:
                    visited.add(path.resolve())
                    yield from _expand_path(path, visited)
        return
    if isinstance(source, Mapping):
        children = list(source.values())
    elif isinstance(source, list | tuple):
        # A mapping in a nested list is a row of data, whose values are not paths.
        children = [child for child in source if not _is_row_list(child)]
    else:
        children = list(getattr(source, "source_paths", ()))
    for child in children:
        yield from _iter_input_files(child, visited, base_directory)


def _is_row_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(row, Mapping) for row in value)


def _expand_path(path: Path, visited: set[Path]) -> Iterator[Path]:
    if path.is_dir():
        is_model = (path / MANIFEST_FILENAME).exists() or (path / "config.json").exists()
        patterns = MODEL_FILE_PATTERNS if is_model else ["**/*"]
        yield from (file for pattern in patterns for file in path.glob(pattern) if file.is_file())
        return
    yield path
    if (record_path := path.with_name(path.name + RUN_RECORD_SUFFIX)).exists():
        yield record_path
    if path.suffix.lower() in (".yaml", ".yml"):
        content = read_yaml(path)
        members = [content.get(key) for key in _COMPOSITE_JUDGE_KEYS]
        yield from _iter_input_files(members, visited, path.parent)
