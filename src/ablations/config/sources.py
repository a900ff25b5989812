"""The files that a user's own code consists of, and a hash that changes when that code does."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source, find_spec, resolve_name
from pathlib import Path

from ablations.config.plugins import working_folder_on_path

_NEVER_FORGOTTEN = {"ablations", "__main__", *sys.stdlib_module_names}


def source_files(module: str) -> dict[str, Path]:
    """Return the files of a module and of those beside it that it imports, without running any.

    Of an installed package's imports, only those within the package are followed.
    """
    package = module.partition(".")[0]
    if (root := _folder_holding(package)) is None:
        return {}
    files: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        is_foreign = _is_installed(root) and name.partition(".")[0] != package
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
    with working_folder_on_path(), suppress(ValueError):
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
    for node in ast.walk(_parse(path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                source = resolve_name("." * node.level + (node.module or ""), package)
                yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # importing the file will report it
        return ast.Module([], [])


def hash_of_code(files: dict[str, Path]) -> str:
    """Hash the files' code, comments and layout aside."""
    code = [(name, ast.unparse(_parse(files[name]))) for name in sorted(files)]
    return hashlib.sha256(repr(code).encode()).hexdigest()[:12]


def forget_imports(files: dict[str, Path]) -> None:
    """Make the next import run the files as they are now, which is the code that gets hashed.

    A notebook may have imported them before an edit, and bytecode outlives an edit within a second.
    """
    for name, path in files.items():
        if not _is_installed(path) and name.partition(".")[0] not in _NEVER_FORGOTTEN:
            sys.modules.pop(name, None)
            with suppress(OSError):
                Path(cache_from_source(str(path))).unlink()
