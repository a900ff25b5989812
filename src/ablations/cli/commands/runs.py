"""Commands that train runs, and keep track of them."""

from typing import Annotated

import typer
from typer import Argument, Option

from ablations.cli.options import CONFIG_HELP, STUDY_HELP, Accelerator, Config, Json, Retry, Study

app = typer.Typer()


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
    config: Annotated[str | None, Option(envvar="ABLATIONS_CONFIG", help=CONFIG_HELP)] = None,
    study: Annotated[str | None, Option(envvar="ABLATIONS_STUDY", help=STUDY_HELP)] = None,
) -> None:
    """Train one point of a sweep, as a W&B agent passes it."""
    from ablations.cli import training

    training.train(training.parse_point(point), config, study, training.Options(), as_json=False)
