"""The `model` section. Its defaults are frozen; see `schema`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticKnownError

from ablations.config.values import Conflict, Count, Real, Section, Share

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
"""The built-in layer types, and the keys that are theirs alone."""

_OWN_KEYS = tuple(dict.fromkeys(key for keys in LAYER_KEYS.values() for key in keys))


def _layer_name(value: Any) -> Any:
    """A built-in type, or `module:Class`. Nothing is imported, as tables need no such module."""
    if isinstance(value, str) and set(value) & set(":./"):
        module, _, name = value.partition(":")
        if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), name])):
            raise ValueError("name your own layer as module:Class, such as my_layers:MyLayer")
    elif not isinstance(value, str) or value not in LAYER_KEYS:
        raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, LAYER_KEYS))})
    return value


class ModelConfig(Section):
    layers: Count = 6
    d_model: Count = 512
    d_ff: Count = 2048
    heads: Count = 8
    d_k: Count | None = None
    d_v: Count | None = None
    dropout: Share = 0.1
    attention_dropout: Share = 0.0
    positions: Literal["sinusoidal", "learned", "rotary", "none"] = "sinusoidal"
    window: Count | None = None
    window_in: Literal["both", "encoder", "decoder"] = "both"
    norm: Literal["post", "pre"] = "post"
    output_gain: Annotated[Real, Field(ge=0)] = 1.0
    encoder_layer: Annotated[str, BeforeValidator(_layer_name)] = "attention"
    # Small enough to differ from full attention on a sentence of a dozen pieces.
    kernel: Count = 3
    rank: Count = 8
    chunk: Count = 4
    hashes: Count = 2
    span: Count = 5
    global_tokens: Count = 1
    stride: Count | None = None

    @property
    def head_sizes(self) -> tuple[int, int]:
        """d_k and d_v, each d_model / heads where it is unset."""
        share = self.d_model // self.heads
        return self.d_k or share, self.d_v or share

    @property
    def has_plugin(self) -> bool:
        """Whether the encoder's layer is a user's own."""
        return self.encoder_layer not in LAYER_KEYS

    def window_of(self, stack: Literal["encoder", "decoder"]) -> int | None:
        return self.window if self.window_in in ("both", stack) else None

    def resolved(self) -> Self:
        """One form for all the ways of writing the same model.

        d_k and d_v are numbers, and keys that have no effect are at their defaults.
        """
        d_k, d_v = self.head_sizes
        defaults = {key: ModelConfig.model_fields[key].default for key in self._ignored()}
        return self.model_copy(update={"d_k": d_k, "d_v": d_v} | defaults)

    def needless_changes(self, base: "ModelConfig") -> list[str]:
        """The keys of layer types and windows that could stay as in `base`, to no effect."""
        model, needless = self.resolved(), []
        for key in (*_OWN_KEYS, "window_in", "window"):
            kept = model.model_copy(update={key: getattr(base, key)})
            if kept != model and kept.resolved() == self.resolved():
                model = kept
                needless.append(key)
        return needless

    def _ignored(self) -> set[str]:
        # A user's own layer may read any key.
        ignored = set(_OWN_KEYS) - set(LAYER_KEYS.get(self.encoder_layer, _OWN_KEYS))
        if self.encoder_layer != "attention" and not self.has_plugin:  # only the decoder has one
            ignored |= {"window_in", "window"} if self.window_in == "encoder" else {"window_in"}
        return ignored | {"window_in"} if self.window is None else ignored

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
