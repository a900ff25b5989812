"""The layers that Table 1 measures. They are the ones that train."""

from typing import NamedTuple

from ablations.config.schema import LAYER_KEYS, ModelConfig
from ablations.model.mixers.efficient import Banded
from ablations.model.packing import AttentionPattern
from ablations.model.transformer import EncoderLayer

HEADS = 4
LAYERS = ("attention", "restricted", *(name for name in LAYER_KEYS if name != "attention"))


class Width(NamedTuple):
    """The key that is a layer's r or k."""

    key: str
    usual: int
    """For counts and timings."""
    others: tuple[int, ...]
    narrow: int
    """For paths, which would be too short to show an order at the usual width."""


_WINDOWS = 65, (33, 129, 257)
_KERNEL = Width("kernel", 3, (5, 9, 17), 3)
WIDTHS = {
    "restricted": Width("window", *_WINDOWS, 9),
    "conv": _KERNEL,
    "conv_dilated": _KERNEL,
    "linformer": Width("rank", 64, (16, 32, 128), 8),
    "reformer": Width("chunk", 32, (16, 64, 128), 2),
    "longformer": Width("span", *_WINDOWS, 9),
}


def usual_width(layer: str) -> int | None:
    return WIDTHS[layer].usual if layer in WIDTHS else None


def build(layer: str, d: int, width: int | None, *, fused: bool, depth: int = 1) -> EncoderLayer:
    """A layer with d_ff = 4·d. At a `depth` of 1, a dilated convolution has gaps."""
    config = ModelConfig.model_validate(
        {"d_model": d, "d_ff": 4 * d, "heads": HEADS, "dropout": 0.0}
        # Pre-norm does the same work as post-norm, without a fused kernel.
        | {"norm": "pre", "encoder_layer": layer if layer in LAYER_KEYS else "attention"}
        | ({WIDTHS[layer].key: width} if width else {})
    )
    built = EncoderLayer(config, depth)
    if layer == "restricted" and not fused:  # the plain form would compute n×n scores and mask them
        built.self_attention = Banded(config, AttentionPattern.of(width, causal=False))
    built.self_attention.fast = fused and layer != "scores"  # type: ignore[assignment]
    return built
