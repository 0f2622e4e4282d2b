"""Hidden states on disk, keyed by the model and the prompt."""

import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from judge_core.filesystem import atomic_write_path, get_cache_directory


class FeatureCache:
    """A directory of append-only safetensors shards whose tensor names are prompt hashes.

    Args:
        model_key: A hash of everything except the prompt that determines a hidden state.
    """

    def __init__(self, model_key: str) -> None:
        self.directory: Path = get_cache_directory() / "features-v1" / model_key

    def load(self, keys: set[str]) -> dict[str, np.ndarray]:
        """Return the cached arrays among `keys`. A corrupt shard counts as a cache miss."""
        arrays: dict[str, np.ndarray] = {}
        # The pattern excludes the hidden temporary files of an interrupted write.
        for path in sorted(self.directory.glob("[!.]*.safetensors")):
            try:
                with safe_open(path, "numpy") as shard:
                    arrays |= {key: shard.get_tensor(key) for key in keys & set(shard.keys())}
            except SafetensorError:
                path.unlink(missing_ok=True)
        return arrays

    def save(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Write `arrays` to a new shard."""
        with atomic_write_path(self.directory / f"{uuid.uuid4().hex}.safetensors") as path:
            path.write_bytes(save(dict(arrays)))
