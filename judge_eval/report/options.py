"""The settings of a report's recommendation and cost estimate."""

from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from judge_core.errors import InputError
from judge_core.filesystem import validate_model

DEFAULT_MARGIN = 0.2
Price = Annotated[float, Field(ge=0)]


class ReportOptions(BaseModel):
    """The report's keyword arguments of `bench` and `fit`. All prices are in one currency."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    margin: float = Field(default=DEFAULT_MARGIN, ge=0, lt=1)
    """The non-inferiority margin, in kappa or Spearman correlation."""
    hourly_price: Price | None = None
    """The price per hour of the hardware that runs local judges."""
    token_prices: dict[str, tuple[Price, Price]] = {}
    """By judge name, the prices per million input and output tokens."""

    @classmethod
    def pop_from(cls, options: dict[str, Any], judge_names: Collection[str]) -> Self:
        """Remove this class's fields from `options`, and validate them against `judge_names`."""
        values = {name: options.pop(name) for name in cls.model_fields if name in options}
        report_options = validate_model(cls, values, "options")
        if unknown := [name for name in report_options.token_prices if name not in judge_names]:
            raise InputError(
                f"--token-prices names {unknown[0]!r}, which is not one of the judges: "
                f"{', '.join(judge_names)}."
            )
        return report_options
