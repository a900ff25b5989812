"""Errors that are the user's to fix: shown as one message, without a traceback."""

import shlex
import sys
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class UserError(Exception):
    """Bad input. The message names the place and the way out."""


class RunFailed(Exception):
    """Runs diverged or crashed. The message gives each one's cause and log."""


def closest(word: str, known: Iterable[str], likeness: float = 0.65) -> str | None:
    """Return the known word that `word` is likely to be a slip for, if there is one."""
    return next(iter(get_close_matches(word, sorted(known), n=1, cutoff=likeness)), None)


def suggest(word: str, known: Iterable[str]) -> str:
    """End a message about an unknown `word` with the closest known one, or with all of them."""
    options = sorted(known)
    close = closest(word, options)
    return f'did you mean "{close}"?' if close else f"choose from {', '.join(options)}"


def require(module: str, package: str, purpose: str) -> None:
    """Call this before importing a module that comes with an extra."""
    if find_spec(module) is None:
        command = shlex.join([sys.executable, "-m", "pip", "install", package])
        raise UserError(f"{purpose} needs the package {package}; install it with: {command}")
