"""A disk cache for the outputs of an engine."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from judge_core.filesystem import hash_json
from judge_core.schema.verdict import Usage
from judge_serve.engines.base import Engine, EngineOutput, EngineRequest, HostedEngine
from judge_serve.engines.local.identity import list_v1_identities
from judge_serve.engines.store import KeyValueStore, make_store_key

FORMAT_VERSION = 1
_OUTPUT_FIELDS = [field.name for field in fields(EngineOutput)]


class CachedEngine:
    """Forwards only cache misses to `engine`, so a fully cached batch never loads a model.

    Errors are not cached, except permanent errors that were billed, such as a refusal.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.batch_size = engine.batch_size
        self.hit_count = 0
        self._store = KeyValueStore(f"readings-v{FORMAT_VERSION}")

    @property
    def identity(self) -> dict[str, Any]:
        return self.engine.identity

    def infer(self, requests: Sequence[EngineRequest]) -> list[EngineOutput]:
        keys = _make_cache_keys(self.identity, requests)
        entries = self._store.get(keys)
        if len(entries) < len(keys):
            entries = self._migrate_v1_entries(requests, keys) | entries
        if isinstance(self.engine, HostedEngine):
            entries = self._select_hosted_entries(self.engine, keys, entries)
        self.hit_count += len(entries)
        misses = {
            key: request for key, request in zip(keys, requests, strict=True) if key not in entries
        }
        if misses:
            outputs = self._infer_and_store(misses)
            entries.update(zip(misses, map(_serialize_output, outputs), strict=True))
        return [_deserialize_output(entries[key]) for key in keys]

    def start(self) -> None:
        self.engine.start()

    def close(self) -> None:
        self.engine.close()

    def _migrate_v1_entries(
        self, requests: Sequence[EngineRequest], keys: Sequence[str]
    ) -> dict[str, Any]:
        """Move entries of a format 1 identity to `keys`, which ties them to the full identity."""
        entries: dict[str, Any] = {}
        for identity in list_v1_identities(self.identity):
            new_keys = dict(zip(_make_cache_keys(identity, requests), keys, strict=True))
            if v1_entries := self._store.get(new_keys):
                entries |= {new_keys[key]: entry for key, entry in v1_entries.items()}
                self._store.put(entries)
                self._store.delete(v1_entries)
        return entries

    def _select_hosted_entries(
        self, engine: HostedEngine, keys: Sequence[str], entries: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Add the cached errors of `keys` to `entries`, and drop outdated model versions."""
        error_keys = self._make_error_keys(keys)
        errors = self._store.get(error_keys)
        cached_errors = {
            key: errors[error_key]
            for key, error_key in zip(keys, error_keys, strict=True)
            if error_key in errors
        }
        return {
            key: entry
            for key, entry in [*cached_errors.items(), *entries.items()]
            if engine.is_current_output(_deserialize_output(entry))
        }

    def _infer_and_store(self, misses: Mapping[str, EngineRequest]) -> list[EngineOutput]:
        keys, requests = list(misses), list(misses.values())
        if not isinstance(self.engine, HostedEngine):
            outputs = self.engine.infer(requests)
            pairs = zip(keys, outputs, strict=True)
            self._store.put({key: _serialize_output(out) for key, out in pairs if not out.error})
            return outputs
        error_keys = self._make_error_keys(keys)

        def store_outputs(outputs: Mapping[int, EngineOutput]) -> None:
            self._store.put(
                {
                    (error_keys if output.error else keys)[index]: _serialize_output(output)
                    for index, output in outputs.items()
                    if not output.error or (output.usage and (output.details or {}).get("lasting"))
                }
            )

        return self.engine.infer_incrementally(requests, store_outputs)

    def _make_error_keys(self, keys: Sequence[str]) -> list[str]:
        """Unlike a verdict, an error such as a truncated reply depends on `max_output_tokens`."""
        identity_hash = hash_json(strip_prices(self.identity))
        return [make_store_key([identity_hash, key]) for key in keys]


def strip_prices(identity: Any) -> Any:
    """Return `identity` without prices, which reports need but no output depends on."""
    return _remove_keys(identity, {"prices"})


def get_verdict_identity(identity: Any) -> Any:
    """Return the part of `identity` that a successful verdict depends on."""
    return _remove_keys(identity, {"prices", "max_output_tokens"})


def _remove_keys(content: Any, keys: set[str]) -> Any:
    if isinstance(content, dict):
        return {key: _remove_keys(value, keys) for key, value in content.items() if key not in keys}
    if isinstance(content, list | tuple):
        return [_remove_keys(value, keys) for value in content]
    return content


def _make_cache_keys(identity: dict[str, Any], requests: Sequence[EngineRequest]) -> list[str]:
    identity_hash = hash_json(get_verdict_identity(identity))
    return [_make_cache_key(identity_hash, request) for request in requests]


def _make_cache_key(identity_hash: str, request: EngineRequest) -> str:
    item = request.item
    # The content hash concatenates a conversation's turns, but the prompt shows their boundaries.
    turns = None
    if not isinstance(item.input, str):
        turns = [(turn.role, turn.content) for turn in item.input]
    settings = (request.reason_first, request.explain, request.sample)
    return make_store_key(
        [identity_hash, item.rubric.fingerprint, item.content_hash, turns, settings]
    )


def _serialize_output(output: EngineOutput) -> dict[str, Any]:
    entry = {name: getattr(output, name) for name in _OUTPUT_FIELDS}
    return entry | {"usage": output.usage and output.usage.model_dump()}


def _deserialize_output(entry: dict[str, Any]) -> EngineOutput:
    output = EngineOutput(**entry)
    output.usage = entry["usage"] and Usage(**entry["usage"])
    return output
