"""The built-in corpora. Their checksums are pinned, so planning needs none of their text."""

import gzip
import json
from collections.abc import Callable
from typing import NamedTuple

from ablations.config.identity import digest
from ablations.config.schema import DataConfig
from ablations.data.download import DataUnavailable, fetch
from ablations.data.toy import grammar

Pairs = list[tuple[str, str]]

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
_WMT14_MD5 = {
    "training-parallel-europarl-v7.tgz": "c52404583294a1b609e56d45b2ed06f5",
    "training-parallel-commoncrawl.tgz": "7e0acbe86b0d7816300e14650f5b2bd4",
    "training-parallel-nc-v9.tgz": "92e42b68f9d3c2ae9722e6d1c2623e21",
    "dev.tgz": "88ba3fc60b2278d59277122e1c7dd6e7",
    "test-full.tgz": "a8cd784e006feb32ac6f3d9ec7eb389a",
}
_TOY_DIGEST = "078b5e1755e785d25b55a20519de28e2"


class Corpus(NamedTuple):
    checksums: dict[str, str]
    read: Callable[[], dict[str, Pairs]]
    """The (English, German) pairs of train, dev and test."""
    synthetic: bool = False


def _read_multi30k() -> dict[str, Pairs]:
    def lines(name: str) -> list[str]:
        path = fetch("multi30k", name, _MULTI30K_SHA256[name], _MULTI30K_URL)
        # Only "\n" ends a line: splitlines() also breaks at U+0085 and U+2028.
        return gzip.decompress(path.read_bytes()).decode().rstrip("\n").split("\n")

    return {
        split: list(zip(lines(f"{stem}.en.gz"), lines(f"{stem}.de.gz"), strict=True))
        for split, stem in _MULTI30K_SPLITS.items()
    }


def _read_toy() -> dict[str, Pairs]:
    splits = grammar.generate()
    if digest(splits, 32) != _TOY_DIGEST:
        raise RuntimeError(f"the toy grammar has changed; pin {json.dumps(digest(splits, 32))}")
    return splits


def _read_wmt14() -> dict[str, Pairs]:
    raise DataUnavailable(
        'this release cannot prepare "data.corpus: wmt14"; plan its runs with --dry-run, '
        "or train with --config multi30k"
    )


CORPORA = {
    "multi30k": Corpus(_MULTI30K_SHA256, _read_multi30k),
    "toy": Corpus({"pairs": _TOY_DIGEST}, _read_toy, synthetic=True),
    "wmt14": Corpus(_WMT14_MD5, _read_wmt14),
}


def fingerprint(data: DataConfig) -> str:
    """Stands for the raw pairs, whatever is then done with them."""
    return digest([CORPORA[data.corpus].checksums, data.source, data.target], 16)


def read_pairs(data: DataConfig) -> dict[str, Pairs]:
    """The (source, target) pairs of each split."""
    splits = CORPORA[data.corpus].read()
    if data.source == "de":
        return {split: [(de, en) for en, de in pairs] for split, pairs in splits.items()}
    return splits
