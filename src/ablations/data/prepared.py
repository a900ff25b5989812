"""A corpus as piece ids, made once in the cache and shared by every run that needs it."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ablations.config.schema import DataConfig
from ablations.data.batching import Sentences
from ablations.data.corpora import fingerprint, read_pairs
from ablations.data.subwords import Subwords
from ablations.errors import UserError
from ablations.files import cache_folder
from ablations.tokens import MAX_PIECES

FORMAT = 1
_SIDES = ("source", "target")


class HeldOut(NamedTuple):
    """A dev or test set. It is never filtered, and its text is untouched."""

    source: Sentences
    target: Sentences
    source_lines: list[str]
    references: list[str]


class Prepared(NamedTuple):
    subwords: Subwords
    source: Sentences
    target: Sentences
    held_out: dict[str, HeldOut]


def prepare(data: DataConfig) -> Prepared:
    folder = cache_folder() / "prepared" / f"{fingerprint(data)}-{data.vocab_size}-v{FORMAT}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                _build(data, Path(scratch, "new")).rename(folder)
    try:
        return _load(folder, ["dev", "test"] if data.test else ["dev"])
    except (FileNotFoundError, EOFError, ValueError, RuntimeError):
        raise UserError(f"{folder} is damaged; delete it, and it will be made again") from None


def _build(data: DataConfig, folder: Path) -> Path:
    splits = read_pairs(data)
    train = splits.pop("train")
    subwords = Subwords.learn((line for pair in train for line in pair), data.vocab_size)
    encoded = zip(*map(subwords.encode, zip(*train, strict=True)), strict=True)
    kept = [pair for pair in encoded if all(1 < len(side) <= MAX_PIECES for side in pair)]
    folder.mkdir()
    for name, side in zip(_SIDES, zip(*kept, strict=True), strict=True):
        sentences = Sentences.of(side)
        np.save(folder / f"{name}.ids.npy", sentences.ids)
        np.save(folder / f"{name}.lengths.npy", sentences.lengths)
    (folder / "subwords.model").write_bytes(subwords.model)
    (folder / "held_out.json").write_text(json.dumps({"format": FORMAT, **splits}))
    return folder


def _load(folder: Path, splits: list[str]) -> Prepared:
    subwords = Subwords((folder / "subwords.model").read_bytes())
    source, target = (
        Sentences(
            np.asarray(np.load(folder / f"{name}.ids.npy", mmap_mode="r")),
            np.load(folder / f"{name}.lengths.npy"),
        )
        for name in _SIDES
    )
    pairs = json.loads((folder / "held_out.json").read_bytes())
    held_out = {}
    for split in splits:
        lines, references = map(list, zip(*pairs[split], strict=True))
        sides = Sentences.of(subwords.encode(lines)), Sentences.of(subwords.encode(references))
        held_out[split] = HeldOut(*sides, lines, references)
    return Prepared(subwords, source, target, held_out)
