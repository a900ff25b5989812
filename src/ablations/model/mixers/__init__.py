"""The layer types that can take the place of the encoder's self-attention (section 4).

Each is called as `mixer(x, layout)`, with `x` of shape (tokens, d_model). The built-in ones have
the three steps of `SelfAttention`: `project` and `out` treat each position alone, and `mix`, which
is what Table 1 counts, exchanges information between positions. If `fast` is False, `mix` uses no
fused kernel, so that its work can be counted.
"""

from torch import nn

from ablations.config.schema import ModelConfig
from ablations.model.mixers.classic import Convolution, Recurrent
from ablations.model.mixers.efficient import Linformer, Longformer, Reformer, Sparse
from ablations.model.plugins import Mixer


def build_mixer(config: ModelConfig, depth: int) -> nn.Module:
    """Build `config.encoder_layer` for the encoder layer that has `depth` layers below it."""
    match config.encoder_layer:
        case "lstm" | "gru":
            return Recurrent(config)
        case "conv" | "conv_dilated":
            return Convolution(config, depth)
        case "linformer":
            return Linformer(config)
        case "reformer":
            return Reformer(config)
        case "longformer":
            return Longformer(config)
        case "sparse":
            return Sparse(config)
    return Mixer(config)
