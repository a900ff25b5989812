"""Our model and our piece ids, in Eole's terms."""

from typing import Any

SPECIALS = ("<blank>", "<unk>", "<s>", "</s>")  # Eole's names for our ids 0 to 3.
EOS = 3


def words(ids: list[int]) -> list[str]:
    """The peers read text, so each piece is spelled as its number."""
    return [SPECIALS[piece] if piece < len(SPECIALS) else str(piece) for piece in ids]


def pieces(tokens: list[str]) -> list[int]:
    """Undo `words`."""
    return [SPECIALS.index(token) if token in SPECIALS else int(token) for token in tokens]


def model(*, layers: int, d_model: int, d_ff: int, heads: int) -> dict[str, Any]:
    """Describe our model with `norm: pre`, as Eole's decoder has no post-norm form."""
    return {
        "architecture": "transformer",
        "layers": layers,
        "hidden_size": d_model,
        "transformer_ff": d_ff,
        "heads": heads,
        "embeddings": {"word_vec_size": d_model, "position_encoding_type": "SinusoidalInterleaved"},
        "share_embeddings": True,
        "share_decoder_embeddings": True,
        "generator_bias": False,
        "add_qkvbias": True,
        "add_final_linear_bias": True,
        "add_ffnbias": True,
        "mlp_activation_fn": "relu",
        "layer_norm": "standard",
        "norm_eps": 1e-5,
    }
