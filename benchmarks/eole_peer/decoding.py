"""Eole's and CTranslate2's beam search on the CPU, in fp32, with weights that we trained."""

from pathlib import Path

import torch
from torch import Tensor

from benchmarks.eole_peer import environment, settings

BEAM, ALPHA, MAX_EXTRA = 4, 0.6, 50
BATCH_SENTENCES = {"eole": 128, "ctranslate2": 64}  # Larger ones gain nothing more.

NORMS = {
    "encoder": ("input_layernorm", "post_attention_layernorm"),
    "decoder": ("input_layernorm", "precontext_layernorm", "post_attention_layernorm"),
}
PARTS = {
    "self_attention": "self_attn",
    "cross_attention": "context_attn",
    "query": "linear_query",
    "out": "final_linear",
}


def export(folder: Path, weights: dict[str, Tensor], *, heads: int) -> None:
    """Write our model's state dict as an Eole model, and convert that to a CTranslate2 one."""
    vocab_size, d_model = weights["embedding.weight"].shape
    if "decoder_norm.weight" not in weights or "positions.weight" in weights:
        raise ValueError("the peers need a model with `norm: pre` and `positions: sinusoidal`")
    if len(weights["encoder.0.self_attention.key_value.weight"]) != 2 * d_model:
        raise ValueError("the peers need d_k = d_v = d_model / heads")
    model = settings.model(
        layers=len({name.split(".")[1] for name in weights if name.startswith("encoder.")}),
        d_model=d_model,
        d_ff=len(weights["encoder.0.feed_forward.inner.weight"]),
        heads=heads,
    )
    renamed = {
        theirs: part.detach().float().cpu()
        for ours, tensor in weights.items()
        for theirs, part in _rename(ours, tensor).items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(renamed, folder / "weights.pt")
    config = {"model": model, "src_vocab": "unused", "share_vocab": True}
    vocabulary = settings.words(list(range(vocab_size)))
    environment.run(folder, "convert", threads=1, config=config, vocabulary=vocabulary)


def _rename(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return one of our tensors as Eole stores it, under one name or several."""
    *path, kind = name.split(".")
    match path:
        case ["embedding"]:
            parts = dict.fromkeys(["src_emb.embeddings", "tgt_emb.embeddings", "generator"], tensor)
        case ["encoder_norm" | "decoder_norm" as norm]:
            parts = {norm.replace("_norm", ".layer_norm"): tensor}
        case [stack, _, "residuals", index, "norm"]:
            parts = {NORMS[stack][int(index)]: tensor}
        case [_, _, "feed_forward", linear]:
            parts = {"mlp.gate_up_proj" if linear == "inner" else "mlp.down_proj": tensor}
        case [_, _, attention, "key_value"]:
            keys, values = tensor.chunk(2)
            block = PARTS[attention]
            parts = {f"{block}.linear_keys": keys, f"{block}.linear_values": values}
        case [_, _, attention, linear]:
            parts = {f"{PARTS[attention]}.{PARTS[linear]}": tensor}
        case _:
            raise ValueError(f"Eole has no place for {name}")
    layer = f"{path[0]}.transformer_layers.{path[1]}." if len(path) > 1 else ""
    return {f"{layer}{module}.{kind}": part for module, part in parts.items()}


def translate(
    folder: Path, engine: str, source: list[list[int]], *, threads: int, beam: int = BEAM
) -> tuple[list[list[int]], float]:
    """Return the translations of the model exported to `folder`, and the seconds they took.

    Neither the sources nor the translations hold BOS or EOS.
    """
    if engine not in BATCH_SENTENCES:
        raise ValueError(f"unknown engine {engine!r}; choose from {', '.join(BATCH_SENTENCES)}")
    order = sorted(range(len(source)), key=lambda index: -len(source[index]))
    sentences = [settings.words([*source[index], settings.EOS]) for index in order]
    size = BATCH_SENTENCES[engine]
    # The peers take one length limit a batch, so each gets that of its longest sentence.
    batches = [
        (sentences[start : start + size], len(sentences[start]) - 1 + MAX_EXTRA)
        for start in range(0, len(sentences), size)
    ]
    result = environment.run(
        folder, f"translate_{engine}", threads=threads, batches=batches, beam=beam, alpha=ALPHA
    )
    translations = dict(zip(order, map(settings.pieces, result["output"]), strict=True))
    return [translations[index] for index in range(len(source))], result["seconds"]
