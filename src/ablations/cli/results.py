"""The commands that show what finished runs found, and the one that measures Table 1.

Each imports its work once it is chosen, so that `--help` waits for neither pandas nor torch.
"""

import logging
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ablations.cli.options import EveryStudy, Json, Margin, MetricName, OneStudy
from ablations.errors import UserError
from ablations.launch.options import AcceleratorName

app = typer.Typer()
log = logging.getLogger(__name__)

Split = Annotated[str, Option(metavar="SET", help="dev, test, or a set that `evaluate` scored.")]


@app.command()
def tables(
    study: EveryStudy = None,
    split: Split = "dev",
    metric: MetricName = "bleu",
    margin: Margin = None,
) -> None:
    """Rebuild the tables, plots and report from records alone."""
    from ablations.cli import output
    from ablations.complexity.tabulate import folders
    from ablations.reports.metric_choice import choose_metric
    from ablations.reports.rescoring import MissingTranslations
    from ablations.reports.run_scores import studies_scored_on
    from ablations.store.records import RESULTS, Study

    chosen = choose_metric(metric, margin)
    measured = [f for f in folders() if split == "dev" and f.name in (study or [f.name])]
    without_study = [folder for folder in measured if not Study(folder.name).exists()]
    named = [name for name in dict.fromkeys(study or ()) if RESULTS / name not in without_study]
    studies = [each for name in named for each in studies_scored_on(Study.existing(name), split)]
    if not study and (any(RESULTS.glob("*/study.json")) or not without_study):
        studies = studies_scored_on(Study.existing(), split)
    for folder in without_study:
        output.show_table1(folder, most=1)
    left_out = {}
    for each in studies:
        try:
            output.show_all(each, split, chosen)
        except MissingTranslations as error:  # as the published studies do
            left_out[each.name] = error
    if left_out and len(left_out) == len(studies):
        raise next(iter(left_out.values()))
    for name, problem in left_out.items():
        log.warning("left out %s: %s", name, problem)


@app.command()
def table(
    study: Annotated[
        list[str] | None,
        Option(metavar="[HEADING=]NAME", help="Repeat it for studies side by side."),
    ] = None,
    sweep: Annotated[
        list[str] | None, Option(metavar="NAME", help="Whose rows to show. Default: all rows.")
    ] = None,
    metric: Annotated[
        list[str] | None, Option(metavar="NAME", help="Repeat it for several. Default: bleu.")
    ] = None,
    columns: Annotated[
        str,
        Option(
            metavar="A,B",
            help="From params, seeds, cost, speed, memory, score, delta, p, verdict, needs, the "
            "metrics and the config's keys.",
        ),
    ] = "params,score,delta",
    against: Annotated[
        str | None, Option(metavar="VARIANT", help="Judge every row against this one.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="VARIANT=NAME", help="Your name for a row.")
    ] = None,
    split: Split = "dev",
    margin: Margin = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Also write it: .tex, .md, .csv or .html.")
    ] = None,
) -> None:
    """Make the table for your paper: your rows, names, metrics and columns."""
    from ablations.cli.output import print_tables
    from ablations.reports import own_table, selection

    write = own_table.writer_for(output) if output else None
    studies = selection.studies_named(selection.read_headings(study or ()), sweep or ())
    made = own_table.own_table(studies, sweep, metric, columns, against, label, split, margin)
    print_tables([made])
    if write:
        write(made)
        print(f"Written to {output}", file=sys.stderr)


@app.command()
def compare(
    a: str,
    b: str,
    study: OneStudy = None,
    split: Split = "dev",
    metric: MetricName = "bleu",
    margin: Margin = None,
    sentences: Annotated[int, Option(min=0, help="How many to show.")] = 5,
    json: Json = False,
) -> None:
    """Test two variants against each other, and show where they differ most.

    A and B are named as in the table (base, heads=4), by a run's id, or as STUDY:VARIANT.
    """
    from ablations.cli import output
    from ablations.reports import comparison
    from ablations.reports.metric_choice import choose_metric

    chosen = choose_metric(metric, margin)
    pair = comparison.find_pair(a, b, study, split, chosen)
    table = comparison.comparison(*pair, split, chosen)
    differing = comparison.differing_sentences(*pair, split, sentences, chosen)
    if json:
        output.show_json(comparison.as_json(*pair, table) | {"sentences": differing})
        return
    output.print_tables([table])
    if sentences:
        output.show_sentences(differing, chosen.label, f"{pair[0].study.runs}/<id>/{split}.hyp")


@app.command()
def judge(
    file: Path,
    base: Annotated[str, Option(metavar="NAME", help="The variant to compare the others with.")],
    margin: Annotated[
        float | None,
        Option(metavar="SIZE", help="Differences within this are the same. Default: none are."),
    ] = None,
    lower_is_better: Annotated[bool, Option("--lower-is-better", help="As for a loss.")] = False,
    csv: Annotated[bool, Option("--csv", help="Print only CSV on stdout.")] = False,
) -> None:
    """Give verdicts on scores from any program.

    FILE is a CSV with the columns variant, seed and score, and item if scores are per example.
    """
    from ablations.cli import output
    from ablations.reports.scores import judge_file
    from ablations.reports.writers import to_csv

    table = judge_file(file, base, margin, lower_is_better=lower_is_better)
    if csv:
        print(to_csv(table.frame), end="")
    else:
        output.print_tables([table])


@app.command()
def complexity(
    study: Annotated[
        str | None, Option(metavar="NAME", help="The folder under results/. Default: complexity.")
    ] = None,
    accelerator: Annotated[AcceleratorName, Option(help="Where to take the timings.")] = "auto",
    longest: Annotated[
        int, Option(min=512, max=2**24, metavar="N", help="Timed lengths double from 256 to this.")
    ] = 4096,
    repeats: Annotated[int, Option(min=1, metavar="N", help="Timings of each size, at least.")] = 3,
    memory: Annotated[
        float | None,
        Option(metavar="GB", help="The most that a timing may take. Default: what is free."),
    ] = None,
) -> None:
    """Measure Table 1: operations, sequential steps, path lengths, time and memory."""
    from ablations.complexity.tabulate import folder_of
    from ablations.store import measurements

    folder = folder_of(study)
    if memory is not None and not 0.01 <= memory <= 1e6:
        raise UserError(f"--memory cannot be {memory:g}; give gigabytes, from 0.01 up")

    from ablations.cli import output
    from ablations.complexity.measure import Sizes, measure
    from ablations.training.hardware import Hardware, choose_device

    device = choose_device(accelerator)
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # better to learn now that it cannot be written
    found = measure(
        Sizes(longest=longest, repeats=repeats),
        device,
        Hardware(device, "fp32").name,
        None if memory is None else int(memory * 1e9),
        say=lambda doing: print(doing, file=sys.stderr),
    )
    measurements.save(folder, found)
    output.show_table1(folder)
