"""The entry point: it gathers the commands, and turns errors into one message."""

import errno
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from ablations.cli import data, results, runs, studies, translating
from ablations.errors import RunFailed, UserError
from ablations.launch.openmp import limit_spinning

app = typer.Typer(
    help="Which parts of the Transformer matter, and how sure are we?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (runs, studies, results, translating, data):
    app.add_typer(commands.app)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ablations {version('ablations')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    limit_spinning()
    logging.getLogger("ablations").addHandler(_Warnings())
    for number in (signal.SIGINT, signal.SIGTERM):  # after `&`, the first would be ignored
        signal.signal(number, signal.default_int_handler)
    if sys.stdout:  # like every file that is written; a table has ± and Δ, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            app(prog_name="ablations")
        finally:
            print(end="", flush=True)  # a full disk may show only now
    except UserError as error:
        _stop(str(error), 2)
    except RunFailed as error:
        _stop(str(error), 1)
    except OSError as error:
        if error.filename is None:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it ends
        name = error.filename or "writing the output"
        _stop(f"{name}: {error.strerror}; fix that and run the command again", 1)


def _stop(message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)


class _Warnings(logging.Handler):
    """Says each thing once, however often a file is read."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            print(f"warning: {message}", file=sys.stderr)
