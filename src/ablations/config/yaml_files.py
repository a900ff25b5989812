"""Finding and reading YAML 1.2 files, where `1e-4` is a number and `no` is text."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.constructor import RoundTripConstructor, SafeConstructor

from ablations.errors import UserError, suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel carries copies of configs/ and sweeps/; a checkout has the originals at its root.
_SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
_SUFFIXES = (".yaml", ".yml")


class _PlainScalars(RoundTripConstructor):
    """Keeps the line numbers of mappings, but builds Python's own numbers and booleans."""


for _tag in ("int", "float", "bool"):
    _PlainScalars.add_constructor(
        f"tag:yaml.org,2002:{_tag}", getattr(SafeConstructor, f"construct_yaml_{_tag}")
    )


def find_yaml(
    name: str | Path, kind: str, *, near: Path | None = None, aliases: Iterable[str] = ()
) -> Path:
    """A config or sweep (`kind`) by path, else by name in ./<kind>s, else among the shipped ones.

    `near` is the file that refers to it: paths start from there, and it never finds itself.
    """
    folders = [near.parent, *_folders(kind)] if near else _folders(kind)
    candidates = [(near.parent if near else Path()) / Path(name).expanduser()]
    candidates += [folder / f"{name}{suffix}" for folder in folders for suffix in _SUFFIXES]
    for path in candidates:
        if path.is_file() and not (near and path.samefile(near)):
            return path
    advice = suggest(Path(name).stem, [*known_names(kind), *aliases])
    raise UserError(f'unknown {kind} "{name}"; {advice}')


def known_names(kind: str) -> list[str]:
    paths = (path for folder in _folders(kind) for path in sorted(folder.glob("*.*")))
    return list(dict.fromkeys(path.stem for path in paths if path.suffix in _SUFFIXES))


def _folders(kind: str) -> list[Path]:
    return [Path(f"{kind}s"), _SHIPPED / f"{kind}s"]


def parse_yaml(text: str | bytes, source: str) -> Any:
    yaml = YAML()
    yaml.Constructor = _PlainScalars
    try:
        return yaml.load(text)
    except (YAMLError, ValueError, TypeError, KeyError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark and isinstance(text, bytes) else ""
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        advice = "check the indentation (spaces, no tabs) and brackets, and save it as UTF-8"
        raise UserError(f"{source}{line}: not valid YAML ({problem}); {advice}") from None


def read_mapping(path: Path) -> Mapping[Any, Any]:
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, Mapping):
        found = "nothing" if content is None else json.dumps(content, default=str)[:60]
        raise UserError(f"{path}:1: expected lines of `key: value`, but found {found}")
    return content


def place_of(source: str, mapping: Mapping[Any, Any], key: Any) -> str:
    """`source:line` for a key that was read from a file, otherwise `source`."""
    if isinstance(mapping, CommentedMap):
        line = (mapping.lc.data or {}).get(key, [mapping.lc.line])[0]
        return f"{source}:{line + 1}"
    return source
