"""Getting a corpus's file from the cache, the mirror or upstream, checked against its checksum."""

import hashlib
import os
import shutil
import time
from pathlib import Path

from ablations.data.progress import exclusive, showing
from ablations.errors import UserError
from ablations.store.files import cache_folder

_CONNECT_SECONDS, _READ_SECONDS = 3, 10
_PAUSES = (0.25, 1, 3)
"""Retries wait this many seconds. One that gets further than any before starts the count anew."""


class DataUnavailable(UserError):
    """A corpus cannot be had here and now."""


class _Failed(Exception):
    def __init__(self, cause: str, *, may_pass: bool = False) -> None:
        super().__init__(cause)
        self.may_pass = may_pass


def fetch(corpus: str, name: str, checksum: str, upstream: str) -> Path:
    """Return the cached file. Nothing gets its name unless its SHA-256 or MD5 is right."""
    path = cache_folder() / "downloads" / corpus / name
    if _matches(path, checksum):
        return path
    problems = [f"{path}: wrong checksum"] if path.exists() else []
    mirror = os.environ.get("ABLATIONS_MIRROR", "").rstrip("/")
    sources = [f"{mirror}/{corpus}/{name}"] if mirror else []
    with exclusive(path, f"downloading {name}"):
        if _matches(path, checksum):
            return path
        for source in [*sources, f"{upstream}/{name}"]:
            try:
                get = _download if source.startswith(("http://", "https://")) else _copy
                return get(source, path, checksum).replace(path)
            except _Failed as failure:
                problems.append(f"{source}: {failure}")
        Path(f"{path}.lock").unlink(missing_ok=True)  # a failure leaves nothing in the cache
    raise DataUnavailable(
        f"cannot get {corpus}/{name}\n"
        + "".join(f"  {problem}\n" for problem in problems)
        + f"Connect to the internet, or copy the corpus's files from {upstream}/ into a folder "
        f"named {corpus} and set ABLATIONS_MIRROR to the folder above it, or into {path.parent}."
    )


def _matches(path: Path, checksum: str) -> bool:
    if not path.is_file():
        return False
    kind = hashlib.new("md5" if len(checksum) == 32 else "sha256", usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: kind).hexdigest() == checksum


def _copy(source: str, path: Path, checksum: str) -> Path:
    original, copy = Path(source.removeprefix("file://")).expanduser(), Path(f"{path}.copy")
    try:
        shutil.copyfile(original, copy)
        cause = None if _matches(copy, checksum) else "wrong checksum"
    except OSError as error:
        cause = error.strerror or str(error)
    if cause:
        copy.unlink(missing_ok=True)
        raise _Failed(cause)
    return copy


def _download(url: str, path: Path, checksum: str) -> Path:
    """What arrived before a connection broke is kept, also for the next command."""
    if os.environ.get("ABLATIONS_OFFLINE", "") not in ("", "0"):
        raise _Failed("not tried, as ABLATIONS_OFFLINE is set")
    partial, pauses = Path(f"{path}.partial"), iter(_PAUSES)
    furthest, may_start_over = _size(partial), True
    while True:
        resumed = _size(partial) > 0
        try:
            _continue(url, partial)
        except _Failed as failure:
            if _size(partial) > furthest:
                furthest, pauses = _size(partial), iter(_PAUSES)
            if not failure.may_pass or (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)
            continue
        if _matches(partial, checksum):
            return partial
        partial.unlink(missing_ok=True)
        if not (resumed and may_start_over):
            raise _Failed("wrong checksum")
        furthest, may_start_over = 0, False  # the part that was kept may have been at fault


def _continue(url: str, partial: Path) -> None:
    """Request the rest of the file, once."""
    import requests
    import urllib3

    done, answered = _size(partial), False
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    timeout = _CONNECT_SECONDS, _READ_SECONDS
    try:
        with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
            answered, status = True, response.status_code
            if status == 416:  # there is no rest
                return
            if status not in (200, 206):
                raise _Failed(f"HTTP {status}", may_pass=status >= 500 or status in (408, 429))
            done = done if status == 206 else 0
            length = response.headers.get("Content-Length", "")
            total = done + int(length) if length.isdigit() else None
            with (
                partial.open("ab" if done else "wb") as file,
                showing(f"Downloading {partial.stem}", total, in_bytes=True) as update,
            ):
                # The raw bytes: some servers label a .gz file as compressed for transport.
                for block in response.raw.stream(2**16, decode_content=False):
                    update(done := done + file.write(block))
            if total and done < total:
                raise _Failed("cut off", may_pass=True)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        # A machine with no network should hear so at once.
        reached = answered or done > 0 or "Connection aborted" in str(error)
        raise _Failed("cut off" if answered else "no connection", may_pass=reached) from None


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
