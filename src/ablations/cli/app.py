"""The commands and their options. The work is imported only once one is chosen."""

import logging
import signal
import sys
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from ablations.errors import RunFailed, UserError

app = typer.Typer(
    help="Which parts of the Transformer matter, and how sure are we?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_CONFIG_HELP = "A config's name or path. Default: quick, or toy if Multi30k cannot be had."
_STUDY_HELP = "The folder under results/. Default: the config's name."

Config = Annotated[str | None, Option(metavar="NAME", help=_CONFIG_HELP)]
Study = Annotated[str | None, Option(metavar="NAME", help=_STUDY_HELP)]
Accelerator = Annotated[Literal["auto", "cpu", "cuda", "gpu"], Option(help="Where to train.")]
Retry = Annotated[bool, Option("--retry", help="Also try diverged runs again.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]


@app.command()
def sweep(
    arguments: Annotated[list[str], Argument(metavar="SWEEP... [KEY=VALUE...]")],
    config: Config = None,
    study: Study = None,
    seeds: Annotated[int | None, Option(min=1, help="Run seeds 1 to N. Default: 3.")] = None,
    jobs: Annotated[int | None, Option(min=1, help="Runs at once. Default: what fits.")] = None,
    accelerator: Accelerator = "auto",
    retry: Retry = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs; train nothing.")] = False,
    json: Json = False,
) -> None:
    """Train what is missing, then print and write the table.

    A SWEEP is a name or a path; table3 is every sweep behind the paper's table, and all adds
    window. KEY=VALUE changes the base, which makes a study of its own.
    """
    from ablations.cli import training

    options = training.Options(jobs, accelerator, retry)
    training.sweep(arguments, config, study, seeds, options, dry_run=dry_run, as_json=json)


@app.command()
def train(
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE...]")] = None,
    config: Config = None,
    study: Study = None,
    accelerator: Accelerator = "auto",
    retry: Retry = False,
    json: Json = False,
) -> None:
    """Train one run, as a variant in the config's study."""
    from ablations.cli import training

    options = training.Options(accelerator=accelerator, retry=retry)
    training.train(training.parse_overrides(overrides or []), config, study, options, as_json=json)


@app.command()
def trial(
    point: Annotated[str, Argument(metavar="JSON")],
    config: Annotated[str | None, Option(envvar="ABLATIONS_CONFIG", help=_CONFIG_HELP)] = None,
    study: Annotated[str | None, Option(envvar="ABLATIONS_STUDY", help=_STUDY_HELP)] = None,
) -> None:
    """Train one point of a sweep, as a W&B agent passes it."""
    from ablations.cli import training

    training.train(training.parse_point(point), config, study, training.Options(), as_json=False)


@app.command()
def tables(
    study: Annotated[str | None, Option(metavar="NAME", help="Default: every study.")] = None,
    split: Annotated[Literal["dev", "test"], Option(help="The set that was scored.")] = "dev",
) -> None:
    """Rebuild the tables from records alone."""
    from ablations.cli import output

    output.rebuild_tables(study, split)


def main() -> None:
    logging.getLogger("ablations").addHandler(_Warnings())
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="ablations")
    except UserError as error:
        _stop(str(error), 2)
    except RunFailed as error:
        _stop(str(error), 1)
    except OSError as error:
        if error.filename is None:
            raise
        _stop(f"{error.filename}: {error.strerror}; mend that and run the command again", 1)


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
