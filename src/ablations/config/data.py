"""The `data` section. Its defaults are frozen; see `schema`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ablations.config.values import Count, Section


class DataConfig(Section):
    corpus: Literal["wmt14", "multi30k", "toy"] = "wmt14"
    source: Literal["en", "de"] = "en"
    target: Literal["en", "de"] = "de"
    vocab_size: Annotated[Count, Field(ge=8)] = 37000
    test: Annotated[bool, BeforeValidator(lambda x: False if x is None else x)] = True
