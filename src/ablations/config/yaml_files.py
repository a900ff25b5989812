"""Finding and reading YAML 1.2 files, where `1e-4` is a number and `no` is text."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import RoundTripConstructor, SafeConstructor
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import ScalarNode

from ablations.config.text import decode_lines
from ablations.errors import UserError, suggest

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 256 * 1024, 32, 200_000

_PACKAGE = Path(__file__).parents[1]
# A wheel carries copies of configs/ and sweeps/; a checkout has the originals at its root.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
SUFFIXES = (".yaml", ".yml")

GROUPS = {
    "heads": "A",
    "d_k": "B",
    "layers": "C",
    "d_model": "C",
    "d_ff": "C",
    "dropout": "D",
    "label_smoothing": "D",
    "positions": "E",
    "big": "big",
}
"""These shipped sweeps make the paper's Table 3, in its order and with its groups."""

SWEEPS = (*GROUPS, "window", "layer_types")
"""Our table has two more sweeps, whose rows follow the paper's."""

BUNDLES = {"table3": [*GROUPS], "all": [*SWEEPS]}
"""Each of these names stands for several sweeps."""

# The parser would end a line at each of these, so private-use characters stand in for them.
_BREAKS, _STAND_INS = "\r\x85\u2028\u2029", "\U0010fff0\U0010fff1\U0010fff2\U0010fff3"
_HASH = "\U0010fff4"  # it stands for a # that begins no comment
_HIDE, _RESTORE = (
    str.maketrans(_BREAKS, _STAND_INS),
    str.maketrans(_STAND_INS + _HASH, f"{_BREAKS}#"),
)
# Text that is copied from a web page has no-break spaces. Only within a value can one be meant.
_ODD = r"[\xa0\u2000-\u200a\u202f\u205f\u3000]"
_ODD_SPACE = re.compile(rf"(?<![^\s:,\[{{#-]){_ODD}|{_ODD}(?![^\s#,\]}}])")


class _OverLimit(Exception):
    """The line, and what is wrong there."""


class _Bounded(Composer):
    """Stops at nesting that would exhaust the stack, and at aliases that multiply."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._level = self._deepest = self._values = 0
        self._extents: dict[int, tuple[int, int]] = {}
        """This counts the values and levels in each finished node."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, values, deepest = self.parser.peek_event(), self._values, self._deepest
        line = event.start_mark.line + 1
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            # An alias inside its own anchor has no end.
            size, levels = self._extents.get(id(node), (MAX_VALUES, 0))
            self._count(line, size, self._level + levels)
            return node
        self._level = self._deepest = self._level + 1
        self._count(line, 1, self._level)
        node = super().compose_node(parent, index)
        self._level -= 1
        self._extents[id(node)] = self._values - values, self._deepest - self._level
        self._deepest = max(self._deepest, deepest)
        if isinstance(node, ScalarNode):
            node.value = node.value.translate(_RESTORE)
        return node

    def _count(self, line: int, values: int, level: int) -> None:
        self._values, self._deepest = self._values + values, max(self._deepest, level)
        if level > MAX_DEPTH:
            raise _OverLimit(line, f"nesting is over the limit of {MAX_DEPTH} levels; flatten it")
        if self._values > MAX_VALUES:
            problem = f"its aliases expand to over the limit of {MAX_VALUES:,} values; use fewer"
            raise _OverLimit(line, problem)


class _PlainScalars(RoundTripConstructor):
    """Keeps the line numbers of mappings, but builds Python's own numbers and booleans."""


for _tag in ("int", "float", "bool"):
    _PlainScalars.add_constructor(
        f"tag:yaml.org,2002:{_tag}", getattr(SafeConstructor, f"construct_yaml_{_tag}")
    )


def find_yaml(
    name: str | Path, kind: str, *, near: Path | None = None, aliases: Iterable[str] = ()
) -> Path:
    """Find a config or sweep by path, else by name in ./<kind>s, else among the shipped ones.

    `near` is the file that refers to it: paths start from there, and it never finds itself.
    """
    folders = [near.parent, *_folders(kind)] if near else _folders(kind)
    candidates = [(near.parent if near else Path()) / Path(name).expanduser()]
    candidates += [folder / f"{name}{suffix}" for folder in folders for suffix in SUFFIXES]
    for path in candidates:
        if path.is_file() and not (near and path.samefile(near)):
            return path
    advice = suggest(Path(name).stem, [*known_names(kind), *aliases])
    raise UserError(f'unknown {kind} "{name}"; {advice}')


def known_names(kind: str) -> list[str]:
    paths = (path for folder in _folders(kind) for path in sorted(folder.glob("*.*")))
    return list(dict.fromkeys(path.stem for path in paths if path.suffix in SUFFIXES))


def _folders(kind: str) -> list[Path]:
    return [Path(f"{kind}s"), SHIPPED / f"{kind}s"]


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse an argument's text, or a file's bytes. An error in a file names its line."""

    def place(line: int) -> str:
        return f"{source}:{line}" if isinstance(text, bytes) else source

    if len(text) > MAX_BYTES:
        raise UserError(
            f"{source} is over the limit of {MAX_BYTES // 1024} KiB for settings; "
            "check that it is the file you meant, or split it"
        )
    decoded = "\n".join([*decode_lines(text, source), ""]) if isinstance(text, bytes) else text
    yaml = YAML()
    yaml.Composer, yaml.Constructor = _Bounded, _PlainScalars
    try:
        return yaml.load(_ODD_SPACE.sub(" ", decoded).translate(_HIDE))
    except _OverLimit as error:
        raise UserError(f"{place(error.args[0])}: {error.args[1]}") from None
    except (YAMLError, ValueError, TypeError, KeyError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        raise UserError(
            f"{place(mark.line + 1) if mark else source}: not valid YAML ({problem}); "
            "check the indentation (spaces, no tabs) and brackets"
        ) from None


def parse_argument(text: str, source: str) -> Any:
    """Parse the value of a `key=value` argument, which has no comments."""
    return parse_yaml(text.replace("#", _HASH), source)


def read_mapping(path: Path) -> Mapping[Any, Any]:
    with path.open("rb") as file:
        content = parse_yaml(file.read(MAX_BYTES + 1), str(path))
    if not isinstance(content, Mapping):
        found = "nothing" if content is None else json.dumps(content, default=str)[:60]
        raise UserError(f"{path}:1: expected lines of `key: value`, but found {found}")
    return content


def place_of(source: str, mapping: Mapping[Any, Any], key: Any) -> str:
    """Return `source:line` for a key that was read from a file, and otherwise `source`."""
    if isinstance(mapping, CommentedMap):
        line = (mapping.lc.data or {}).get(key, [mapping.lc.line])[0]
        return f"{source}:{line + 1}"
    return source
