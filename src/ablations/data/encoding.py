"""Turning a corpus into piece ids on disk, a chunk at a time, so that its size does not matter."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from pathlib import Path

import numpy as np

from ablations.config.schema import DataConfig
from ablations.data.corpora import read_split
from ablations.data.multi30k import dev_set_sizes
from ablations.data.pairs import Pair, chunks
from ablations.data.pinning import read_pinned_subwords
from ablations.data.progress import counting, say
from ablations.data.subwords import Subwords, WordByWord
from ablations.errors import UserError
from ablations.store.files import Stored, write_json

FORMAT = 2
SIDES = ("source", "target")
DEV_SIZE = 1000
SAMPLE_LEAST, SAMPLE_MOST = 100_000, 1_000_000
"""A vocabulary is learned from a tenth of the pairs, within these bounds."""


class Text(Stored):
    """A dev or test set."""

    format: int = FORMAT
    pairs: list[Pair]
    taken: int = 0
    """This many training pairs were given up for it."""
    sets: dict[str, int] = {}  # noqa: RUF012
    """If it is made of named sets, these are their sizes, in order."""


def source_keys(lines: Iterable[str]) -> np.ndarray:
    """Return a number for each sentence, the same whatever its case and spacing."""
    plain = ("".join(line.casefold().split()).encode() for line in lines)
    return np.frombuffer(b"".join([hashlib.sha256(x).digest()[:8] for x in plain]), "<u8")


def encode_corpus(data: DataConfig, folder: Path, subwords: Subwords | None) -> None:
    """Fill `folder` with every training pair; which of them a run uses is decided later.

    `subwords` is a vocabulary that was learned from the same pairs before.
    """
    dev = list(read_split(data, "dev")) if data.corpus or data.dev else None
    if data.subwords:
        subwords = Subwords(read_pinned_subwords(data.subwords))
    spool = _Spool(folder / "pairs.pickle", read_split(data, "train"))
    training = np.ones(len(spool.keys), bool)
    if not spool.whole.any():
        raise UserError('every pair of "data.train" has an empty side; check "data.columns"')
    if dev is None:
        chosen, training = _hold_out(spool.keys, spool.whole, data.dev_size)
        dev = list(chain.from_iterable(spool.read(chosen)))
    subwords = subwords or _learn(spool, training, data.vocab_size)
    encoder = subwords if data.subwords else WordByWord(subwords)
    lengths: list[list[np.ndarray]] = [[], []]
    with (folder / "source.ids").open("wb") as source, (folder / "target.ids").open("wb") as target:
        for chunk in counting(spool.read(training), "Encoding", int(training.sum())):
            for side, file in enumerate((source, target)):
                sentences = encoder.sentences(pair[side] for pair in chunk)
                file.write(sentences.ids.astype("<i4", copy=False).data)
                lengths[side].append(sentences.lengths)
    for name, parts in zip(SIDES, lengths, strict=True):
        np.save(folder / f"{name}.lengths.npy", np.concatenate(parts))
    np.save(folder / "source.keys.npy", spool.keys[training])
    (folder / "subwords.model").write_bytes(subwords.model)
    text = Text(pairs=dev, taken=int((~training).sum()), sets=dev_set_sizes(data))
    write_json(folder / "dev.json", text)
    spool.path.unlink()


class _Spool:
    """The pairs in a file of our own: quick to read again, and safe from changes meanwhile."""

    def __init__(self, path: Path, pairs: Iterable[Pair]) -> None:
        self.path, self._chunks, keys, whole = path, 0, [], []
        with path.open("wb") as file:
            for chunk in counting(chunks(pairs), "Reading"):
                pickle.dump(chunk, file)
                keys.append(source_keys(source for source, _ in chunk))
                whole.append(np.fromiter(map(all, chunk), bool))
                self._chunks += 1
        self.keys = np.concatenate(keys)
        self.whole = np.concatenate(whole)
        """This is True where neither side is empty."""

    def read(self, wanted: np.ndarray) -> Iterator[list[Pair]]:
        done = 0
        with self.path.open("rb") as file:
            for _ in range(self._chunks):
                chunk = pickle.load(file)
                yield list(compress(chunk, wanted[done : done + len(chunk)].tolist()))
                done += len(chunk)


def _hold_out(
    keys: np.ndarray, whole: np.ndarray, size: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return which pairs become the dev set, and which stay: none with a source in the dev set.

    The sources with the lowest keys are a random choice that needs no other seed.
    """
    sources, first = np.unique(keys[whole], return_index=True)
    size = size or max(min(DEV_SIZE, len(sources) // 10), 1)
    if size >= len(sources):
        raise UserError(
            f'"data.train" has {len(sources)} distinct source sentence(s), too few to hold out '
            f'{size}; lower "data.dev_size", or give "data.dev"'
        )
    chosen = np.zeros(len(keys), bool)
    chosen[np.flatnonzero(whole)[first[:size]]] = True
    return chosen, ~np.isin(keys, sources[:size])


def _learn(spool: _Spool, training: np.ndarray, vocab_size: int) -> Subwords:
    indices = np.flatnonzero(training)
    size = min(max(len(indices) // 10, SAMPLE_LEAST), SAMPLE_MOST)
    if len(indices) > size:
        say(f"Learning {vocab_size:,} pieces from {size:,} of the {len(indices):,} pairs")
    sample = np.zeros_like(training)
    sample[np.random.RandomState(0).permutation(indices)[:size]] = True
    lines = (line for chunk in spool.read(sample) for pair in chunk for line in pair)
    return Subwords.learn(lines, vocab_size)
