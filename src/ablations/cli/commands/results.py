"""Commands that show what finished runs found."""

from typing import Annotated, Literal

import typer
from typer import Option

app = typer.Typer()


@app.command()
def tables(
    study: Annotated[str | None, Option(metavar="NAME", help="Default: every study.")] = None,
    split: Annotated[Literal["dev", "test"], Option(help="The set that was scored.")] = "dev",
) -> None:
    """Rebuild the tables from records alone."""
    from ablations.cli import output

    output.rebuild_tables(study, split)
