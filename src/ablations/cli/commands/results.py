"""Commands that show what finished runs found."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ablations.cli.options import EveryStudy, Json
from ablations.launch.options import AcceleratorName

app = typer.Typer()

OneStudy = Annotated[str | None, Option(metavar="NAME", help="Default: the one that fits.")]
Split = Annotated[str, Option(metavar="SET", help="dev, test, or a set that `evaluate` scored.")]
Margin = Annotated[float, Option(metavar="BLEU", help="Differences within this are the same.")]
Device = Annotated[AcceleratorName, Option(help="Where to translate.")]


@app.command()
def tables(study: EveryStudy = None, split: Split = "dev", margin: Margin = 0.5) -> None:
    """Rebuild the tables, plots and report from records alone."""
    from ablations.cli import output

    output.rebuild(study, split, margin)


@app.command()
def compare(
    a: str,
    b: str,
    study: OneStudy = None,
    split: Split = "dev",
    margin: Margin = 0.5,
    sentences: Annotated[int, Option(min=0, help="How many to show.")] = 5,
    json: Json = False,
) -> None:
    """Test two variants against each other, and show where they differ most.

    A and B are named as in the table (base, heads=4), by a run's id, or as STUDY:VARIANT.
    """
    from ablations.cli import comparing

    comparing.compare([a, b], study, split, margin, sentences, as_json=json)


@app.command()
def evaluate(
    arguments: Annotated[list[str], Argument(metavar="FILE [FILE] [KEY=VALUE...]")],
    study: OneStudy = None,
    name: Annotated[str | None, Option(help="The set's name. Default: the file's.")] = None,
    variant: Annotated[
        list[str] | None, Option(help="Score only this one; may be repeated. Default: all.")
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also copy the translations here.")
    ] = None,
    accelerator: Device = "auto",
) -> None:
    """Score finished runs on another test set, and export the translations.

    The set is two aligned files, or one file of pairs. KEY=VALUE says how to read them, as in
    data.encoding=cp1252.
    """
    from ablations.cli import translating

    translating.evaluate(arguments, study, name, variant or [], output, accelerator)


@app.command()
def translate(
    run: str,
    study: OneStudy = None,
    attention: Annotated[
        bool, Option("--attention", help="Also draw each sentence's attention maps, by head.")
    ] = False,
    output: Annotated[Path, Option(metavar="FOLDER", help="Where the maps go.")] = Path(
        "runs/attention"
    ),
    accelerator: Device = "auto",
) -> None:
    """Translate stdin, a sentence a line.

    RUN is a run's id, or a variant as in the table: base, heads=4, "heads=4 seed=2".
    """
    from ablations.cli import translating

    translating.translate(run, study, accelerator, output if attention else None)


@app.command()
def dashboard(
    study: EveryStudy = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Default: 8080, or any that is free.")
    ] = None,
    storage: Annotated[
        str | None, Option(metavar="URL", help="An Optuna storage, in place of the journals.")
    ] = None,
) -> None:
    """Serve the report and Optuna's dashboard on loopback, and point to W&B."""
    from ablations.cli import dashboards

    dashboards.serve(study, port, storage)
