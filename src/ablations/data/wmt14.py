"""The paper's corpus, WMT14 English-German (section 5.1), from the archives that WMT publishes."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ablations.config.schema import DataConfig
from ablations.data.download import DataUnavailable, fetch
from ablations.data.pairs import Pair, aligned
from ablations.data.progress import showing

URL = "https://www.statmt.org"


class Archive(NamedTuple):
    split: str
    folder: str
    name: str
    members: tuple[str, str]
    """The English file comes first, then the German."""
    md5: str
    sha256: str | None = None


def _both(stem: str) -> tuple[str, str]:
    return f"{stem}.de-en.en", f"{stem}.de-en.de"


ARCHIVES = [
    Archive(
        "train",
        "wmt13",
        "training-parallel-europarl-v7.tgz",
        _both("training/europarl-v7"),
        "c52404583294a1b609e56d45b2ed06f5",
        "0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7",
    ),
    Archive(
        "train",
        "wmt13",
        "training-parallel-commoncrawl.tgz",
        _both("commoncrawl"),
        "7e0acbe86b0d7816300e14650f5b2bd4",
        "c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5",
    ),
    Archive(
        "train",
        "wmt14",
        "training-parallel-nc-v9.tgz",
        _both("training/news-commentary-v9"),
        "92e42b68f9d3c2ae9722e6d1c2623e21",
        "cb8953f292298e6877ae433c98912b927cb0766b303f4540512ddd286c748485",
    ),
    Archive(
        "dev",
        "wmt14",
        "dev.tgz",
        ("dev/newstest2013-src.en.sgm", "dev/newstest2013-ref.de.sgm"),
        "88ba3fc60b2278d59277122e1c7dd6e7",
    ),
    Archive(
        "test",
        "wmt14",
        "test-full.tgz",
        ("test-full/newstest2014-deen-src.en.sgm", "test-full/newstest2014-deen-ref.de.sgm"),
        "a8cd784e006feb32ac6f3d9ec7eb389a",
    ),
]
MD5 = {archive.name: archive.md5 for archive in ARCHIVES}


def read(split: str) -> Iterator[Pair]:
    archives = [archive for archive in ARCHIVES if archive.split == split]
    try:  # all before any is read, so that a missing one is named at once
        paths = [fetch("wmt14", a.name, a.sha256 or a.md5, f"{URL}/{a.folder}") for a in archives]
    except DataUnavailable as error:
        addresses = "".join(f"\n  {URL}/{a.folder}/{a.name}" for a in ARCHIVES)
        raise DataUnavailable(f"{error} Its files are:{addresses}") from None
    for archive, path in zip(archives, paths, strict=True):
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="unpacked-") as folder:
            files = _extract(path, archive.members, Path(folder))
            # The checksum has vouched for the bytes, so there is nothing for a user to fix.
            yield from ((en, de) for en, de in aligned(files, DataConfig(), errors="replace"))


def _extract(path: Path, members: tuple[str, str], folder: Path) -> list[Path]:
    """Extract our files in one pass, under names of our own. The archives hold many others."""
    files = {member: folder / Path(member).name for member in members}
    missing = set(members)
    with (
        path.open("rb") as packed,
        tarfile.open(fileobj=packed, mode="r:gz") as archive,
        showing(f"Unpacking {path.name}", path.stat().st_size, in_bytes=True) as update,
    ):
        while missing and (member := archive.next()):
            name = member.name.removeprefix("./")
            if name in missing and (content := archive.extractfile(member)):
                with files[name].open("wb") as file:
                    shutil.copyfileobj(content, file)
                missing.remove(name)
            update(packed.tell())
    if missing:
        raise DataUnavailable(f"{path} lacks {min(missing)}; delete it, and get it again")
    return list(files.values())
