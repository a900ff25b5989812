"""How much room a study's files take."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.filesize import decimal

from ablations.store.records import Study


class Size(NamedTuple):
    bytes: int
    shared_bytes: int
    """This much of it also has hard links elsewhere, so deleting it here frees no room."""


class Usage(NamedTuple):
    disk_bytes: int
    results_bytes: int
    runs_bytes: int
    weights_bytes: int
    """This part of `runs/` is weights and the checkpoints that runs resume from."""
    shared_bytes: int

    def describe(self, study: Study) -> str:
        shared = f" Other studies share {decimal(self.shared_bytes)}." if self.shared_bytes else ""
        return (
            f"Disk: {decimal(self.results_bytes)} in {study.results} and "
            f"{decimal(self.runs_bytes)} in {study.runs}, of which weights take "
            f"{decimal(self.weights_bytes)}.{shared}"
        )


def usage(study: Study) -> Usage:
    results, runs = size_of([study.results]), size_of([study.runs])
    weights = size_of(study.runs.glob("*/*.ckpt"))
    total = results.bytes + runs.bytes
    return Usage(total, results.bytes, runs.bytes, weights.bytes, runs.shared_bytes)


def size_of(paths: Iterable[Path]) -> Size:
    """Return the size of files and folders. A file that has several names counts once."""
    files, names = dict[tuple[int, int], os.stat_result](), Counter[tuple[int, int]]()
    for path in {file for each in paths for file in _files(each)}:
        with suppress(OSError):  # a run in progress replaces its files
            status = os.lstat(path)
            files[status.st_dev, status.st_ino] = status
            names[status.st_dev, status.st_ino] += 1
    shared = (status for key, status in files.items() if status.st_nlink > names[key])
    return Size(*(sum(status.st_size for status in some) for some in (files.values(), shared)))


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, _, names in os.walk(path):
        yield from (Path(folder, name) for name in names)
