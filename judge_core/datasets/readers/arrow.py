"""Reader for Parquet and Arrow files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from judge_core.datasets.readers.grid import NumberedRows
from judge_core.datasets.values import parse_dict
from judge_core.errors import InputError

JSON_COLUMN_METADATA = {b"judgesmith": b"json"}
"""Marks a column of mixed types whose values are stored as JSON text."""
BATCH_SIZE = 1024


def iter_arrow_rows(path: Path) -> NumberedRows:
    """Stream the rows of the Parquet or Arrow IPC file at `path`."""
    number = 0
    try:
        for batch in _iter_batches(path):
            columns = {field.name: _decode_column(batch, field) for field in batch.schema}
            for values in zip(*columns.values(), strict=True):
                number += 1
                yield number, dict(zip(columns, values, strict=True))
    except (pa.ArrowException, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{path} cannot be read: {error} Save it again.") from error


def _iter_batches(path: Path) -> Iterator[pa.RecordBatch]:
    if path.suffix.lower() == ".arrow":
        with pa.ipc.open_stream(str(path)) as stream:
            yield from stream
    else:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_SIZE, use_threads=False)


def _decode_column(batch: pa.RecordBatch, field: pa.Field) -> list[Any]:
    values = batch[field.name].to_pylist()
    if field.metadata == JSON_COLUMN_METADATA:
        return [value and json.loads(value) for value in values]
    if pa.types.is_map(field.type):
        return [value and dict(value) for value in values]
    match parse_dict((batch.schema.metadata or {}).get(b"huggingface", b"").decode()):
        case {"info": {"features": {field.name: {"_type": "ClassLabel", "names": list(names)}}}}:
            return list(map(dict(enumerate(names)).get, values))
    return values
