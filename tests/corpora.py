"""Small corpora in files, for the tests of what reads them."""

from functools import cache
from pathlib import Path

import numpy as np

from ablations import load_config
from ablations.data.corpora import toy_splits

TINY = """
extends: toy
model: {layers: 1, d_model: 16, d_ff: 16, heads: 2}
train: {steps: 4, batch_tokens: 200, eval_every: 4}
decode: {beam: 1, max_extra: 2}
data.vocab_size: 200
"""


@cache
def sentences(count=300, start=0):
    """Return pairs of the toy corpus, with distinct sources."""
    return tuple(dict(toy_splits()["train"]).items())[start : start + count]


def write_tsv(name, pairs):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes("".join(f"{source}\t{target}\n" for source, target in pairs).encode())
    return name


def write_aligned(stem, pairs, languages=("en", "de")):
    names = [f"{stem}.{language}" for language in languages]
    for name, lines in zip(names, zip(*pairs, strict=True), strict=True):
        Path(name).write_bytes("".join(f"{line}\n" for line in lines).encode())
    return names


def own(**settings):
    """Return the `data` section of a config with these settings."""
    return load_config("toy", {"data": {"vocab_size": 200} | settings}).data


def training_text(prepared):
    """Return the pairs that a run would train on."""

    def lines(side):
        ids, lengths = side.take(np.arange(len(side.lengths)))
        return [prepared.subwords.decode(x.tolist()) for x in np.split(ids, lengths.cumsum()[:-1])]

    return list(zip(lines(prepared.source), lines(prepared.target), strict=True))
