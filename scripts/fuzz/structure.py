"""Mutations of parsed JSON or YAML content, which keep the syntax valid."""

import copy
import random
from typing import Any

REPLACEMENT_VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 0.5, 1e308, 10**400, float("nan"), float("inf")),
    *("", " ", "tie", "pass", "A", "5", "1e999", "\ud83d", "\0", "x" * 300),
    *([], {}, [[]], [None], ["A", "B", "A"], [1, 5], {"": None}, {"ab": []}, [{"role": 1}]),
]


def mutate_structure(content: Any, rng: random.Random) -> Any:
    """Return a copy of `content` with one to three values replaced, deleted or copied."""
    root = [copy.deepcopy(content)]
    for _ in range(rng.randint(1, 3)):
        slots = _list_slots(root)
        (container, key), (source, source_key) = rng.choice(slots), rng.choice(slots)
        operation = rng.random()
        if operation < 0.2 and container is not root:
            del container[key]
        elif operation < 0.4:
            is_new_key = isinstance(container, dict) and isinstance(source_key, str)
            container[source_key if is_new_key else key] = copy.deepcopy(source[source_key])
        else:
            container[key] = copy.deepcopy(rng.choice(REPLACEMENT_VALUES))
    return root[0]


def _list_slots(container: Any) -> list[tuple[Any, Any]]:
    if not isinstance(container, dict | list):
        return []
    keys = list(container) if isinstance(container, dict) else range(len(container))
    return [slot for key in keys for slot in [(container, key), *_list_slots(container[key])]]
