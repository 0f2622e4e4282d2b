"""Identifies the weights of a local judge without loading them."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from judge_core.errors import InputError
from judge_core.filesystem import hash_file, hash_json
from judge_core.hub import cap_hub_timeout
from judge_core.modeling.errors import summarize_error, translate_load_errors

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_config.json")
DEFAULT_CONTEXT_LENGTH = 8192
CHECKPOINT_SUFFIXES = (".safetensors", ".bin")
# A larger checkpoint file is hashed from this many evenly spaced blocks.
HASHED_BLOCK_COUNT, HASHED_BLOCK_BYTES = 512, 16_384


@dataclass(frozen=True)
class Weights:
    """A base model with an optional LoRA adapter.

    Attributes:
        base: A hub id, or the absolute path of a model directory.
        revision: The hub commit, or a hash of the directory's file names, sizes and times.
        adapter: The adapter's directory.
        adapter_hash: A hash of the adapter's files.
        layer_count: Load only the first `layer_count` decoder layers, and untie the output head
            from the embeddings. None loads the model unchanged.
    """

    base: str
    revision: str
    adapter: Path | None = None
    adapter_hash: str | None = None
    layer_count: int | None = None

    @classmethod
    def resolve(cls, model: str, revision: str | None = None) -> Weights:
        """Resolve `model`, a directory or a hub id at `revision`, to a fixed version."""
        directory = Path(model).expanduser()
        if (directory / "config.json").is_file():
            files = [path for path in sorted(directory.iterdir()) if path.is_file()]
            metadata = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
            return cls(str(directory.resolve()), hash_json(metadata))
        if directory.is_dir():
            raise InputError(
                f"{model} holds neither a finished judge (judge.json) nor a model (config.json). "
                "If a fit was interrupted, run the same command again."
            )
        from huggingface_hub import hf_hub_download

        cap_hub_timeout()
        try:
            config_path = hf_hub_download(model, "config.json", revision=revision)
        except Exception as error:  # The hub's errors share no base class.
            raise InputError(
                f"{model!r} is not a local directory or a model on the Hugging Face hub "
                f"({summarize_error(error)}). Check the name and the network; "
                "a gated model needs `hf auth login`."
            ) from error
        return cls(model, Path(config_path).parent.name)

    def with_adapter(self, directory: Path) -> Weights:
        """Return these weights with the adapter in `directory`."""
        try:
            hashes = [hash_file(directory / name) for name in ADAPTER_FILES]
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}. Restore it or fit again.") from error
        return replace(self, adapter=directory.resolve(), adapter_hash=hash_json(hashes))

    def without_adapter(self) -> Weights:
        """Return the base model, with the same `layer_count`."""
        return replace(self, adapter=None, adapter_hash=None)

    def matches_model_name(self, *names: str) -> bool:
        """Return whether any of `names`, as a server lists them, refers to the base model."""
        return any(self.base in (name, str(Path(name).resolve())) for name in names)

    @property
    def name(self) -> str:
        """A name derived from the content, so that a retrained adapter gets a new one."""
        depth = [] if self.layer_count is None else [self.layer_count]
        return f"judge-{hash_json([self.base, self.revision, self.adapter_hash, *depth])}"

    @property
    def hub_revision(self) -> str | None:
        """The hub commit, or None for a local directory."""
        return None if Path(self.base).is_absolute() else self.revision

    def hash_base_checkpoint(self) -> str | None:
        """Hash the weight files of a local base model. Return None for a hub model."""
        if self.hub_revision is not None:
            return None
        with translate_load_errors(self.base):
            paths = sorted(Path(self.base).iterdir())
            return hash_json([_hash_blocks(p) for p in paths if p.suffix in CHECKPOINT_SUFFIXES])

    def load_pretrained(self, auto_class: str, **options: Any) -> Any:
        """Call `from_pretrained(base, **options)` of the Transformers class `auto_class`."""
        import transformers

        cap_hub_timeout()
        transformers.logging.disable_progress_bar()
        if auto_class == "AutoTokenizer":
            # With mistral_common installed, a tekken.json selects a class without chat templates.
            options["mistral_format"] = False
        with translate_load_errors(f"{self.base} as a causal language model"):
            return getattr(transformers, auto_class).from_pretrained(
                self.base, revision=self.hub_revision, trust_remote_code=False, **options
            )

    def get_context_length(self) -> int:
        """Return the model's maximum sequence length in tokens."""
        config = self.load_pretrained("AutoConfig").get_text_config()
        return getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH


def _hash_blocks(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for offset in range(0, size, max(HASHED_BLOCK_BYTES, size // HASHED_BLOCK_COUNT)):
            file.seek(offset)
            digest.update(file.read(HASHED_BLOCK_BYTES))
    return digest.hexdigest()
