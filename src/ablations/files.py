"""Atomic writes, checked reads, and the folder that downloads and build products are kept in."""

import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    chosen = os.environ.get("ABLATIONS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ablations")


def is_plain_name(name: str) -> bool:
    """Whether it can name one folder that is not hidden."""
    return name.isprintable() and name[:1] not in ("", ".") and not set(name) & set("/\\")


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that appears under `path` whole or not at all; if `durable`, past a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with replacing(path, durable=durable) as file:
        file.write(text.encode())


def is_sound_zip(path: Path) -> bool:
    """Whether an archive, such as a .npz or a checkpoint, is whole and matches its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile passes on whatever its decompressor raises
        return False
