"""Options that several commands share."""

from typing import Annotated, Literal

from typer import Option

CONFIG_HELP = "A config's name or path. Default: quick, or toy if Multi30k cannot be had."
STUDY_HELP = "The folder under results/. Default: the config's name."

Config = Annotated[str | None, Option(metavar="NAME", help=CONFIG_HELP)]
Study = Annotated[str | None, Option(metavar="NAME", help=STUDY_HELP)]
Accelerator = Annotated[Literal["auto", "cpu", "cuda", "gpu"], Option(help="Where to train.")]
Retry = Annotated[bool, Option("--retry", help="Also try diverged runs again.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
