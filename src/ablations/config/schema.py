"""Every setting, with its type and range.

The defaults are the paper's base model, and they are frozen: a run's id leaves out whatever stands
at its default, so changing one would change what stored ids mean. A new key needs a default that
keeps today's behaviour.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from ablations.config.data import DataConfig
from ablations.config.model import ModelConfig
from ablations.config.values import Count, Integer, Real, Section, Share


class TrainConfig(Section):
    steps: Count = 100_000
    batch_tokens: Count = 25_000
    warmup: Annotated[Integer, Field(ge=0)] = 4000
    lr_scale: Annotated[Real, Field(gt=0)] = 1.0
    cooldown: Annotated[Real, Field(ge=0, le=1)] = 0.0
    label_smoothing: Share = 0.1
    clip_norm: Annotated[Real, Field(gt=0)] | None = None
    weight_decay: Annotated[Real, Field(ge=0)] = 0.0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    eval_every: Count = 1500
    average_last: Count = 1

    @property
    def eval_steps(self) -> list[int]:
        """The steps that end with a dev perplexity and a checkpoint to average."""
        return [*range(self.eval_every, self.steps, self.eval_every), self.steps]


class DecodeConfig(Section):
    beam: Count = 4
    alpha: Annotated[Real, Field(ge=0, le=10)] = 0.6
    max_extra: Annotated[Integer, Field(ge=0, lt=2**31)] = 50
    min_length: Annotated[Integer, Field(ge=0, lt=2**31)] = 0


class Config(Section):
    """Every setting of one model, its data and its training."""

    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 1
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()

    def resolved(self) -> Self:
        """The same config, with what follows from other settings filled in."""
        return self.model_copy(update={"model": self.model.resolved()})

    def with_seed(self, seed: int) -> Self:
        return self.model_copy(update={"seed": seed})

    def flat(self) -> dict[str, Any]:
        """The settings under their dotted keys."""
        sections = self.model_dump()
        flat = {"seed": sections.pop("seed")}
        for section, values in sections.items():
            flat |= {f"{section}.{key}": value for key, value in values.items()}
        return flat


DEFAULTS = Config().flat()
SECTIONS = ("data", "model", "train", "decode")
