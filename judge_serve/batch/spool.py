"""The validated input of a run, buffered in a temporary file."""

import hashlib
import json
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import IO, Any, NamedTuple

from judge_core.filesystem import hash_json
from judge_core.schema.item import Item
from judge_core.schema.verdict import Verdict

ENTRIES_PER_CHUNK = 256


class SpoolEntry(NamedTuple):
    """An item with its line index in the output and its original row."""

    line_index: int
    item: Item
    row: Mapping[str, Any]


BatchFactory = Callable[[], Iterator[Sequence[SpoolEntry]]]
"""Returns the same batches at each call."""
BatchResults = Generator[tuple[Sequence[SpoolEntry], list[Verdict]]]


class Spool:
    """Reads the whole input once, so that an invalid row is reported before any is judged.

    The judged rows are then the validated rows, even if the source changes during the run.

    Args:
        rows: Each item with its original row.
        file: A private temporary file, since its content is unpickled.

    Attributes:
        item_count: The number of items.
        content_hash: The hash of all items and rows, in order.
        rubrics_hash: The hash of the set of their rubrics.
    """

    def __init__(self, rows: Iterable[tuple[Item, Mapping[str, Any]]], file: IO[bytes]) -> None:
        self._file, self._chunk_count, self.item_count = file, 0, 0
        hasher, rubric_fingerprints = hashlib.sha256(), set()
        entries = (SpoolEntry(index, item, row) for index, (item, row) in enumerate(rows))
        for chunk in batched(entries, ENTRIES_PER_CHUNK, strict=False):
            content = [(item.key, item.content_hash, list(row.items())) for _, item, row in chunk]
            hasher.update(json.dumps(content, default=str).encode())
            rubric_fingerprints |= {entry.item.rubric.fingerprint for entry in chunk}
            pickle.dump(chunk, file)
            self._chunk_count += 1
            self.item_count += len(chunk)
        file.flush()
        self.content_hash = hasher.hexdigest()[:16]
        self.rubrics_hash = hash_json(sorted(rubric_fingerprints))

    def __iter__(self) -> Iterator[SpoolEntry]:
        offset = 0
        for _ in range(self._chunk_count):
            self._file.seek(offset)
            chunk = pickle.load(self._file)
            offset = self._file.tell()
            yield from chunk
