"""The command that measures Table 1."""

import typer

app = typer.Typer()
