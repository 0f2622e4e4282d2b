"""A key-value store in SQLite, safe across threads and processes."""

import hashlib
import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from judge_core.filesystem import get_cache_directory

logger = logging.getLogger(__name__)

BUSY_TIMEOUT_SECONDS = 60


def make_store_key(content: Any) -> str:
    """Hash the JSON-serializable `content` to a store key."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


class KeyValueStore:
    """JSON values in `name`.sqlite in the cache directory.

    If the file is unusable, the store logs one warning and behaves as if it were empty.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._has_warned = False

    def get(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the values of those `keys` that are present."""
        values = {}
        with self._open_transaction() as database:
            query = "SELECT key, value FROM entries WHERE key IN (SELECT value FROM json_each(?))"
            for key, value in database.execute(query, [json.dumps(list(keys))]):
                values[key] = json.loads(value)
        return values

    def put(self, values: Mapping[str, Any]) -> None:
        """Insert or replace `values` in one transaction."""
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        with self._open_transaction() as database:
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?)", rows)

    def delete(self, keys: Iterable[str]) -> None:
        """Remove `keys`, ignoring absent ones."""
        with self._open_transaction() as database:
            database.executemany("DELETE FROM entries WHERE key = ?", ([key] for key in keys))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        # One connection per transaction is cheap, thread-safe and fork-safe.
        try:
            database = _connect_database(get_cache_directory() / f"{self.name}.sqlite")
        except (OSError, sqlite3.Error) as error:
            self._warn_once(error)
            database = _connect_database(":memory:")
        try:
            with closing(database), database:
                yield database
        except sqlite3.Error as error:
            self._warn_once(error)

    def _warn_once(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"Continuing without {self.name}.sqlite in the cache directory: {error}. "
                "Free disk space, delete that file, or set JUDGESMITH_CACHE to another directory."
            )


def _connect_database(path: Path | str) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)
    database.executescript(
        "PRAGMA synchronous = NORMAL;"
        "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;"
    )
    return database
