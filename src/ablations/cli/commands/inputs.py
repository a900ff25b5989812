"""Commands that get a study's files ready."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from ablations.cli.options import Config, Json

app = typer.Typer()


@app.command()
def data(
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE...]")] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Prepare a corpus, and describe it.

    Shows the pairs that are kept and dropped, their lengths, and dev sentences that also occur in
    training.
    """
    from ablations.cli import corpus

    corpus.describe(config, overrides or [], as_json=json)


@app.command()
def init(folder: Annotated[Path, Argument(help="Where to put them.")] = Path()) -> None:
    """Write editable copies of the shipped configs and sweeps. Files that exist are left alone."""
    from ablations.config.starter import copy_shipped

    remarks = {"written": "written", "same": "already there", "kept": "differs, and is left alone"}
    for path, outcome in copy_shipped(folder):
        print(f"{path}: {remarks[outcome]}")
