"""Resolution of a Hugging Face dataset to local files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub import HfFileSystem, hf_hub_download

from judge_core.datasets.column_names import format_names
from judge_core.errors import InputError
from judge_core.hub import cap_hub_timeout


def resolve_dataset_files(dataset: str, fragment: str | None) -> list[Path]:
    """Return the files of one split, which `datasets` itself would read with "NA" as null.

    Args:
        dataset: A hub id or a directory.
        fragment: `SPLIT` or `CONFIG/SPLIT`; None if the dataset has a single split.
    """
    cap_hub_timeout()
    config, _, split = (fragment or "").rpartition("/")
    try:
        if any((Path(dataset) / name).is_file() for name in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(dataset)
            splits = saved if isinstance(saved, dict) else {split: saved}
            cache_files = _select_split(dataset, splits, split).cache_files
            return [Path(file["filename"]) for file in cache_files]
        builder = datasets.load_dataset_builder(dataset, config or None)
        urls = _select_split(dataset, builder.config.data_files, split)
        return [_download_file(url) for url in urls]
    except InputError:
        raise
    except Exception as error:  # The hub, its HTTP client and `datasets` share no base class.
        raise InputError(
            f"{dataset} is not a file, and cannot be opened as a Hugging Face dataset "
            f"({str(error).strip()[:300]}). Check the path or id; a split is ID#CONFIG/SPLIT."
        ) from error


def _select_split(dataset: str, splits: Mapping[Any, Any], split_name: str) -> Any:
    splits_by_name = {str(name): split for name, split in splits.items()}
    if not split_name and len(splits_by_name) == 1:
        return next(iter(splits_by_name.values()))
    if split_name not in splits_by_name:
        raise InputError(
            f"{dataset} has the splits {format_names(list(splits_by_name))}. "
            f"Name one, as in '{dataset}#{next(iter(splits_by_name))}'."
        )
    return splits_by_name[split_name]


def _download_file(url: str) -> Path:
    if not url.startswith("hf://"):
        return Path(url)
    file: Any = HfFileSystem().resolve_path(url)
    path = hf_hub_download(
        file.repo_id, file.path_in_repo, repo_type="dataset", revision=file.revision
    )
    return Path(path)
