"""The `model` section. Its defaults are frozen; see `schema`."""

from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field

from ablations.config.values import Conflict, Count, Real, Section, Share


class ModelConfig(Section):
    layers: Count = 6
    d_model: Count = 512
    d_ff: Count = 2048
    heads: Count = 8
    d_k: Count | None = None
    d_v: Count | None = None
    dropout: Share = 0.1
    positions: Literal["sinusoidal", "learned", "none"] = "sinusoidal"
    window: Count | None = None
    norm: Literal["post", "pre"] = "post"
    output_gain: Annotated[Real, Field(ge=0)] = 1.0
    encoder_layer: Literal["attention"] = "attention"

    @property
    def head_sizes(self) -> tuple[int, int]:
        """d_k and d_v, each d_model / heads where it is unset."""
        share = self.d_model // self.heads
        return self.d_k or share, self.d_v or share

    def resolved(self) -> Self:
        """One form for all the ways of writing the same model: d_k and d_v are numbers."""
        d_k, d_v = self.head_sizes
        return self.model_copy(update={"d_k": d_k, "d_v": d_v})

    def conflicts(self) -> Iterator[Conflict]:
        if self.d_model % self.heads and None in (self.d_k, self.d_v):
            divisors = [h for h in range(1, 129) if self.d_model % h == 0]
            nearest = min(divisors, key=lambda h: abs(h - self.heads))
            yield (
                ("model.heads", "model.d_model", "model.d_k", "model.d_v"),
                f'"model.heads" ({self.heads}) does not divide "model.d_model" ({self.d_model}); '
                f'use a divisor such as {nearest}, or set "model.d_k" and "model.d_v"',
            )
