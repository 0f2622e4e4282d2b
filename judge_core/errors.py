"""User-facing exceptions and their exit codes. Exit code 1 is reserved for a failed gate."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Self

MAX_REPORTED_ERRORS = 20
# Naming the packages works however judgesmith itself was installed.
EXTRA_PACKAGES = {"qlora": "bitsandbytes", "ray": '"ray[data]"'}


class JudgeError(Exception):
    """Base class of errors whose message gives the user the location, cause and remedy."""

    exit_code = 3


class InputError(JudgeError, ValueError):
    """Invalid input or usage."""

    exit_code = 2

    @classmethod
    def from_messages(cls, messages: Sequence[str]) -> Self:
        """Combine `messages` into one error that lists at most `MAX_REPORTED_ERRORS` of them."""
        if len(messages) == 1:
            return cls(messages[0])
        lines = [f"  - {message}" for message in messages[:MAX_REPORTED_ERRORS]]
        if len(messages) > MAX_REPORTED_ERRORS:
            lines.append(f"  ... and {len(messages) - MAX_REPORTED_ERRORS} more")
        return cls("\n".join([f"{len(messages)} problems:", *lines]))


class EngineError(JudgeError, RuntimeError):
    """An engine or a service failed as a whole. A single failed row is a verdict with `error`."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an `InputError` that explains how to install `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the `{extra}` extra ({error}). Install it with: "
            f"pip install {EXTRA_PACKAGES.get(extra, extra)}"
        ) from error
