"""Upstream files, each pinned to a commit and a hash in SHA256SUMS."""

import csv
import json
import logging
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from judge_core.errors import EngineError, InputError
from judge_core.filesystem import get_cache_directory, hash_file
from judge_core.progress import track_progress

DEFAULT_BASE_URL = "https://raw.githubusercontent.com"
TIMEOUT_SECONDS = 60


class UpstreamFiles:
    """Verified files, each addressed by a suffix of its path."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths

    def read_json(self, name: str) -> Any:
        """Parse the JSON file whose path ends in `name`."""
        return json.loads(self._find_path(name).read_bytes())

    def read_jsonl(self, name: str) -> list[Any]:
        """Parse the JSON Lines file whose path ends in `name`."""
        return [json.loads(line) for line in self._find_path(name).read_bytes().splitlines()]

    def read_csv(self, name: str, delimiter: str = ",") -> list[dict[str, str]]:
        """Parse the `delimiter`-separated file whose path ends in `name`."""
        with self._find_path(name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file, delimiter=delimiter))

    def _find_path(self, name: str) -> Path:
        return next(path for path in self.paths if path.match(name))


def load_pinned_hashes(repositories: Sequence[str]) -> dict[str, str]:
    """Return the SHA-256 of each OWNER/REPOSITORY/COMMIT/PATH of `repositories`."""
    lines = (files(__package__) / "SHA256SUMS").read_text(encoding="utf-8").splitlines()
    prefixes = tuple(f"{repository}/" for repository in repositories)
    return {name: sha256 for sha256, name in map(str.split, lines) if name.startswith(prefixes)}


def fetch_files(hashes: Mapping[str, str], source: str | Path | None) -> UpstreamFiles:
    """Return the verified files. Downloads are cached.

    Args:
        hashes: The expected SHA-256 of each file.
        source: A directory with the files, or the URL of a mirror. None means GitHub.
    """
    source = str(source or DEFAULT_BASE_URL)
    if source.startswith(("http://", "https://")):
        directory = get_cache_directory() / "upstream"
        with track_progress("Downloading", len(hashes)) as advance_progress:
            for name, sha256 in hashes.items():
                _download_file(f"{source.rstrip('/')}/{name}", sha256, directory / name)
                advance_progress(1)
        return UpstreamFiles([directory / name for name in hashes])

    paths = {Path(source, name): sha256 for name, sha256 in hashes.items()}
    invalid_paths = [
        path for path, sha256 in paths.items() if not path.is_file() or hash_file(path) != sha256
    ]
    if invalid_paths:
        reason = "does not match its pinned hash" if invalid_paths[0].is_file() else "is missing"
        raise InputError(
            f"{invalid_paths[0]} {reason} ({len(invalid_paths)} of {len(hashes)} files are missing "
            "or changed). --from takes a directory of unchanged files, laid out as "
            "OWNER/REPOSITORY/COMMIT/PATH."
        )
    return UpstreamFiles(list(paths))


def _download_file(url: str, sha256: str, path: Path) -> None:
    import pooch  # Slow to import, and only a download needs it.

    pooch.get_logger().setLevel(logging.WARNING)  # Its own handler prints a line for each file.
    remedy = "Run the command again to fetch the missing files, or pass a local copy with --from."
    downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
    try:
        pooch.retrieve(url, sha256, fname=path.name, path=path.parent, downloader=downloader)
    except OSError as error:  # Includes every exception of `requests`.
        raise EngineError(f"Cannot download {url}: {error}. {remedy}") from error
    except ValueError as error:
        raise EngineError(f"{url} does not match its pinned hash. {remedy}") from error
