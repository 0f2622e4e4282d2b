"""JMESPath expressions in `--column`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.parser import ParsedResult

from judge_core.datasets.decoding import decode_container
from judge_core.errors import InputError

_IDENTIFIER = re.compile(r'"([^"]+)"|(\w+)')


@dataclass(frozen=True)
class ColumnExpression:
    """A compiled expression and the top-level columns that it refers to."""

    compiled: ParsedResult
    columns: list[str]

    def evaluate(self, row: Mapping[str, Any]) -> Any:
        """Return the expression's value for `row`. Cells that hold JSON text are decoded."""
        try:
            return self.compiled.search({n: decode_container(row[n]) for n in self.columns})
        except (ValueError, TypeError) as error:
            raise InputError(
                f"the --column expression {self.compiled.expression!r} failed: {str(error)[:200]}."
            ) from error


def list_identifiers(expression: str) -> list[str]:
    """Return the quoted and unquoted identifiers in `expression`."""
    return [quoted or unquoted for quoted, unquoted in _IDENTIFIER.findall(expression)]


def compile_expression(expression: str, names: Collection[str]) -> ColumnExpression | None:
    """Return `expression` compiled, or None if it is invalid or refers to none of `names`."""
    columns = [name for name in list_identifiers(expression) if name in names]
    try:
        return ColumnExpression(jmespath.compile(expression), columns) if columns else None
    except JMESPathError:
        return None
