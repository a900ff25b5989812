"""The values of the keys that name files.

Such a value has two forms. As written it holds paths. Once a study is planned it is *pinned*: it
holds a digest of what the files contain, and nothing of where they are.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeGuard

from pydantic import TypeAdapter

Parts = tuple[tuple[str, ...], ...]
"""A set's files come in parts. Each is one file of pairs, or aligned files, source first."""

SPLITS = ("train", "dev", "test")
FILE_KEYS = (*SPLITS, "subwords")
READING_KEYS = ("columns", "header", "delimiter", "quoted", "encoding", "check")
"""These keys say how files become pairs. The pairs are what counts, so pinning resets them."""

PIN = "sha256:"
_FILE_OF_PAIRS = r".*\.(tsv|csv|jsonl?|ndjson|parquet|tmx|xlf|xliff|xlsx|zip)(\.(gz|bz2|xz|zst))?"


def names_pairs(name: object) -> bool:
    """Return whether a file's suffix is that of a format which holds both sides."""
    return bool(re.fullmatch(_FILE_OF_PAIRS, str(name), re.IGNORECASE))


def is_pinned(value: object) -> TypeGuard[str]:
    """Return whether it is a digest. A SentencePiece model's ends in its number of pieces."""
    return isinstance(value, str) and bool(re.fullmatch(PIN + r"[0-9a-f]{16}(-\d{1,9})?", value))


def anchored(value: Any, folder: Path) -> Any:
    """Return the value of a key that names files, with relative paths starting from `folder`."""
    if isinstance(value, list | tuple):
        return [anchored(item, folder) for item in value]
    if isinstance(value, str) and value.strip() and not is_pinned(value) and _truth(value) is None:
        return str(folder / os.path.expanduser(value))  # noqa: PTH111
    return value


def _truth(value: Any) -> bool | None:
    with suppress(ValueError):
        return TypeAdapter(bool).validate_python(value)
    return None


def _path(value: Any) -> str:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("Input should be a path, or for a corpus a list such as [a.en, a.de]")
    return str(Path(os.path.expanduser(value)).absolute())  # noqa: PTH111


def validate_file(value: Any) -> str | None:
    return value if value is None or is_pinned(value) else _path(value)


def validate_parts(value: Any) -> Parts | str | None:
    if value is None or is_pinned(value):
        return value
    items = value if isinstance(value, list | tuple) else [value]
    is_flat = not any(isinstance(item, list | tuple) for item in items)
    if is_flat and len(items) == 2 and not all(map(names_pairs, items)):
        items = [items]
    parts = [item if isinstance(item, list | tuple) else [item] for item in items]
    if not parts or not all(parts):
        raise ValueError("Input should be a file of pairs, aligned files, or a list of those")
    return tuple(tuple(map(_path, part)) for part in parts)


def validate_test(value: Any) -> Parts | str | bool:
    truth = _truth(value)
    return validate_parts(value) or False if truth is None else truth
