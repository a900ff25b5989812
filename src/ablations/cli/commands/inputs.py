"""Commands that get a study's files ready."""

import typer

app = typer.Typer()
