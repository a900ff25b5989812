"""The kinds of value that settings take."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
# Adding zero turns -0.0 into 0.0, which would otherwise get an id of its own.
Real = Annotated[float, BeforeValidator(_refuse_bool), AfterValidator(lambda x: x + 0.0)]
Count = Annotated[Integer, Field(ge=1, lt=2**31)]
Share = Annotated[Real, Field(ge=0, lt=1)]

Conflict = tuple[tuple[str, ...], str]
"""Values that are fine alone but not together: their keys, and what to do."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
