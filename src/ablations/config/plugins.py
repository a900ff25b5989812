"""Finding a user's class or function, `module:name`, installed or in the working folder."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ablations.config.schema import PluggableSection
from ablations.errors import UserError, suggest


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
        wanted = "a class" if base is object else f"a subclass of {package}'s {base.__name__}"
        raise refusal(reference, f"it must be {wanted}", setting)
    return kind


def build(section: PluggableSection, key: str, base: type, *arguments: Any, **named: Any) -> Any:
    """Build the plug-in that a dotted key names, with the free keys that its constructor names."""
    reference, setting = section.plugins[key.partition(".")[2]], f'"{key}"'
    kind = load_subclass(reference, setting, base)
    extra = {name: value for name, value in section.extra.root.items() if name in free_keys(kind)}
    try:
        return kind(*arguments, **named, **extra)
    except Exception as error:
        given = ["config" if base.__name__ != "Optimizer" else "parameters", *named, *extra]
        usage = f"it is built as {kind.__name__}({', '.join(given)})"
        raise refusal(
            reference, f"it raised {explain(error, reference)}; {usage}", setting
        ) from error


def free_keys(kind: Any) -> list[str]:
    """Return the names that a plug-in's constructor takes, beyond what it is always given."""
    parameters = list(inspect.signature(kind).parameters.values())[1:]
    by_name = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return [each.name for each in parameters if each.kind in by_name and each.name != "lr"]


def refusal(reference: str, problem: str, setting: str) -> UserError:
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
