"""The entry point: it gathers the commands, and turns errors into one message."""

import logging
import signal
import sys
from typing import Annotated

import typer

from ablations.cli import data, results, runs, translating
from ablations.errors import RunFailed, UserError

app = typer.Typer(
    help="Which parts of the Transformer matter, and how sure are we?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (runs, results, translating, data):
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
    logging.getLogger("ablations").addHandler(_Warnings())
    for number in (signal.SIGINT, signal.SIGTERM):  # after `&`, the first would be ignored
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="ablations")
    except UserError as error:
        _stop(str(error), 2)
    except RunFailed as error:
        _stop(str(error), 1)
    except OSError as error:
        if error.filename is None:
            raise
        _stop(f"{error.filename}: {error.strerror}; fix that and run the command again", 1)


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
