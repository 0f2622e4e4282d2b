"""Shares base models and GPU memory between local engines that are used together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

from judge_core.modeling.hardware import has_gpu_driver, resolve_precision
from judge_serve.engines.local.engine import LocalEngine, create_backend


def share_backends(engines: Iterable[LocalEngine]) -> None:
    """Give `engines` with the same base model one backend, and divide the GPU between servers.

    An engine that has already started keeps its backend.
    """
    engines_by_key = defaultdict(list)
    for engine in engines:
        if not engine.is_started:
            engines_by_key[_get_sharing_key(engine)].append(engine)
    groups = list(engines_by_key.values())
    server_groups = [group for group in groups if _starts_server(group[0])]
    for group in groups:
        other_models = [other[0].weights for other in server_groups if other is not group]
        if len(group) > 1 or (other_models and group in server_groups):
            backend = create_backend(group, other_models)
            for engine in group:
                engine.backend = backend


def _starts_server(engine: LocalEngine) -> bool:
    return engine.backend_name == "vllm" and not engine.options.vllm_url


def _get_sharing_key(engine: LocalEngine) -> Hashable:
    weights, options = engine.weights, engine.options
    precision = resolve_precision(options.precision)
    # vLLM cannot apply an adapter to a truncated model, or in float32 on a GPU.
    needs_merge = _starts_server(engine) and (
        weights.layer_count is not None or (precision == "float32" and has_gpu_driver())
    )
    model = weights if needs_merge else weights.without_adapter()
    return model, engine.backend_name, precision, options.vllm_url, options.vllm_args
