"""The built-in corpora. Their checksums are pinned, so planning needs none of their text."""

import gzip
import json
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ablations.config.identity import digest
from ablations.config.schema import DataConfig
from ablations.data import pinning, wmt14
from ablations.data.download import fetch
from ablations.data.pairs import Pair
from ablations.data.toy import grammar

# Elliott, Frank, Sima'an and Specia (2016), for non-commercial research and education.
_MULTI30K_URL = (
    "https://raw.githubusercontent.com/multi30k/dataset/"
    "a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw"
)
_MULTI30K_SPLITS = {"train": "train", "dev": "val", "test": "test_2016_flickr"}
_MULTI30K_SHA256 = {
    "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
    "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
    "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
    "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
    "test_2016_flickr.en.gz": "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9",
    "test_2016_flickr.de.gz": "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8",
}
_TOY_DIGEST = "078b5e1755e785d25b55a20519de28e2"


class Corpus(NamedTuple):
    checksums: dict[str, str]
    read: Callable[[str], Iterable[Pair]]
    """This reads the (English, German) pairs of train, dev or test."""


def _read_multi30k(split: str) -> Iterable[Pair]:
    def lines(name: str) -> list[str]:
        path = fetch("multi30k", name, _MULTI30K_SHA256[name], _MULTI30K_URL)
        # Only "\n" ends a line: splitlines() also breaks at U+0085 and U+2028.
        return gzip.decompress(path.read_bytes()).decode().rstrip("\n").split("\n")

    stem = _MULTI30K_SPLITS[split]
    return zip(lines(f"{stem}.en.gz"), lines(f"{stem}.de.gz"), strict=True)


@cache
def _toy() -> dict[str, list[Pair]]:
    splits = grammar.generate()
    if digest(splits, 32) != _TOY_DIGEST:
        raise RuntimeError(f"the toy grammar has changed; pin {json.dumps(digest(splits, 32))}")
    return splits


CORPORA = {
    "multi30k": Corpus(_MULTI30K_SHA256, _read_multi30k),
    "toy": Corpus({"pairs": _TOY_DIGEST}, lambda split: _toy()[split]),
    "wmt14": Corpus(wmt14.MD5, wmt14.read),
}


def fingerprint(data: DataConfig) -> str:
    """Return a hash that stands for the raw training and dev pairs, however they are then used."""
    data = pinning.pin(data)
    if not data.corpus:
        return digest([data.train, data.dev], 16)
    built_in = digest([CORPORA[data.corpus].checksums, data.source, data.target], 16)
    return digest([built_in, data.dev], 16) if data.dev else built_in


def read_split(data: DataConfig, split: str) -> Iterator[Pair]:
    """Read the (source, target) pairs of a pinned config's train, dev or test set."""
    if isinstance(pin := getattr(data, split), str):
        return pinning.read_pinned(pin, split)
    assert data.corpus
    pairs = CORPORA[data.corpus].read(split)
    return ((de, en) for en, de in pairs) if data.source == "de" else iter(pairs)
