"""Translation of library exceptions into errors for the user."""

from collections.abc import Iterator
from contextlib import contextmanager

from judge_core.errors import InputError, JudgeError


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    message = str(error)
    return (
        isinstance(error, MemoryError) or "out of memory" in message or "can't allocate" in message
    )


def summarize_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or its type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def translate_load_errors(description: str) -> Iterator[None]:
    """Raise `InputError` if the files that `description` names fail to load."""
    try:
        yield
    except Exception as error:  # safetensors, tokenizers and pickle share no exception class.
        if isinstance(error, JudgeError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"Cannot load {description}: {summarize_error(error)}\n"
            "If a file is truncated or corrupt, download or copy it again."
        ) from error
