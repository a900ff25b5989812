"""Finding a user's own layer, `module:Class`, among installed modules or in the working folder."""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ablations.errors import UserError, suggest


def load(reference: str) -> Any:
    module_name, _, name = reference.partition(":")
    try:
        with _working_folder_on_path():
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(f"{missing}."):
            file = f"{module_name.replace('.', '/')}.py"
            problem = f'there is no module "{module_name}"; install it, or run where {file} is'
            raise refusal(reference, problem) from None
        problem = f"importing it raised {explain(error, reference)}; mend that"
        raise refusal(reference, problem) from None
    if not hasattr(module, name):
        classes = [key for key, value in vars(module).items() if isinstance(value, type)]
        advice = suggest(name, classes) if classes else "define it there"
        where = getattr(module, "__file__", None) or module_name
        raise refusal(reference, f'{where} has no "{name}"; {advice}')
    return getattr(module, name)


def source_digest(reference: str) -> str | None:
    """A hash of the module's file, which is not run. None if there is no such file here."""
    try:
        with _working_folder_on_path():
            spec = find_spec(reference.partition(":")[0])
        source = Path(spec.origin or "").read_bytes() if spec else None
    except Exception:  # finding a module runs the packages above it
        return None
    if source is None:
        return None
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]


def refusal(reference: str, problem: str) -> UserError:
    return UserError(f'"model.encoder_layer" cannot be "{reference}": {problem}')


def explain(error: BaseException, reference: str) -> str:
    """An error in one line, with the last place in the user's own package that it came through."""
    package = reference.partition(":")[0].partition(".")[0]
    places = [
        f" at {Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}{''.join(places[-1:])} ({first_line})"


@contextmanager
def _working_folder_on_path() -> Iterator[None]:
    """Last, and only for a moment, so that a user's own random.py, say, shadows nothing."""
    folder = str(Path.cwd())
    added = folder not in sys.path
    if added:
        sys.path.append(folder)
    importlib.invalidate_caches()  # the file may be newer than this process
    try:
        yield
    finally:
        if added:
            sys.path.remove(folder)
