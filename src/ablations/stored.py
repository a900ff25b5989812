"""Files that carry a format version, and are read whole or not at all."""

import json
import logging
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from ablations.errors import UserError
from ablations.files import replacing, write_text

log = logging.getLogger(__name__)


class Stored(BaseModel):
    """The default of `format` is the newest version of that kind of file."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    format: int = 1


S = TypeVar("S", bound=Stored)


class Damaged(UserError):
    """A stored file that cannot be read."""


def check_format(path: Path, found: int, newest: int) -> None:
    if found > newest:
        raise UserError(f"{path} was written by a later release; upgrade ablations to read it")


def write(path: Path, item: Stored) -> None:
    write_text(path, item.model_dump_json(indent=1) + "\n")


def read(path: Path, kind: type[S]) -> S:
    return parse(path.read_bytes(), kind, path)


def parse(text: bytes, kind: type[S], path: Path) -> S:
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


def write_arrays(path: Path, item: Stored, arrays: dict[str, Any]) -> None:
    """An item's per-sentence arrays, which share its format."""
    with replacing(path) as file:
        np.savez_compressed(file, format=item.format, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file, np.load(file) as arrays:
        return dict(arrays)


def read_if_sound(path: Path, kind: type[S]) -> S | None:
    try:
        return read(path, kind)
    except FileNotFoundError:
        return None
    except Damaged:
        log.warning("%s is damaged and is left out; its sweep will write it again", path)
        return None


def read_folder(folder: Path, kind: type[S]) -> list[S]:
    paths = sorted(folder.glob("[!.]*.json"))
    return [item for path in paths if (item := read_if_sound(path, kind))]
