"""The config presets and the sample data, which are packaged in the wheel."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from judge_core.filesystem import atomic_write_path
from judge_core.overwrite import validate_output_paths


def get_bundled_directory(name: Literal["configs", "data"]) -> Path:
    """Return the directory `name` in the installed package, or else in the source checkout."""
    packaged_directory = Path(__file__).parent / "_bundled" / name
    return packaged_directory if packaged_directory.is_dir() else Path(__file__).parents[1] / name


def write_sample(output_directory: Path) -> list[Path]:
    """Copy the sample to `output_directory` and return the written paths."""
    contents = {
        output_directory / path.name: path.read_bytes()
        for path in sorted(get_bundled_directory("data").iterdir())
    }
    write_bundle(contents, [], overwrite=None)
    return list(contents)


def write_bundle(
    contents: Mapping[Path, bytes], inputs: Sequence[Path], *, overwrite: bool | None
) -> None:
    """Write the files of `contents` that differ on disk, if `validate_output_paths` allows all."""
    changed_paths = [
        path
        for path, content in contents.items()
        if not path.is_file() or path.read_bytes() != content
    ]
    validate_output_paths(changed_paths, inputs, overwrite=overwrite)
    for path in changed_paths:
        with atomic_write_path(path) as temporary_path:
            temporary_path.write_bytes(contents[path])
