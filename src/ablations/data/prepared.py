"""A corpus as piece ids, made once in the cache, and the pairs of it that a run trains on."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ablations.config.identity import digest
from ablations.config.schema import DataConfig
from ablations.config.tokens import EOS, PAD
from ablations.data.batching import Joined, Sentences
from ablations.data.corpora import fingerprint, read_split
from ablations.data.encoding import FORMAT, SIDES, Text, encode_corpus
from ablations.data.held_out import HeldOut, held_out_of
from ablations.data.languages import tokenizer_for
from ablations.data.pinning import note_nearby, pin
from ablations.data.progress import exclusive
from ablations.data.subwords import Subwords
from ablations.errors import UserError
from ablations.store.files import (
    Damaged,
    cache_folder,
    is_intact,
    read_json,
    write_checksum,
    write_json,
)

_KEYS = {
    "too_long": "data.max_length",
    "length_ratio": "data.max_ratio",
    "train_fraction": "data.train_fraction",
}


class Prepared(NamedTuple):
    subwords: Subwords
    source: Sentences
    target: Sentences
    held_out: dict[str, HeldOut]


def prepare(data: DataConfig) -> Prepared:
    """Whatever is wrong with a run's data is refused here, so call this before any training."""
    tokenizer_for(data)
    corpus = Encoded(data)
    source, target = corpus.training()
    kept = select(source.lengths, target.lengths, data).kept
    source, target = source.only(kept), target.only(kept)
    if data.concat > 1:
        source, target = Joined(source, data.concat), Joined(target, data.concat)
    held_out = {split: corpus.held_out(split) for split in corpus.texts}
    note_nearby(corpus.data)
    return Prepared(corpus.subwords, source, target, held_out)


def vocabulary_of(data: DataConfig, expected: str | None) -> Subwords:
    """Return the corpus's vocabulary, which must have the digest that trained weights expect."""
    subwords = Encoded(data.model_copy(update={"test": False})).subwords
    if expected not in (None, subwords.digest):
        raise UserError(
            "the vocabulary learned here is not the one that this run was trained with; use the "
            "ABLATIONS_CACHE or the version of sentencepiece that it had, or train it again"
        )
    return subwords


def dev_set_of(data: DataConfig) -> HeldOut:
    return Encoded(data.model_copy(update={"test": False})).held_out("dev")


class Encoded:
    """All the pairs of a corpus under one vocabulary. Makes them if the cache lacks them."""

    def __init__(self, data: DataConfig) -> None:
        self.data = data = pin(data)
        test = {"test": _test_set(data)} if data.test else {}
        self.folder = _folder(data)
        with _reading(self.folder):
            self.subwords = Subwords(self._checked("subwords.model").read_bytes())
            self.texts = {"dev": read_json(self._checked("dev.json"), Text)} | test

    def held_out(self, split: str) -> HeldOut:
        text = self.texts[split]
        return held_out_of(text.pairs, self.subwords, self.data, f'"data.{split}"', text.sets)

    def training(self) -> tuple[Sentences, Sentences]:
        """The ids are mapped from disk, so all the processes of a machine share one copy."""
        sides = []
        with _reading(self.folder):
            for name in SIDES:
                path = self._checked(f"{name}.ids")
                lengths = np.asarray(np.load(self._checked(f"{name}.lengths.npy"), mmap_mode="r"))
                _check_sentences(path, lengths, len(self.subwords))
                sides.append(Sentences(np.asarray(np.memmap(path, "<i4", "r")), lengths))
        return sides[0], sides[1]

    def source_keys(self) -> np.ndarray:
        with _reading(self.folder):
            return np.load(self._checked("source.keys.npy"))

    def _checked(self, name: str) -> Path:
        if is_intact(self.folder / name) is False:
            raise Damaged(name)
        return self.folder / name


def _check_sentences(path: Path, lengths: np.ndarray, vocab_size: int) -> None:
    """Check the ids against their lengths and vocabulary, as a released corpus has no checksums.

    They are read a part at a time, since a map of the file would keep all of it in memory.
    """
    if lengths.min() < 1 or 4 * lengths.sum() != path.stat().st_size:
        raise Damaged("the sentences' lengths")
    with path.open("rb") as file:
        for part in np.split(lengths, range(2**16, len(lengths), 2**16)):
            ids = np.fromfile(file, "<i4", part.sum())
            is_in_vocabulary = PAD < ids.min() <= ids.max() < vocab_size
            if not (is_in_vocabulary and (ids[part.cumsum() - 1] == EOS).all()):
                raise Damaged("the ids")


def _folder(data: DataConfig) -> Path:
    name = f"{fingerprint(data)}-{data.vocab_size}"
    if data.subwords or data.dev_size:
        name += f"-{digest([data.subwords, data.dev_size])}"
    folder = cache_folder() / "prepared" / f"{name}-v{FORMAT}"
    if folder.exists():
        return folder
    with exclusive(folder, "preparing this corpus"):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a command that was killed
            partial.mkdir()
            try:
                encode_corpus(data, partial, _vocabulary_in(folder.with_name(f"{name}-v1")))
                for path in [*partial.iterdir()]:
                    write_checksum(path)
                _flush(partial)
                partial.rename(folder)
            except OSError as error:  # a full disk comes without a file's name
                raise OSError(error.errno, error.strerror, error.filename or str(folder)) from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _vocabulary_in(old: Path) -> Subwords | None:
    """Return format 1's vocabulary, so that its weights stay usable under a later SentencePiece."""
    with suppress(OSError, RuntimeError, ValueError):
        return Subwords((old / "subwords.model").read_bytes())
    return None


def _flush(folder: Path) -> None:
    """Flush the files, or a power cut could leave some of the right size that hold zeros."""
    for path in folder.iterdir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _test_set(data: DataConfig) -> Text:
    """Return the test set. It is cached apart from the corpus, which it does not change."""
    # Between English and German the source says it all, and released caches are named by it alone.
    languages = [data.source, data.target] if "fr" in (data.source, data.target) else [data.source]
    name = digest([data.corpus, *languages] if data.test is True else data.test, 16)
    path = cache_folder() / "prepared" / f"test-{name}-v{FORMAT}.json"
    with suppress(FileNotFoundError, Damaged):
        if is_intact(path) is not False:
            return read_json(path, Text)
    write_json(path, text := Text(pairs=list(read_split(data, "test"))))
    write_checksum(path)
    return text


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, EOFError, ValueError, RuntimeError, Damaged):
        raise UserError(f"{folder} is damaged; delete it, and it will be made again") from None


class Selection(NamedTuple):
    kept: np.ndarray
    dropped: dict[str, int]
    """Each pair counts under the first reason that holds."""


def select(source: np.ndarray, target: np.ndarray, data: DataConfig) -> Selection:
    """Select the training pairs from their lengths, which are in pieces and include EOS."""
    shorter, longer = np.minimum(source, target), np.maximum(source, target)
    kept, dropped = np.ones(len(source), bool), {}

    def drop(reason: str, where: np.ndarray | bool) -> None:
        dropped[reason] = int((kept & where).sum())
        kept[where] = False

    drop("empty_side", shorter == 1)
    drop("too_long", longer > data.max_length)
    drop("length_ratio", data.max_ratio is not None and longer - 1 > data.max_ratio * (shorter - 1))
    drop("train_fraction", data.train_fraction < 1 and _beyond(data.train_fraction, len(kept)))
    if not kept.any():
        reason = max(_KEYS, key=dropped.__getitem__)
        raise UserError(f'all {len(kept):,} training pairs are dropped; raise "{_KEYS[reason]}"')
    return Selection(kept, dropped)


def _beyond(fraction: float, pairs: int) -> np.ndarray:
    """Mark the pairs beyond a fraction, alike for every seed. A larger fraction holds a smaller."""
    return np.random.RandomState(1).permutation(pairs) >= round(fraction * pairs)
