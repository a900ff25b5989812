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
    from ablations.config.yaml_files import SHIPPED, SUFFIXES
    from ablations.store.files import write_text

    for original in sorted([*SHIPPED.glob("configs/*.yaml"), *SHIPPED.glob("sweeps/*.yaml")]):
        copy, text = folder / original.relative_to(SHIPPED), original.read_text(encoding="utf-8")
        # A new a.yaml would be found before the user's a.yml.
        names = (copy.with_suffix(suffix) for suffix in SUFFIXES)
        if own := next((name for name in names if name.exists() or name.is_symlink()), None):
            is_same = own.is_file() and own.read_bytes() == text.encode()
            print(f"{own}: {'already there' if is_same else 'differs, and is left alone'}")
        else:
            write_text(copy, text)
            print(f"{copy}: written")
