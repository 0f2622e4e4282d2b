"""The configuration of an API judge: address, credentials, prices and limits."""

import json
import os
import re
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import BaseModel, ConfigDict, Field, JsonValue, field_validator, model_validator

from judge_core.errors import InputError
from judge_core.schema.verdict import Usage

OFFICIAL_URLS = {"openai": "https://api.openai.com/v1", "anthropic": "https://api.anthropic.com"}
CACHE_WRITE_PRICE_FACTOR = 1.25
AZURE_VERSION_PARAMETER = "api-version"
_ENV_REFERENCE = re.compile(r"\$\{(\w+)\}", re.ASCII)
_CREDENTIAL_NAME = re.compile(r"auth|key|token|secret|password|credential|cookie|^sig|^code$", re.I)
# Narrower, because body fields such as `eos_token` and `prompt_cache_key` are not secrets.
_CREDENTIAL_FIELD = re.compile(
    r"(api|access|auth|session|private).?(key|token)|secret|password|credential|authorization"
    r"|^(key|token)$",
    re.I,
)
_RESERVED_BODY_FIELDS = {
    *("model", "messages", "system", "input", "questions", "stream", "n"),
    *("max_tokens", "max_completion_tokens"),
}


class Prices(BaseModel):
    """Prices per million tokens, in any one currency.

    Attributes:
        input: The price of prompt tokens.
        output: The price of generated tokens, thinking included.
        cache_write: The price of prompt tokens written to the provider's cache. Defaults to
            1.25 times `input`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    input: float = Field(ge=0)
    output: float = Field(ge=0)
    cache_write: float | None = Field(None, ge=0)

    def compute_cost(self, usage: Usage, cache_write_tokens: int = 0) -> float:
        """Return the cost of `usage`, whose input includes `cache_write_tokens`."""
        write_price = self.cache_write or CACHE_WRITE_PRICE_FACTOR * self.input
        surcharge = cache_write_tokens * max(write_price - self.input, 0)
        cost = usage.input_tokens * self.input + usage.output_tokens * self.output + surcharge
        return cost / 1e6


class Endpoint(BaseModel):
    """The `endpoint:` section of a judge's YAML file.

    Attributes:
        provider: The API format.
        model: The model name to request.
        base_url: The API's address. Defaults to `PROVIDER_BASE_URL`, then to the official one.
        key_env: The environment variable that holds the API key.
        headers: Extra HTTP headers. `${NAME}` in a value expands to an environment variable.
        query: Extra query parameters, expanded like `headers`.
        extra_body: Extra fields of each request body, whose strings are expanded like `headers`.
        prices: Token prices, which cost estimates and `max_cost` require.
        concurrency: The maximum number of calls in flight.
        batch: Use the provider's batch API.
        max_output_tokens: The limit on generated tokens, thinking included.
        effort: The reasoning effort, as the provider names it.
        probabilities: Request log-probabilities.
        decisions: Take verdicts from OpenAI's Decisions API.
        deadline: Seconds for one call, retries included.
        allow_mixed_versions: Accept verdicts from different model versions in one run.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    provider: Literal["openai", "anthropic"] = "openai"
    model: str = Field(min_length=1)
    base_url: str | None = None
    key_env: str | None = None
    headers: dict[str, str] = {}
    query: dict[str, str] = {}
    extra_body: dict[str, JsonValue] = {}
    prices: Prices | None = None
    concurrency: int = Field(8, ge=1, le=512)
    batch: bool = False
    max_output_tokens: int = Field(8192, ge=16)
    effort: str | None = None
    probabilities: bool = True
    decisions: bool = False
    deadline: float = Field(600, gt=0, le=86_400)
    allow_mixed_versions: bool = False

    @field_validator("key_env")
    @classmethod
    def _validate_key_env(cls, name: str | None) -> str | None:
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must be the upper-case NAME of an environment variable, not the key")
        return name

    @field_validator("headers", "query")
    @classmethod
    def _validate_parameters(cls, parameters: dict[str, str]) -> dict[str, str]:
        for name, value in parameters.items():
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII) or not _is_printable_ascii(value):
                raise ValueError(f"the name and value of {name!r} must be printable ASCII")
        _reject_literal_credentials(parameters, _CREDENTIAL_NAME)
        return parameters

    @field_validator("extra_body")
    @classmethod
    def _validate_extra_body(cls, extra_body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if reserved_fields := sorted(extra_body.keys() & _RESERVED_BODY_FIELDS):
            raise ValueError(
                f"cannot set {', '.join(reserved_fields)}; for a token limit, use max_output_tokens"
            )
        _reject_literal_credentials(extra_body, _CREDENTIAL_FIELD)
        return extra_body

    @model_validator(mode="after")
    def _validate_decisions(self) -> Self:
        if self.decisions and (self.batch or self.provider != "openai"):
            raise ValueError("`decisions` requires `provider: openai` and `batch: false`")
        return self

    @model_validator(mode="after")
    def _validate_url(self) -> Self:
        source = "base_url" if self.base_url else f"{self.provider.upper()}_BASE_URL"
        url = urlsplit(self._full_url)
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError(f"{source} must be an address such as http://127.0.0.1:8000/v1")
        has_other_query = not re.fullmatch(rf"({AZURE_VERSION_PARAMETER}=[\w.-]+)?", url.query)
        if "@" in url.netloc or has_other_query or url.fragment:
            raise ValueError(
                f"{source} is saved in results, so it may have no password and no query other "
                f"than {AZURE_VERSION_PARAMETER}; use `key_env` or `query` instead"
            )
        return self

    @property
    def _full_url(self) -> str:
        environment_url = os.environ.get(f"{self.provider.upper()}_BASE_URL")
        return self.base_url or environment_url or OFFICIAL_URLS[self.provider]

    @property
    def url(self) -> str:
        """The effective base URL, without its query."""
        return self._full_url.partition("?")[0].rstrip("/")

    @property
    def query_parameters(self) -> dict[str, str]:
        """The URL's query merged with `query`, with environment variables unexpanded."""
        return dict(parse_qsl(urlsplit(self._full_url).query)) | self.query

    @property
    def is_third_party(self) -> bool:
        """Whether the file, as opposed to the user's environment, selects an unofficial URL."""
        return self.base_url is not None and self.url != OFFICIAL_URLS[self.provider]

    @property
    def key_env_var(self) -> str | None:
        """The variable whose key is sent. A third party gets none without `key_env`."""
        default = None if self.is_third_party else f"{self.provider.upper()}_API_KEY"
        return self.key_env or default

    def read_secrets(self) -> dict[str, str]:
        """Return the value of each environment variable that the endpoint refers to, by name."""
        names = _ENV_REFERENCE.findall(json.dumps([self.headers, self.query, self.extra_body]))
        secrets = {}
        for name in filter(None, [self.key_env_var, *names]):
            secrets[name] = os.environ.get(name, "").strip()
            if not secrets[name]:
                raise InputError(f"{self} requires the environment variable {name}. Set it.")
            if not _is_printable_ascii(secrets[name]):
                raise InputError(f"{name} must be printable ASCII. Copy its value again.")
        return secrets

    def __str__(self) -> str:
        return f"{self.provider}:{self.model}"


def expand_secrets(value: Any, secrets: dict[str, str]) -> Any:
    """Replace each `${NAME}` in the strings of the JSON `value` by `secrets[NAME]`."""
    if isinstance(value, dict):
        return {name: expand_secrets(child, secrets) for name, child in value.items()}
    if isinstance(value, list):
        return [expand_secrets(child, secrets) for child in value]
    if isinstance(value, str):
        return _ENV_REFERENCE.sub(lambda match: secrets[match[1]], value)
    return value


def _reject_literal_credentials(value: Any, pattern: re.Pattern[str], path: str = "") -> None:
    """Raise ValueError for a string without `${NAME}` below a key that matches `pattern`."""
    if isinstance(value, dict):
        for name, child in value.items():
            _reject_literal_credentials(child, pattern, f"{path}.{name}".removeprefix("."))
    elif isinstance(value, list):
        for child in value:
            _reject_literal_credentials(child, pattern, path)
    elif (
        isinstance(value, str)
        and not _ENV_REFERENCE.search(value)
        and any(map(pattern.search, path.split(".")))
    ):
        raise ValueError(
            f"{path} looks like a credential; set it in an environment variable and "
            'write "${NAME}" as its value'
        )


def _is_printable_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable()
