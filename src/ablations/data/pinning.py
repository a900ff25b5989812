"""From paths to digests of content, and back.

A study's configs hold only digests, so they say nothing of this machine and are the same wherever
the files lie. Where each digest was last found is noted outside `results/`, and whatever is read
from there is checked against the digest.
"""

import hashlib
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablations.config.identity import digest
from ablations.config.paths import FILE_KEYS, PIN, READING_KEYS, SPLITS, Parts, is_pinned
from ablations.config.schema import DataConfig
from ablations.data.download import DataUnavailable
from ablations.data.pairs import Pair, chunks, read_files
from ablations.data.progress import counting
from ablations.errors import UserError
from ablations.store.files import Stored, StoredT, cache_folder, read_json, write_json

READER = 3
"""Raise this when a change to the code alters which pairs a file gives."""
NEARBY = Path("runs", ".data")
"""These notes serve a worker that shares the working directory, but not the cache."""

_ALWAYS_READ_BYTES = 2**20
_CLOCK_TICK_SECONDS = 2  # of the coarsest file systems


class Location(Stored):
    """Files that held a digest's content, and the settings under which they did."""

    parts: Parts
    reading: dict[str, Any] = {}  # noqa: RUF012


class Known(Stored):
    """The digest of some files in one state."""

    pin: str


def pin(data: DataConfig) -> DataConfig:
    """Return `data` with digests for its paths, and without the settings that then do nothing."""
    update: dict[str, Any] = dict.fromkeys(READING_KEYS)
    for split in SPLITS:
        if isinstance(parts := getattr(data, split), tuple):
            reading = data.model_dump(include={*READING_KEYS, "source", "target"})
            update[split] = _pin_pairs(Location(parts=parts, reading=reading), split)
    if data.subwords:
        model = data.subwords if is_pinned(data.subwords) else _pin_subwords(data.subwords)
        update |= {"subwords": model, "vocab_size": int(model.partition("-")[2] or data.vocab_size)}
    if data.train and data.test is True:
        update["test"] = False
    if data.corpus or data.dev:
        update["dev_size"] = None
    return data.model_copy(update=update)


def read_pinned(pin: str, split: str) -> Iterator[Pair]:
    """Yield the pairs, and raise at the end if they were not the pinned ones."""
    location, found = _locate(pin, split), _Digest()
    try:
        for chunk in chunks(_read(location)):
            found.add(chunk)
            yield from chunk
    except UserError as error:
        raise DataUnavailable(
            f'"data.{split}" can no longer be read as it was when its runs were planned\n  {error}'
        ) from None
    if found.pin != pin:
        raise _changed(location, split)


def read_pinned_subwords(pin: str) -> bytes:
    location = _locate(pin, "subwords")
    model = Path(location.parts[0][0]).read_bytes()
    if not pin.startswith(_pin_of(model)):
        raise _changed(location, "subwords")
    return model


def note_nearby(data: DataConfig) -> None:
    """Paths below the working directory are noted as relative, so it can be moved as a whole."""

    def shortened(name: str) -> str:
        path, here = Path(name), Path.cwd()
        return str(path.relative_to(here) if path.is_relative_to(here) else path)

    for pin in filter(is_pinned, (getattr(data, key) for key in FILE_KEYS)):
        if location := _first_valid([_note(cache_folder() / "files", pin)]):
            parts = tuple(tuple(map(shortened, part)) for part in location.parts)
            _keep(_note(NEARBY, pin), location.model_copy(update={"parts": parts}))


class _Digest:
    def __init__(self) -> None:
        self._sides = hashlib.sha256(), hashlib.sha256()

    def add(self, pairs: list[Pair]) -> None:
        for side, lines in zip(self._sides, zip(*pairs, strict=True), strict=True):
            side.update("\n".join([*lines, ""]).encode())

    @property
    def pin(self) -> str:
        return _pin_of(b"".join(side.digest() for side in self._sides))


def _pin_of(content: bytes) -> str:
    return PIN + hashlib.sha256(content).hexdigest()[:16]


def _read(location: Location, *, check: bool = False) -> Iterator[Pair]:
    return read_files(location.parts, DataConfig.model_validate(location.reading), check=check)


def _pin_pairs(location: Location, split: str) -> str:
    """Large files are read again only if their size, inode, or either time stamp has changed."""
    began, states = time.time_ns(), _states(location, split)
    memo = (
        cache_folder()
        / "files"
        / f"state-{digest([READER, location.model_dump(), states], 32)}.json"
    )
    known = _read_note(memo, Known)
    if known is None:
        found = _Digest()
        for chunk in counting(chunks(_read(location, check=True)), f"Checking data.{split}"):
            found.add(chunk)
        if _states(location, split) != states:
            raise UserError(f'the files of "data.{split}" are being written; wait until that ends')
        known = Known(pin=found.pin)
        # A file written a moment ago could change again and keep its time stamps.
        is_settled = all(began - max(state[2:]) > _CLOCK_TICK_SECONDS * 10**9 for state in states)
        if is_settled and sum(state[0] for state in states) > _ALWAYS_READ_BYTES:
            _keep(memo, known)
    _keep(_note(cache_folder() / "files", known.pin), location)
    return known.pin


def _pin_subwords(name: str) -> str:
    from ablations.data.subwords import Subwords

    location = Location(parts=((name,),))
    _states(location, "subwords")
    model = Path(name).read_bytes()
    try:
        size = len(Subwords(model))
    except (RuntimeError, OSError, ValueError):
        size = 0
    if size < 8:
        raise UserError(f'{name} is no SentencePiece model; give "data.subwords" a .model file')
    pin = f"{_pin_of(model)}-{size}"
    _keep(_note(cache_folder() / "files", pin), location)
    return pin


def _states(location: Location, key: str) -> list[tuple[int, int, int, int]]:
    states = []
    for path in (Path(name) for part in location.parts for name in part):
        if not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise UserError(
                f'{path} {problem}; fix "data.{key}", whose paths start from the folder of the '
                "file that sets it"
            )
        stat = path.stat()
        states.append((stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    return states


def _locate(pin: str, key: str) -> Location:
    """Find the files of a pin. Of two notes, the later is the likelier to be right."""
    notes = [note for f in (cache_folder() / "files", NEARBY) if (note := _note(f, pin)).exists()]
    location = _first_valid(sorted(notes, key=lambda note: -note.stat().st_mtime_ns))
    if location is None:
        raise DataUnavailable(
            f'the files of "data.{key}" ({pin}) are not known here; '
            "run `ablations data --config CONFIG` with a config that names them"
        )
    return location


def _changed(location: Location, key: str) -> DataUnavailable:
    """Describe changed files. The first line may get published, so the paths come after it."""
    names = "".join(f"\n  {name}" for part in location.parts for name in part)
    return DataUnavailable(
        f'"data.{key}" has changed since its runs were planned; '
        f"restore it, or sweep again to use it as it is now{names}"
    )


def _first_valid(notes: Iterable[Path]) -> Location | None:
    for note in notes:
        location = _read_note(note, Location)
        if location and all(Path(name).is_file() for part in location.parts for name in part):
            return location
    return None


def _note(folder: Path, pin: str) -> Path:
    return folder / f"{pin.removeprefix(PIN)}.json"


def _read_note(path: Path, kind: type[StoredT]) -> StoredT | None:
    with suppress(OSError, UserError):
        return read_json(path, kind)
    return None


def _keep(path: Path, note: Stored) -> None:
    with suppress(OSError):  # planning works without a cache
        if _read_note(path, type(note)) != note:
            write_json(path, note)
