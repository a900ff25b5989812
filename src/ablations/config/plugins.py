"""Finding a user's class or function, `module:name`, installed or in the working folder."""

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

LAYER_SETTING = '"model.encoder_layer"'


def load(reference: str, setting: str) -> Any:
    """Import what the key or option `setting` names."""
    module_name, _, name = reference.partition(":")
    try:
        with working_folder_on_path():
            module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module_name}.".startswith(f"{missing}."):
            file = f"{module_name.replace('.', '/')}.py"
            problem = f'there is no module "{module_name}"; install it, or run where {file} is'
            raise refusal(reference, problem, setting) from None
        problem = f"importing it raised {explain(error, reference)}; fix that"
        raise refusal(reference, problem, setting) from None
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if callable(value)]
        advice = suggest(name, defined) if defined else "define it there"
        where = getattr(module, "__file__", None) or module_name
        raise refusal(reference, f'{where} has no "{name}"; {advice}', setting)
    return getattr(module, name)


def load_subclass(reference: str, setting: str, base: type) -> Any:
    kind = load(reference, setting)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        package = base.__module__.partition(".")[0]
        raise refusal(reference, f"it must be a subclass of {package}'s {base.__name__}", setting)
    return kind


def source_digest(reference: str) -> str | None:
    """Return a hash of the module's file without running it, or None if it is not here."""
    try:
        with working_folder_on_path():
            spec = find_spec(reference.partition(":")[0])
        source = Path(spec.origin or "").read_bytes() if spec else None
    except Exception:  # finding a module runs the packages above it
        return None
    if source is None:
        return None
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]


def refusal(reference: str, problem: str, setting: str = LAYER_SETTING) -> UserError:
    return UserError(f'{setting} cannot be "{reference}": {problem}')


def explain(error: BaseException, reference: str) -> str:
    """Return an error in one line, with the last place in the user's package that it passed."""
    package = reference.partition(":")[0].partition(".")[0]
    places = [
        f" at {Path(frame.f_code.co_filename).name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] == package
    ]
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}{''.join(places[-1:])} ({first_line})"


@contextmanager
def working_folder_on_path() -> Iterator[None]:
    """Add it last, and for a moment, so that a user's own random.py, say, shadows nothing."""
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
