"""Files that appear whole or not at all, and that carry the version of their format."""

import json
import logging
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import platformdirs
from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, ValidationError

from ablations.errors import UserError

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    """Return the folder for downloads, prepared corpora and compiled kernels."""
    chosen = os.environ.get("ABLATIONS_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ablations")


def is_plain_name(name: str) -> bool:
    """Return whether `name` can name one folder that is not hidden."""
    return name.isprintable() and name[:1] not in ("", ".") and not set(name) & set("/\\")


def is_held(lock: FileLock) -> bool:
    """Return whether any process holds the lock."""
    if not Path(lock.lock_file).exists():
        return False
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        return True
    except PermissionError:  # a study that we may only read
        return False


def is_valid_zip(path: Path) -> bool:
    """Return whether a zip file, such as a .npz or a checkpoint, matches its checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # zipfile passes on whatever its decompressor raises
        return False


def checksum_of(path: Path) -> str:
    """Return the file's CRC-32, which finds damage at a gigabyte or more a second."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return f"{value:08x}"


def write_checksum(path: Path) -> None:
    write_text(Path(f"{path}.crc32"), checksum_of(path))


def is_intact(path: Path) -> bool | None:
    """Return whether the file matches the checksum beside it, or None if it has none."""
    try:
        return Path(f"{path}.crc32").read_bytes() == checksum_of(path).encode()
    except FileNotFoundError:
        return None if path.exists() else False


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once it is complete. A durable one survives a power cut."""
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
    with atomic_write(path, durable=durable) as file:
        file.write(text.encode())


class Stored(BaseModel):
    """The content of a JSON file. The default of `format` is the newest version of its kind."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: int = 1


StoredT = TypeVar("StoredT", bound=Stored)


class Damaged(UserError):
    """A stored file cannot be read."""


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} was written by a later release; upgrade ablations to read it")


def write_json(path: Path, item: Stored) -> None:
    write_text(path, item.model_dump_json(indent=1) + "\n")


def read_json(path: Path, kind: type[StoredT]) -> StoredT:
    return parse_json(path.read_bytes(), kind, path)


def parse_json(text: bytes, kind: type[StoredT], path: Path) -> StoredT:
    try:
        content = json.loads(text)
        check_format(path, content["format"], kind.model_fields["format"].default)
        return kind.model_validate(content)
    except (ValueError, KeyError, TypeError) as error:
        if isinstance(error, ValidationError):
            problems = error.errors()
            if all(problem["type"] in ("extra_forbidden", "literal_error") for problem in problems):
                key = ".".join(map(str, problems[0]["loc"]))
                raise UserError(
                    f'{path}: this release does not know its "{key}"; upgrade ablations to read it'
                ) from None
        raise Damaged(f"{path} is damaged; restore it, or delete it and sweep again") from None


def read_if_valid(path: Path, kind: type[StoredT]) -> StoredT | None:
    """Return None for a file that is missing or damaged, and warn of a damaged one."""
    try:
        return read_json(path, kind)
    except FileNotFoundError:
        return None
    except Damaged:
        log.warning("%s is damaged and is left out; its sweep will write it again", path)
        return None


def read_folder(folder: Path, kind: type[StoredT]) -> list[StoredT]:
    paths = sorted(folder.glob("[!.]*.json"))
    return [item for path in paths if (item := read_if_valid(path, kind))]


def write_arrays(path: Path, item: Stored, arrays: dict[str, Any]) -> None:
    """Write the per-sentence arrays of `item`, under the same format version."""
    with atomic_write(path) as file:
        np.savez_compressed(file, format=item.format, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file) as arrays:
        return dict(arrays)
