"""Generation of item ids and detection of duplicates."""

import hashlib
import sqlite3

from judge_core.errors import InputError

MAX_KEYS_IN_MEMORY = 50_000

Key = tuple[object, ...]


def hash_texts(texts: list[str]) -> str:
    """Return a content id that ignores line endings and whitespace around each of `texts`."""
    content = "\0".join([text.strip() for text in texts]).replace("\r\n", "\n")
    return hashlib.sha256(content.encode()).hexdigest()[:16]


class IdRegistry:
    """The ids of the rows read so far.

    Args:
        spill_to_disk: Keep memory constant by storing later ids in a temporary database.
    """

    def __init__(self, spill_to_disk: bool) -> None:
        self._spill_to_disk = spill_to_disk
        self._memory: dict[Key, tuple[int, int]] = {}
        self._database: sqlite3.Connection | None = None

    def generate_id(self, content_id: str, rubric_name: str, rater: str | None) -> str:
        """Return `content_id`, with a suffix if it already occurred for `rater`."""
        key = ("count", content_id, rubric_name, rater)
        count = 1 + (self._get_entry(key) or (0, 0))[0]
        self._put_entry(key, (count, 0))
        return content_id if count == 1 else f"{content_id}-{count}"

    def register(
        self, id: str, rubric_name: str, row_number: int, rater: str | None, content_id: str
    ) -> bool:
        """Record an item and return whether it is new.

        Raises:
            InputError: `id` repeats, other than for another `rater` with the same `content_id`.
        """
        checksum = int(content_id[:15], 16) if rater else 0
        first_entry = self._get_entry((id, rubric_name))
        rater_entry = self._get_entry((id, rubric_name, rater)) if rater else first_entry
        if first_entry and (rater_entry or first_entry[1] != checksum):
            detail = ""
            if rater:
                detail = f" from rater {rater[:40]!r}" if rater_entry else " with other text"
            raise InputError(
                f"duplicate id {id[:60]!r} for rubric {rubric_name!r}{detail}, first seen in row "
                f"{(rater_entry or first_entry)[0]}. Make the ids unique (--column id=none derives "
                "them), or name the raters of repeated rows with --column rater=COLUMN."
            )
        if rater:
            self._put_entry((id, rubric_name, rater), (row_number, 0))
        if not first_entry:
            self._put_entry((id, rubric_name), (row_number, checksum))
        return not first_entry

    def close(self) -> None:
        """Delete the temporary database."""
        if self._database is not None:
            self._database.close()

    def _get_entry(self, key: Key) -> tuple[int, int] | None:
        if self._database is None or key in self._memory:
            return self._memory.get(key)
        return self._database.execute("SELECT a, b FROM ids WHERE key = ?", [repr(key)]).fetchone()

    def _put_entry(self, key: Key, entry: tuple[int, int]) -> None:
        if not self._spill_to_disk or len(self._memory) < MAX_KEYS_IN_MEMORY or key in self._memory:
            self._memory[key] = entry
            return
        if self._database is None:
            self._database = sqlite3.connect("", check_same_thread=False)
            self._database.execute("CREATE TABLE ids (key TEXT PRIMARY KEY, a, b) WITHOUT ROWID")
        self._database.execute("REPLACE INTO ids VALUES (?, ?, ?)", [repr(key), *entry])
