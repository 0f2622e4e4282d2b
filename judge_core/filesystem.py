"""Configuration file parsing, atomic writes and content hashes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from judge_core.errors import InputError

MAX_YAML_BYTES = 1_000_000
MAX_YAML_DEPTH = 32
MAX_YAML_NODES = 100_000
MAX_YAML_CHARACTERS = 10_000_000


class _YamlConverter:
    """Converts a YAML node graph to Python values, with limits on alias expansion.

    Scalars stay strings, so that a level named `no` is not a boolean. Pydantic converts the rest.
    """

    def __init__(self) -> None:
        self._node_count = self._character_count = 0

    def convert_node(self, node: yaml.Node, depth: int = 0) -> Any:
        self._node_count += 1
        if depth > MAX_YAML_DEPTH:
            raise _build_yaml_error(node, f"nesting exceeds {MAX_YAML_DEPTH} levels")
        if self._node_count > MAX_YAML_NODES or self._character_count > MAX_YAML_CHARACTERS:
            raise _build_yaml_error(
                node,
                f"with aliases expanded, it exceeds {MAX_YAML_NODES:,} values or "
                f"{MAX_YAML_CHARACTERS:,} characters",
            )
        if isinstance(node, yaml.ScalarNode):
            is_null = node.style is None and node.value in ("", "~", "null")
            return None if is_null else self._convert_string(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(child, depth + 1) for child in node.value]
        return self._convert_mapping(node, depth)

    def _convert_string(self, node: yaml.ScalarNode) -> str:
        self._character_count += len(node.value)
        # PyYAML decodes each \uXXXX escape separately, which leaves surrogates in the string.
        return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def _convert_mapping(self, node: yaml.Node, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        mapping: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise _build_yaml_error(key_node, "a key must be a string")
            key, value = self._convert_string(key_node), self.convert_node(value_node, depth + 1)
            if key == "<<" and key_node.style is None:
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise _build_yaml_error(key_node, "the merge key `<<` takes mappings")
                    inherited |= {name: parent[name] for name in parent if name not in inherited}
            elif key in mapping:
                raise _build_yaml_error(key_node, f"the key {key[:60]!r} repeats")
            else:
                mapping[key] = value
        return inherited | mapping


def _build_yaml_error(node: yaml.Node, problem: str) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read the YAML mapping at `path`. Every scalar in the result is a string or None."""
    try:
        if path.stat().st_size > MAX_YAML_BYTES:
            raise InputError(f"{path} is over {MAX_YAML_BYTES:,} bytes. Is it the right file?")
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.BaseLoader)
        content = root and _YamlConverter().convert_node(root)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except RecursionError:
        raise InputError(
            f"{path} is not valid YAML: nesting exceeds {MAX_YAML_DEPTH} levels"
        ) from None
    # PyYAML raises the last two for an escape that is not a code point.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a YAML mapping, with lines such as `name: value`.")
    return content


def validate_model[Model: BaseModel](model: type[Model], content: Any, location: object) -> Model:
    """Validate `content` as `model`, or raise an `InputError` that lists each invalid field.

    Args:
        model: The pydantic model class.
        content: The parsed data.
        location: The prefix of each error message, such as a file path.
    """
    try:
        return model.model_validate(content)
    except ValidationError as error:
        messages = []
        for issue in error.errors():
            message = issue["msg"].removeprefix("Value error, ")
            if issue["type"] == "extra_forbidden":
                message = "unknown key; remove it or correct its spelling"
                if len(issue["loc"]) == 1:
                    valid_keys = (field.alias or name for name, field in model.model_fields.items())
                    message += f" (valid keys: {', '.join(valid_keys)})"
            field_path = ".".join(map(str, issue["loc"]))
            messages.append(": ".join(filter(None, [str(location), field_path, message])))
        raise InputError.from_messages(messages) from error


@contextmanager
def atomic_write_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block exits without an error.

    An existing file keeps its mode, and a symlink keeps pointing to the replaced file.
    """
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is a directory or a device. Name a regular file to write.")
    temporary_path = target.with_name(f".{path.stem}.{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            temporary_path.touch(mode=0o600)
        yield temporary_path
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another path."
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text_atomic(path: Path, text: str) -> None:
    """Atomically replace `path` with `text`, encoded as UTF-8."""
    with atomic_write_path(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def hash_json(content: Any) -> str:
    """Return a stable 16-digit hexadecimal hash of the JSON-serialisable `content`."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Create and return the directory of merged weights and cached engine outputs."""
    default = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "judgesmith"
    directory = Path(os.environ.get("JUDGESMITH_CACHE", default))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
