"""The built-in corpora. Their checksums are pinned, so planning needs none of their text."""

import json
from collections.abc import Iterator
from functools import cache

from ablations.config.identity import digest
from ablations.config.schema import DataConfig
from ablations.data import multi30k, pinning, wmt14
from ablations.data.pairs import Pair
from ablations.data.toy import grammar

_TOY_DIGEST = "078b5e1755e785d25b55a20519de28e2"


@cache
def toy_splits() -> dict[str, list[Pair]]:
    splits = grammar.generate()
    if digest(splits, 32) != _TOY_DIGEST:
        raise RuntimeError(f"the toy grammar has changed; pin {json.dumps(digest(splits, 32))}")
    return splits


def fingerprint(data: DataConfig) -> str:
    """Return a hash that stands for the raw training and dev pairs, however they are then used."""
    data = pinning.pin(data)
    if not data.corpus:
        return digest([data.train, data.dev], 16)
    if data.corpus == "multi30k":
        checksums = multi30k.checksums(data)
    else:
        checksums = wmt14.MD5 if data.corpus == "wmt14" else {"pairs": _TOY_DIGEST}
    built_in = digest([checksums, data.source, data.target], 16)
    return digest([built_in, data.dev], 16) if data.dev else built_in


def read_split(data: DataConfig, split: str) -> Iterator[Pair]:
    """Read the (source, target) pairs of a pinned config's train, dev or test set."""
    if isinstance(pin := getattr(data, split), str):
        read = pinning.read_pinned(pin, split)
        # In training, each of a source's references makes a pair.
        return ((a, b) for a, each in read for b in each.split("\n")) if split == "train" else read
    if data.corpus == "multi30k":
        return multi30k.read(data, split)
    pairs = wmt14.read(split) if data.corpus == "wmt14" else toy_splits()[split]
    return ((de, en) for en, de in pairs) if data.source == "de" else iter(pairs)
