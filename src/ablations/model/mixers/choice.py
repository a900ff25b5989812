"""From `model.encoder_layer` to a layer."""

from ablations.config.schema import ModelConfig
from ablations.model.attend import Reach
from ablations.model.mixers.attention import MultiHeadAttention
from ablations.model.mixers.base import Mixer
from ablations.model.mixers.convolution import Convolution
from ablations.model.mixers.linformer import Linformer
from ablations.model.mixers.longformer import Longformer
from ablations.model.mixers.plugin import Plugin
from ablations.model.mixers.recurrent import Recurrent
from ablations.model.mixers.reformer import Reformer
from ablations.model.mixers.sparse import Sparse


def encoder_mixer(config: ModelConfig, depth: int = 0) -> Mixer:
    """For the encoder layer that has `depth` layers below it."""
    match config.encoder_layer:
        case "attention":
            return MultiHeadAttention(config, Reach.of(config.window_of("encoder"), causal=False))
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
    return Plugin(config)
