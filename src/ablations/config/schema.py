"""Every setting, with its type and range.

The defaults are the paper's base model, and they are frozen: a run's id leaves out whatever stands
at its default, so changing one would change what stored ids mean. A new key needs a default that
keeps today's behaviour.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, RootModel
from pydantic_core import PydanticKnownError

from ablations.config.paths import Parts, validate_file, validate_parts, validate_test
from ablations.config.tokens import MAX_PIECES


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool)]
# Adding zero turns -0.0 into 0.0, which would otherwise get an id of its own.
Real = Annotated[float, BeforeValidator(_refuse_bool), AfterValidator(lambda x: x + 0.0)]
Count = Annotated[Integer, Field(ge=1, lt=2**31)]
# These limits lie far above real use. The sizes without one cost nothing, or no more than the data.
Depth = Annotated[Count, Field(le=1000)]
Width = Annotated[Count, Field(le=2**16)]
Few = Annotated[Count, Field(le=4096)]
Probability = Annotated[Real, Field(ge=0, lt=1)]

Conflict = tuple[tuple[str, ...], str]
"""A conflict names keys whose values are fine alone but not together, and says what to do."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def _extra_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_extra_value, value))
    if isinstance(value, str):
        return str(value)
    if (
        value is None
        or isinstance(value, int)
        or (isinstance(value, float) and math.isfinite(value))
    ):
        return value
    raise ValueError("Input should be a number, a word, true, false, or a list of those")


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in sorted(values) if values[name] is not None}


class Extra(RootModel):
    """The free keys, which go to the plug-ins that name them. Null leaves a plug-in its default."""

    model_config = ConfigDict(frozen=True)

    root: Annotated[
        dict[str, Annotated[Any, BeforeValidator(_extra_value)]], AfterValidator(_without_nulls)
    ] = {}

    def __hash__(self) -> int:
        return hash(tuple(self.root.items()))


class PluggableSection(Section):
    """A section in which some keys may name a user's own class."""

    extra: Extra = Field(Extra(), exclude=True, repr=False)
    """This is no key. `Config` fills it in for the code that builds the section's plug-ins."""

    @property
    def plugins(self) -> dict[str, str]:
        """These are the keys that name a plug-in, each with its `module:Class`."""
        return {key: value for key, value in self if isinstance(value, str) and ":" in value}

    def resolved(self) -> Self:
        """Return the one form of all the ways of writing the same settings."""
        fields = type(self).model_fields
        return self.model_copy(update={key: fields[key].default for key in self._ignored()})

    def needless_changes(self, base: Self) -> list[str]:
        """Return the keys that could stay as in `base`, to no effect."""
        resolved = section = self.resolved()
        needless = []
        # The depths follow `layers`, and a window's place counts only with a window.
        last_to_first = list(base)[::-1]
        for key, value in sorted(last_to_first, key=lambda pair: pair[0] != "layers"):
            if value != getattr(section, key) and key not in ("d_k", "d_v"):
                kept = section.model_copy(update={key: value})
                if kept.resolved() == resolved:
                    section = kept
                    needless.append(key)
        return needless

    def _ignored(self) -> set[str]:
        """Return the keys that have no effect beside the others."""
        raise NotImplementedError


def _choice_or_plugin(*choices: str | None) -> BeforeValidator:
    """Accept a built-in choice or `module:Class`. Nothing is imported, as tables need no module."""

    def validate(value: Any) -> Any:
        if isinstance(value, str) and set(value) & set(":./"):
            module, _, name = value.partition(":")
            if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), name])):
                raise ValueError("name your own as module:Class, such as my_layers:MyLayer")
        elif value not in choices:
            names = (repr(choice or "null") for choice in (*choices, "module:Class"))
            raise PydanticKnownError("literal_error", {"expected": ", ".join(names)})
        return value

    return BeforeValidator(validate)


def _columns(value: Any) -> Any:
    def is_column(item: Any) -> bool:
        return item >= 1 if type(item) is int else isinstance(item, str) and bool(item.strip())

    if value is not None and not (
        isinstance(value, list | tuple)
        and len(value) >= 2
        and all(map(is_column, value))
        and len(set(value)) == len(value)
    ):
        raise ValueError("Input should be two names or numbers from 1, such as [english, german]")
    return value


def _language(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z][\w-]{0,31}", value):
        raise ValueError("Input should be a language code, such as fr or zh-TW")
    return value


def _encoding(value: str) -> str:
    try:
        "a".encode(value)
    except (LookupError, ValueError):
        raise ValueError("Input should name an encoding, such as cp1252") from None
    return value


def _delimiter(value: str) -> str:
    value = "\t" if value in ("tab", r"\t") else value
    if len(value) != 1 or value in '"\r\n':
        raise ValueError('Input should be tab, or one character such as ";"')
    return value


DEV_SETS = ("val", "test2017", "mscoco", "test2018")
"""These sets of Multi30k can be part of the dev set."""


def _dev_sets(value: Any) -> tuple[str, ...] | None:
    """Put the sets in one order, so that all spellings of a dev set are the same config."""
    if value is None:
        return None
    names = list(value) if isinstance(value, list | tuple) else [value]
    if not names or any(name not in DEV_SETS for name in names):
        reason = "test2016 is kept apart as the test set, so " if "test2016" in names else ""
        raise ValueError(f"{reason}Input should be a list of some of {', '.join(DEV_SETS)}")
    return None if set(names) == {"val"} else tuple(name for name in DEV_SETS if name in names)


Language = Annotated[str, AfterValidator(_language)]


class DataConfig(Section):
    corpus: Literal["wmt14", "multi30k", "toy"] | None = "wmt14"
    train: Annotated[Parts | str | None, BeforeValidator(validate_parts)] = None
    dev: Annotated[Parts | str | None, BeforeValidator(validate_parts)] = None
    dev_sets: Annotated[tuple[str, ...] | None, BeforeValidator(_dev_sets)] = None
    test: Annotated[bool | Parts | str, BeforeValidator(validate_test)] = True
    source: Language = "en"
    target: Language = "de"
    columns: Annotated[tuple[int | str, ...] | None, BeforeValidator(_columns)] = None
    header: bool | None = None
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    quoted: bool | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    check: bool | None = None
    dev_size: Count | None = None
    tokenizer: Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none"] | None = None
    vocab_size: Annotated[Count, Field(ge=8)] = 37000
    subwords: Annotated[str | None, BeforeValidator(validate_file)] = None
    max_length: Annotated[
        Count, Field(ge=2), BeforeValidator(lambda x: MAX_PIECES if x is None else x)
    ] = MAX_PIECES
    max_ratio: Annotated[Real, Field(ge=1)] | None = None
    train_fraction: Annotated[Real, Field(gt=0, le=1)] = 1.0
    concat: Count = 1

    @property
    def synthetic(self) -> bool:
        return self.corpus == "toy"

    def label(self) -> str:
        """Name the corpus as a table's title does, such as `toy (synthetic)`."""
        remarks = ["synthetic"] if self.synthetic else []
        if self.corpus and (self.source, self.target) != ("en", "de"):
            remarks.append(f"{self.source}-{self.target}")
        if self.corpus and self.dev:
            remarks.append("own dev set")
        if self.corpus and not isinstance(self.test, bool):
            remarks.append("own test set")
        if self.concat > 1:
            remarks.append(f"concatenated, {self.concat} pairs to a line")
        name = self.corpus or f"own {self.source}-{self.target} corpus"
        return f"{name} ({'; '.join(remarks)})" if remarks else name

    def conflicts(self) -> Iterator[Conflict]:
        if self.corpus and self.train:
            yield (
                ("data.corpus", "data.train"),
                '"data.corpus" and "data.train" are both set; keep one of them',
            )
        if not self.corpus and not self.train:
            yield (
                ("data.corpus", "data.train"),
                'there is nothing to train on; set "data.corpus" or "data.train"',
            )
        if self.corpus and self.source == self.target:
            yield (
                ("data.source", "data.target", "data.corpus"),
                f'"data.source" and "data.target" are both "{self.source}"; set both to swap them',
            )
        languages = ["en", "de", "fr"] if self.corpus == "multi30k" else ["en", "de"]
        if self.corpus and not {self.source, self.target} <= {*languages}:
            yield (
                ("data.source", "data.target", "data.corpus"),
                f"{self.corpus} has only {', '.join(languages[:-1])} and {languages[-1]} for "
                f'"data.source" and "data.target"; for {self.source}-{self.target}, give your own '
                'files in "data.train"',
            )
        if self.dev_sets and self.corpus != "multi30k":
            yield (
                ("data.dev_sets", "data.corpus", "data.train"),
                f'"data.dev_sets" names sets of multi30k, which {self.corpus or "your corpus"} '
                "lacks; set it to null",
            )
        if self.dev_sets and self.dev:
            yield (
                ("data.dev_sets", "data.dev"),
                '"data.dev_sets" and "data.dev" are both set; keep one of them',
            )


LAYER_KEYS: dict[str, tuple[str, ...]] = {
    "attention": (),
    "lstm": (),
    "gru": (),
    "conv": ("kernel",),
    "conv_dilated": ("kernel",),
    "linformer": ("rank",),
    "reformer": ("chunk", "hashes"),
    "longformer": ("span", "global_tokens"),
    "sparse": ("stride",),
}
"""These are the built-in layer types, each with the keys that are its alone."""

_OWN_KEYS = tuple(dict.fromkeys(key for keys in LAYER_KEYS.values() for key in keys))
_EFFICIENT_ATTENTIONS = ("linformer", "reformer", "longformer", "sparse")


class ModelConfig(PluggableSection):
    layers: Depth = 6
    d_model: Width = 512
    d_ff: Annotated[Count, Field(le=2**20)] = 2048
    heads: Few = 8
    d_k: Width | None = None
    d_v: Width | None = None
    dropout: Probability = 0.1
    attention_dropout: Probability = 0.0
    positions: Annotated[
        Literal["sinusoidal", "learned", "rotary", "alibi", "relative", "none"],
        BeforeValidator(lambda name: "rotary" if name == "rope" else name),
    ] = "sinusoidal"
    window: Count | None = None
    window_in: Literal["both", "encoder", "decoder"] = "both"
    norm: Literal["post", "pre"] = "post"
    output_gain: Annotated[Real, Field(ge=0)] = 1.0
    encoder_layer: Annotated[str, _choice_or_plugin(*LAYER_KEYS)] = "attention"
    # Small enough to differ from full attention on a sentence of a dozen pieces.
    kernel: Few = 3
    rank: Few = 8
    chunk: Count = 4
    hashes: Few = 2
    span: Count = 5
    global_tokens: Count = 1
    stride: Count | None = None
    # These came after the paper.
    activation: Literal["relu", "gelu", "swiglu", "geglu"] = "relu"
    norm_type: Annotated[str, _choice_or_plugin("layer", "rms")] = "layer"
    qk_norm: bool = False
    bias: bool = True
    kv_heads: Count | None = None
    max_relative: Few = 16
    tie: Literal["all", "decoder", "none"] = "all"
    encoder_layers: Depth | None = None
    decoder_layers: Depth | None = None
    feed_forward: Annotated[str | None, _choice_or_plugin(None)] = None
    attention: Annotated[str | None, _choice_or_plugin(None)] = None

    @property
    def head_sizes(self) -> tuple[int, int]:
        """These are d_k and d_v, each d_model / heads where it is unset."""
        per_head = self.d_model // self.heads
        return self.d_k or per_head, self.d_v or per_head

    @property
    def depths(self) -> tuple[int, int]:
        """These count the encoder's layers and the decoder's."""
        return self.encoder_layers or self.layers, self.decoder_layers or self.layers

    @property
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    def window_of(self, stack: Literal["encoder", "decoder"]) -> int | None:
        return self.window if self.window_in in ("both", stack) else None

    def resolved(self) -> Self:
        """Return the one form of all the ways of writing the same model.

        d_k and d_v are numbers, unequal depths are both given, and keys that have no effect are at
        their defaults.
        """
        (d_k, d_v), (encoder, decoder) = self.head_sizes, self.depths
        sizes: dict[str, int | None] = {"d_k": d_k, "d_v": d_v, "layers": decoder}
        sizes |= {"encoder_layers": encoder, "decoder_layers": decoder}
        if encoder == decoder:
            sizes |= {"encoder_layers": None, "decoder_layers": None}
        return PluggableSection.resolved(self.model_copy(update=sizes))

    def _ignored(self) -> set[str]:
        ignored = set()
        if not self.plugins:  # a plug-in may read any key
            ignored |= set(_OWN_KEYS) - set(LAYER_KEYS[self.encoder_layer])
            ignored |= set() if self.positions == "relative" else {"max_relative"}
        if self.encoder_layer != "attention" and self.encoder_layer in LAYER_KEYS:
            # Only the decoder has a window.
            ignored |= {"window_in", "window"} if self.window_in == "encoder" else {"window_in"}
        if self.window is None:
            ignored.add("window_in")
        return ignored | {"kv_heads"} if self.kv_heads == self.heads else ignored

    def null_values(self) -> dict[str, int]:
        """Return what null stands for, in the keys that follow another."""
        return {"kv_heads": self.heads} | dict.fromkeys(
            ("encoder_layers", "decoder_layers"), self.layers
        )

    def conflicts(self) -> Iterator[Conflict]:
        if self.d_model % self.heads and None in (self.d_k, self.d_v):
            divisors = [h for h in range(1, 129) if self.d_model % h == 0]
            nearest = min(divisors, key=lambda h: abs(h - self.heads))
            yield (
                ("model.heads", "model.d_model", "model.d_k", "model.d_v"),
                f'"model.heads" ({self.heads}) does not divide "model.d_model" ({self.d_model}); '
                f'use a divisor such as {nearest}, or set "model.d_k" and "model.d_v"',
            )
        if self.positions == "rotary" and self.head_sizes[0] < 2:
            yield (
                ("model.positions", "model.heads", "model.d_model", "model.d_k"),
                "rotary positions turn a key's numbers in pairs, but d_k is 1; "
                'set "model.d_k" to 2 or more, or use fewer heads',
            )
        if self.heads % (self.kv_heads or 1):
            yield (
                ("model.kv_heads", "model.heads"),
                f'"model.kv_heads" ({self.kv_heads}) does not divide "model.heads" ({self.heads}); '
                "use a divisor, or null",
            )
        for first, second, reason in self._clashes():
            both = " and ".join(
                f'"model.{k}" ({json.dumps(getattr(self, k))})' for k in (first, second)
            )
            yield (f"model.{first}", f"model.{second}"), f"{both} clash, since {reason}; drop one"

    def _clashes(self) -> Iterator[tuple[str, str, str]]:
        """Yield the pairs of keys of which one would be ignored, with the reason."""
        in_equation_1 = {
            "attention": self.attention,
            "positions": self.positions in ("alibi", "relative"),
            "attention_dropout": self.attention_dropout,
        }
        for key in (key for key, is_set in in_equation_1.items() if is_set):
            if self.attention and key != "attention":
                yield "attention", key, "a plug-in stands for all of equation 1"
            if self.encoder_layer in _EFFICIENT_ATTENTIONS and key != "attention_dropout":
                yield "encoder_layer", key, "that layer type has its own form of equation 1"
        if self.encoder_layer == "reformer":
            for key in (key for key in ("qk_norm", "kv_heads") if getattr(self.resolved(), key)):
                yield "encoder_layer", key, "a Reformer's keys are its queries"


class TrainConfig(PluggableSection):
    steps: Count = 100_000
    batch_tokens: Annotated[Count, Field(le=10**8)] = 25_000
    warmup: Annotated[Integer, Field(ge=0)] = 4000
    lr_scale: Annotated[Real, Field(gt=0)] = 1.0
    cooldown: Annotated[Real, Field(ge=0, le=1)] = 0.0
    label_smoothing: Probability = 0.1
    clip_norm: Annotated[Real, Field(gt=0)] | None = None
    weight_decay: Annotated[Real, Field(ge=0)] = 0.0
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    eval_every: Count = 1500
    average_last: Count = 1
    optimizer: Annotated[str, _choice_or_plugin("adam", "muon")] = "adam"
    beta1: Probability = 0.9
    beta2: Probability = 0.98
    eps: Annotated[Real, Field(gt=0)] = 1e-9
    peak_lr: Annotated[Real, Field(gt=0)] | None = None
    schedule: Literal["inverse_sqrt", "cosine", "constant"] = "inverse_sqrt"
    loss: Annotated[str | None, _choice_or_plugin(None)] = None

    @property
    def eval_steps(self) -> list[int]:
        """These steps end with a dev perplexity, and with a checkpoint to average."""
        return [*range(self.eval_every, self.steps, self.eval_every), self.steps]

    def _ignored(self) -> set[str]:
        ignored = {"beta1", "beta2", "eps"} if "optimizer" in self.plugins else set()
        return ignored | {"lr_scale"} if self.peak_lr else ignored


class DecodeConfig(Section):
    beam: Few = 4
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
    extra: Extra = Extra()

    @property
    def plugins(self) -> dict[str, str]:
        """These are the dotted keys that name a plug-in, each with its `module:Class`."""
        sections = {"model": self.model, "train": self.train}.items()
        return {f"{name}.{k}": v for name, section in sections for k, v in section.plugins.items()}

    @property
    def model_with_extra(self) -> ModelConfig:
        return self.model.model_copy(update={"extra": self.extra})

    @property
    def train_with_extra(self) -> TrainConfig:
        return self.train.model_copy(update={"extra": self.extra})

    def resolved(self) -> Self:
        """Return the same config, with what follows from other settings filled in."""
        sections = {"model": self.model.resolved(), "train": self.train.resolved()}
        return self.model_copy(update=sections)

    def with_seed(self, seed: int) -> Self:
        return self.model_copy(update={"seed": seed})

    def flat(self) -> dict[str, Any]:
        """Return the settings under their dotted keys."""
        sections = self.model_dump()
        flat = {"seed": sections.pop("seed")}
        for section, values in sections.items():
            flat |= {f"{section}.{key}": value for key, value in values.items()}
        return flat


DEFAULTS = Config().flat()
SECTIONS = ("data", "model", "train", "decode", "extra")
