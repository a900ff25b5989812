"""Options that several commands share."""

from typing import Annotated

from typer import Option

from ablations.launch.options import AcceleratorName

CONFIG_HELP = "A config's name or path. Default: quick, or toy if Multi30k cannot be had."
STUDY_HELP = "The folder under results/. Default: the config's name."

Config = Annotated[str | None, Option(metavar="NAME", help=CONFIG_HELP)]
StudyName = Annotated[str | None, Option(metavar="NAME", help=STUDY_HELP)]
EveryStudy = Annotated[
    list[str] | None, Option(metavar="NAME", help="May be repeated. Default: every study.")
]
OneStudy = Annotated[str | None, Option(metavar="NAME", help="Default: the one that fits.")]
Accelerator = Annotated[AcceleratorName, Option(help="Where to train.")]
MetricName = Annotated[
    str, Option(metavar="NAME", help="What is judged: bleu, chrf, ter, ppl or module:function.")
]
Margin = Annotated[
    float | None,
    Option(metavar="SIZE", help="Differences within this are the same. Default: 0.5 BLEU."),
]
Retry = Annotated[bool, Option("--retry", help="Also try diverged runs again.")]
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
