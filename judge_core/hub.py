"""Workaround for an overflow in httpcore2 2.19 on the very long timeouts that hub mirrors set."""

import os
import sys

TIMEOUT_VARIABLE = "HF_HUB_ETAG_TIMEOUT"
MAX_TIMEOUT_SECONDS = 86_400


def cap_hub_timeout() -> None:
    """Cap the hub client's timeout at one day. Call this before a download starts.

    The cap applies to the environment, which a vLLM server inherits, and to a `huggingface_hub`
    that has already read it.
    """
    timeout = os.environ.get(TIMEOUT_VARIABLE, "")
    if timeout.isdecimal() and int(timeout) > MAX_TIMEOUT_SECONDS:
        os.environ[TIMEOUT_VARIABLE] = str(MAX_TIMEOUT_SECONDS)
        if constants := sys.modules.get("huggingface_hub.constants"):
            setattr(constants, TIMEOUT_VARIABLE, MAX_TIMEOUT_SECONDS)
