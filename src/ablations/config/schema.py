"""Every setting, with its type and range.

The defaults are the paper's base model, and they are frozen: a run's id leaves out whatever stands
at its default, so changing one would change what stored ids mean. A new key needs a default that
keeps today's behaviour.
"""

from typing import Annotated, Any, Literal, Self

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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DataConfig(Section):
    corpus: Literal["wmt14", "multi30k", "toy"] = "wmt14"
    source: Literal["en", "de"] = "en"
    target: Literal["en", "de"] = "de"
    vocab_size: Annotated[Count, Field(ge=8)] = 37000
    test: Annotated[bool, BeforeValidator(lambda x: False if x is None else x)] = True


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


class TrainConfig(Section):
    steps: Count = 100_000
    batch_tokens: Count = 25_000
    warmup: Annotated[Integer, Field(ge=0)] = 4000
    lr_scale: Annotated[Real, Field(gt=0)] = 1.0
    cooldown: Annotated[Real, Field(ge=0, le=1)] = 0.0
    label_smoothing: Share = 0.1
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


class Config(Section):
    """Every setting of one model, its data and its training."""

    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 1
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()

    def resolved(self) -> Self:
        """The same config with numbers for d_k and d_v."""
        d_k, d_v = self.model.head_sizes
        model = self.model.model_copy(update={"d_k": d_k, "d_v": d_v})
        return self.model_copy(update={"model": model})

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
