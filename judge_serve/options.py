"""The options that `Judge.load` takes as keyword arguments."""

from functools import cached_property
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict, Field

from judge_core.errors import InputError
from judge_core.modeling.types import Precision
from judge_serve.budget import Budget

FeedbackMode = Literal["none", "after", "before"]


class JudgeOptions(BaseModel):
    """Options for loading a judge. Each kind of judge reads those that apply to it.

    Attributes:
        engine: The inference backend of a local model. `auto` selects vLLM if it is installed and
            there is a GPU.
        precision: The dtype of a local model.
        max_tokens: The maximum prompt length. Defaults to the limit of a fitted judge.
        shorten: Whether to shorten texts that exceed `max_tokens` instead of failing their row.
            Defaults to the setting of a fitted judge.
        feedback_tokens: The maximum length of generated feedback.
        vllm_url: The URL of a vLLM server to use instead of starting one.
        vllm_args: Extra command-line arguments for the vLLM server.
        vllm_lora: Whether vLLM applies the adapter instead of serving merged weights.
        autotune: Whether the Transformers engine on a GPU tries FlexAttention and compiled layers
            during a long run, which pauses it for the compilation.
        cache: Whether to cache engine outputs on disk, keyed by content and judge identity.
        max_cost: The spending cap of API judges, in the currency of their prices.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    engine: Literal["auto", "transformers", "vllm"] = "auto"
    precision: Precision = "auto"
    max_tokens: int | None = Field(default=None, ge=64)
    shorten: bool | None = None
    feedback_tokens: int = Field(default=384, ge=1)
    vllm_url: str | None = None
    vllm_args: tuple[str, ...] = ()
    vllm_lora: bool = False
    autotune: bool = True
    cache: bool = False
    max_cost: float | None = Field(default=None, gt=0)

    @cached_property
    def budget(self) -> Budget:
        """The spending cap, shared by all judges that are loaded with this object."""
        return Budget(self.max_cost)


def validate_feedback_mode(feedback: str) -> None:
    """Raise an `InputError` unless `feedback` is a `FeedbackMode`."""
    if feedback not in get_args(FeedbackMode):
        raise InputError(f"`feedback` must be none, after or before, got {feedback!r}.")
