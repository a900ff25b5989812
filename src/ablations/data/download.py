"""Getting a corpus's file from the cache, the mirror or upstream, checked against its checksum."""

import os
import shutil
from pathlib import Path

import pooch

from ablations.errors import UserError
from ablations.files import cache_folder

_CONNECT_SECONDS, _READ_SECONDS = 3, 10


class DataUnavailable(UserError):
    """A corpus cannot be had here and now."""


def fetch(corpus: str, name: str, sha256: str, upstream: str) -> Path:
    """The cached file. Nothing enters the cache unless its checksum is right."""
    folder = cache_folder() / "downloads" / corpus
    if (folder / name).exists() and pooch.file_hash(str(folder / name)) == sha256:
        return folder / name
    pooch.get_logger().setLevel("WARNING")
    mirror = os.environ.get("ABLATIONS_MIRROR", "").rstrip("/")
    offline = os.environ.get("ABLATIONS_OFFLINE", "") not in ("", "0")
    sources = [f"{mirror}/{corpus}/{name}"] if mirror else []
    problems = []
    for source in [*sources, f"{upstream}/{name}"]:
        remote = source.startswith(("http://", "https://"))
        if remote and offline:
            problems.append(f"{source}: not tried, as ABLATIONS_OFFLINE is set")
            continue
        get = pooch.HTTPDownloader(timeout=(_CONNECT_SECONDS, _READ_SECONDS)) if remote else _copy
        try:
            return Path(pooch.retrieve(source, sha256, name, folder, downloader=get))
        except OSError as error:  # the errors of `requests` are among these
            problems.append(f"{source}: {_cause(error)}")
        except ValueError:
            problems.append(f"{source}: wrong checksum")
    raise DataUnavailable(
        f"cannot get {corpus}/{name}\n"
        + "".join(f"  {problem}\n" for problem in problems)
        + f"Connect to the internet, or copy the corpus's files from {upstream}/ into a folder "
        f"named {corpus} and set ABLATIONS_MIRROR to the folder above it."
    )


def _copy(source: str, destination: str, _: object) -> None:
    shutil.copyfile(Path(source.removeprefix("file://")).expanduser(), destination)


def _cause(error: OSError) -> str:
    response = getattr(error, "response", None)
    if response is not None:
        return f"HTTP {response.status_code}"
    return error.strerror if isinstance(error.strerror, str) else "no connection"
