"""Provider-independent requests and replies."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from judge_core.schema.verdict import Usage

type RequestBody = dict[str, Any]


@dataclass(frozen=True, slots=True)
class ApiCall:
    """One structured-output request. The field order is part of `make_call_key`.

    Attributes:
        system: The system prompt.
        prompt: The user message.
        schema: The JSON schema of the reply.
        sample: Above 0, the seed of an independent sample.
        labels: The possible verdicts, or empty if the call requests none.
    """

    system: str
    prompt: str
    schema: dict[str, Any]
    sample: int = 0
    labels: tuple[str, ...] = ()

    @property
    def byte_count(self) -> int:
        """The UTF-8 size of the text, an upper bound on its token count."""
        text = self.system + self.prompt + json.dumps(self.schema)
        return len(text.encode(errors="surrogatepass"))


class TokenLogprobs(BaseModel):
    """A generated token, and the log-probabilities of the top tokens including itself."""

    text: str
    alternatives: dict[str, float]


class ApiReply(BaseModel):
    """A provider's response to one call.

    Attributes:
        text: The generated text, without the provider's separate thinking fields.
        error: Why there is no usable text.
        is_permanent_error: Whether a retry would give the same error.
        refusal_category: The provider's policy category for a refusal.
        usage: Billed tokens, or None if they were not reported.
        cache_write_tokens: The input tokens that were billed as prompt cache writes.
        tokens: The last generated tokens, if the provider returns log-probabilities.
        probs: Probabilities by label, if the provider returns them directly.
        details: Metadata for the verdict. Empty if the model did not run, so nothing was billed.
    """

    text: str = ""
    error: str | None = None
    is_permanent_error: bool = False
    refusal_category: str | None = None
    usage: Usage | None = None
    cache_write_tokens: int = 0
    tokens: list[TokenLogprobs] = []
    probs: dict[str, float] = {}
    details: dict[str, Any] = {}
