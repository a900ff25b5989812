"""The files that a user's own code consists of, and a hash that changes when that code does."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path
from typing import Any, NamedTuple

from ablations.config import plugins
from ablations.config.identity import Codes
from ablations.config.schema import Config
from ablations.errors import UserError

_NEVER_FORGOTTEN = {"ablations", "__main__", *sys.stdlib_module_names}
_VERSION = "version "
_imported: dict[str, tuple[dict[str, Path], str]] = {}
"""These are the files and the hash of each user's module when this process last imported it."""


class Code(NamedTuple):
    """One state of a plug-in's code."""

    identity: str | None
    """This goes into a run's id: the class's `version`, or else a hash of the code."""
    file: str | None
    """This hashes the module's bytes. It is all that the first release's records have."""

    @property
    def is_a_version(self) -> bool:
        return (self.identity or "").startswith(_VERSION)


def read_code(reference: str) -> Code | None:
    """Return the code's hashes without running it, or None if its source is not here."""
    module = reference.partition(":")[0]
    files = source_files(module)
    return Code(hash_of_code(files), _hash_of_file(files[module])) if files else None


def load_code(reference: str, key: str) -> Code:
    """Import the plug-in, and return what it is known by."""
    kind = load_current(reference, f'"{key}"')
    if reference.partition(":")[0].partition(".")[0] == "torch":  # as with the built-in parts
        return Code(f"{_VERSION}torch", None)
    version = getattr(kind, "__dict__", {}).get("version")  # an inherited one would hide edits
    if (code := read_code(reference)) is None:  # it is compiled, or has no file at all
        file = getattr(sys.modules[reference.partition(":")[0]], "__file__", None)
        code = Code(*[_hash_of_file(Path(file)) if file else "none"] * 2)
    return code if version is None else code._replace(identity=f"{_VERSION}{version}")


def check_code(config: Config, code: Codes) -> None:
    """Refuse to go on with other code than that which a run's id stands for."""
    for key, reference in config.plugins.items():
        if reference in code and load_code(reference, key).identity != code[reference]:
            raise UserError(
                f'the code of "{reference}" has changed since this run was planned; undo the '
                "edit, or repeat the sweep to train the new code"
            )


def load_current(reference: str, setting: str) -> Any:
    """Import from the files as they are now, which is the code that gets hashed.

    A notebook may have imported them before an edit, and bytecode outlives an edit within a second.
    """
    module = reference.partition(":")[0]
    files = source_files(module)
    before, state = _imported.get(module, ({}, "")), (files, hash_of_code(files))
    if before != state:
        for name, path in (before[0] | files).items():
            if not _is_installed(path) and name.partition(".")[0] not in _NEVER_FORGOTTEN:
                sys.modules.pop(name, None)
                with suppress(OSError):
                    Path(cache_from_source(str(path))).unlink()
        _imported[module] = state
    return plugins.load(reference, setting)


def source_files(module: str) -> dict[str, Path]:
    """Return the files of a module and of those beside it that it imports, without running any.

    Of an installed module's imports, only those within its own folder are followed.
    """
    package = module.partition(".")[0]
    if (root := _folder_holding(package)) is None:
        return {}
    files: dict[str, Path] = {}
    waiting = [module]
    is_folder = root.joinpath(*module.split(".")).is_dir()
    folder = module if is_folder else module.rpartition(".")[0] or module
    while waiting:
        name = waiting.pop()
        is_foreign = _is_installed(root) and not f"{name}.".startswith(f"{folder}.")
        if not name or name in files or is_foreign:
            continue
        stem = root.joinpath(*name.split("."))
        for path in (stem / "__init__.py", stem.with_suffix(".py")):
            if path.is_file():
                files[name] = path
                waiting += [name.rpartition(".")[0], *_imports(name, path)]
                break
    return files if module in files else {}


def _folder_holding(package: str) -> Path | None:
    with plugins.working_folder_on_path(), suppress(ValueError):
        # The second would answer with a module of this name that was imported from elsewhere.
        if spec := PathFinder.find_spec(package) or find_spec(package):
            places = [*(spec.submodule_search_locations or ()), spec.origin]
            return Path(places[0]).parent if places[0] else None
    return None


def _is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _imports(module: str, path: Path) -> Iterator[str]:
    """Yield each name that a file imports, anywhere in it, which may be a module's."""
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(_parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


@cache
def _parse(source: bytes) -> ast.Module:
    """Return the syntax tree, without its docstrings."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing the file will report it
        return ast.Module([], [])
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_docstring(line)]
    return tree


def _is_docstring(line: ast.AST) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def hash_of_code(files: dict[str, Path]) -> str:
    """Hash the files' code, comments, docstrings and layout aside."""
    code = [(name, ast.unparse(_parse(files[name].read_bytes()))) for name in sorted(files)]
    return hashlib.sha256(repr(code).encode()).hexdigest()[:12]


def _hash_of_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:12]
