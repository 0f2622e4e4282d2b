"""The `judge_core` names in this package's public API. lazy-loader takes only relative imports."""

from judge_core.datasets import read_examples, read_items
from judge_core.errors import EngineError, InputError
from judge_core.schema.item import Example, Item
from judge_core.schema.rubric import Rubric, load_rubrics
from judge_core.schema.verdict import Verdict

__all__ = [
    "EngineError",
    "Example",
    "InputError",
    "Item",
    "Rubric",
    "Verdict",
    "load_rubrics",
    "read_examples",
    "read_items",
]
