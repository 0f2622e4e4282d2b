"""The definition of a public set, and helpers that group and split its rows."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from judge_train.public.download import UpstreamFiles

type Row = dict[str, Any]
type Tables = dict[str, list[Row]]
"""Rows by file stem, such as `train` or `recorded/gpt-4`."""

TEST_BUCKET_COUNT = 3
"""How many of the ten hash buckets form the test split."""


@dataclass(frozen=True)
class DatasetSpec:
    """How to build a public set.

    Attributes:
        repositories: The GitHub repositories that hold its files, as OWNER/REPOSITORY.
        rubrics_yaml: The content of rubrics.yaml.
        build_tables: Converts the upstream files to golden rows and recorded verdicts.
        credit: The authors and annotators.
        licence: The terms of use.
    """

    repositories: tuple[str, ...]
    rubrics_yaml: str
    build_tables: Callable[[UpstreamFiles], Tables]
    credit: str
    licence: str


def make_group_id(text: str) -> str:
    """Return a stable group id for the input `text`."""
    return _hash_text(text)[:12]


def split_rows(rows: Iterable[Row]) -> Tables:
    """Split `rows` into `train` and `test` by the hash of their group."""
    tables: Tables = {"train": [], "test": []}
    for row in rows:
        is_test = int(_hash_text(row["group"]), 16) % 10 < TEST_BUCKET_COUNT
        tables["test" if is_test else "train"].append(row)
    return tables


def make_verdict_row(row_id: str, label: str | int | None, **fields: Any) -> Row:
    """Return a recorded verdict. A `label` of None marks a reply that could not be parsed."""
    fields = {"error": "unreadable" if label is None else None, **fields}
    return {"id": row_id, "label": label} | {name: value for name, value in fields.items() if value}


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
