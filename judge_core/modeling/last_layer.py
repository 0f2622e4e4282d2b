"""Computes the last decoder layer only at the tokens whose outputs are used."""

from typing import Any, NoReturn

from torch import Tensor, nn


class _AttentionReached(Exception):
    """Stops a layer's forward pass. Its `args` are the query, key and value."""


def prune_last_layer(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Forward pre-hook that restricts `layer` to the `output_indices` of its `TreeAttention`.

    The layer first runs on all tokens up to its attention call, which yields their keys and
    values. The hook then replaces the inputs with the selected tokens. It keeps no state.
    """
    attention: Any = kwargs.get("attention_function")
    indices = getattr(attention, "output_indices", None)
    if indices is None:
        return None
    try:
        layer.forward(*args, **kwargs | {"attention_function": _stop_at_attention})
    except _AttentionReached as signal:
        query, key, value = signal.args
    else:
        return None

    def attend_to_all_tokens(module: nn.Module, *_: Tensor, **options: Any) -> Tensor:
        return attention(module, query, key, value, query_indices=indices, **options)

    def select_tokens(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(select_tokens, argument))
        is_per_token = isinstance(argument, Tensor) and argument.shape[:2] == (1, query.shape[2])
        return argument[:, indices] if is_per_token else argument

    kwargs = {name: select_tokens(argument) for name, argument in kwargs.items()}
    return select_tokens(args), kwargs | {"attention_function": attend_to_all_tokens}


def _stop_at_attention(module: nn.Module, *states: Tensor, **_: Any) -> NoReturn:
    raise _AttentionReached(*states)
