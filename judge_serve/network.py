"""API key lookup and loopback detection, shared by the server and the HTTP clients."""

import os
import re
from ipaddress import ip_address

from judge_core.errors import InputError

API_KEY_ENV_VAR = "JUDGESMITH_API_KEY"


def get_api_key(env_var: str = API_KEY_ENV_VAR) -> str | None:
    """Return the key in the environment variable `env_var`, or None if it is unset or blank."""
    api_key = os.environ.get(env_var, "").strip()
    if not re.fullmatch(r"[!-~]*", api_key):
        raise InputError(f"{env_var} must be printable ASCII with no spaces. Copy the key again.")
    return api_key or None


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback address.

    Host names are not resolved, because the owner of a name controls its DNS records.
    """
    try:
        return host.lower() == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False
