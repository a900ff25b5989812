"""Eole's training speed on the CPU."""

from pathlib import Path

from benchmarks.eole_peer import environment, settings


def tokens_per_second(
    folder: Path,
    *,
    source: list[list[int]],
    target: list[list[int]],
    vocab_size: int,
    layers: int,
    d_model: int,
    d_ff: int,
    heads: int,
    batch_tokens: int,
    precision: str,
    threads: int,
    warmup_steps: int,
    steps: int,
) -> tuple[float, float]:
    """Return the real target tokens a second after the warm-up, and the peak resident MB.

    Sentences hold no BOS or EOS. `batch_tokens` is the mean of real target tokens a step.
    """
    if warmup_steps < 1 or steps < 1:
        raise ValueError("warmup_steps and steps must be at least 1: the first step loads the data")
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "source.txt": [[*sentence, settings.EOS] for sentence in source],
        "target.txt": target,
        "vocab.txt": [[piece] for piece in range(vocab_size)],
    }
    for name, lines in files.items():
        (folder / name).write_text("".join(" ".join(settings.words(ids)) + "\n" for ids in lines))
    config = {
        "data": {"corpus": {"path_src": "source.txt", "path_tgt": "target.txt"}},
        "src_vocab": "vocab.txt",
        "src_vocab_size": vocab_size,
        "vocab_size_multiple": 1,
        "share_vocab": True,
        "seed": 1,
        "model": settings.model(layers=layers, d_model=d_model, d_ff=d_ff, heads=heads),
        "training": {
            "train_steps": warmup_steps + steps,
            "compute_dtype": precision,
            "self_attn_backend": "pytorch",
            "log_attention_entropy": False,
            "batch_type": "tokens",
            "batch_size": padded_batch_size(source, target, batch_tokens),
            "bucket_size": len(source),  # Sort the whole corpus by length.
            "num_workers": 0,
            "normalization": "tokens",
            "param_init_method": "xavier_uniform",
            "dropout": [0.1],
            "attention_dropout": [0.0],
            "label_smoothing": 0.1,
            "optim": "adam",
            "adam_beta2": 0.98,
            "adam_eps": 1e-9,
            "decay_method": "noam",
            "max_grad_norm": 0,
        },
    }
    result = environment.run(folder, "train", threads=threads, config=config, skip=warmup_steps)
    return result["tokens"] / result["seconds"], result["peak_mb"]


def padded_batch_size(source: list[list[int]], target: list[list[int]], batch_tokens: int) -> int:
    """Return the `batch_size` at which Eole's batches average `batch_tokens` real target tokens.

    Eole sorts by source length, then target length, and counts sentences times the longest side.
    """
    lengths = sorted((len(s) + 1, len(t) + 2) for s, t in zip(source, target, strict=True))
    wanted_batches = max(1, sum(len(sentence) + 1 for sentence in target) / batch_tokens)
    size = batch_tokens
    for _ in range(4):
        batches = rows = longest = 0
        for width in map(max, lengths):
            rows, longest = rows + 1, max(longest, width)
            if rows * longest > size:
                batches, rows, longest = batches + 1, 1, width
        size = round(size * (batches + rows * longest / size) / wanted_batches)
    return size
