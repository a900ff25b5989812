"""The commands that show what finished runs found, and the one that measures Table 1.

Each imports its work once it is chosen, so that `--help` waits for neither pandas nor torch.
"""

import sys
import tempfile
import threading
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

from ablations.cli.options import EveryStudy, Json, OneStudy
from ablations.errors import UserError
from ablations.launch.options import AcceleratorName

app = typer.Typer()

Split = Annotated[str, Option(metavar="SET", help="dev, test, or a set that `evaluate` scored.")]
Margin = Annotated[float, Option(metavar="BLEU", help="Differences within this are the same.")]


@app.command()
def tables(study: EveryStudy = None, split: Split = "dev", margin: Margin = 0.5) -> None:
    """Rebuild the tables, plots and report from records alone."""
    from ablations.cli import output
    from ablations.complexity.tabulate import folders
    from ablations.reports.results import check_margin
    from ablations.reports.variants import studies_scored_on
    from ablations.store.records import RESULTS, Study

    check_margin(margin)
    measured = [folder for folder in folders() if split == "dev" and study in (None, folder.name)]
    without_study = [folder for folder in measured if not Study(folder.name).exists()]
    for folder in without_study:
        output.show_table1(folder, most=1)
    if without_study and (study or not any(RESULTS.glob("*/study.json"))):
        return
    for each in studies_scored_on(Study.existing(study), split):
        output.show_all(each, split, margin)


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
    from ablations.cli import output
    from ablations.reports import comparison

    pair = comparison.find_pair(a, b, study, split)
    table = comparison.comparison(*pair, split, margin)
    differing = comparison.differing_sentences(*pair, split, sentences)
    if json:
        output.show_json(comparison.as_json(*pair, table) | {"sentences": differing})
        return
    output.print_tables([table])
    if sentences:
        output.show_sentences(differing, f"{pair[0].study.runs}/<id>/{split}.hyp")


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
    from ablations.cli import output
    from ablations.complexity.tabulate import report_section
    from ablations.reports.dashboard import serving
    from ablations.store.records import Study
    from ablations.sweeps.dashboard import optuna_apps

    studies = Study.existing(study)
    with serving(studies, port, optuna_apps(studies, storage), report_section) as (address, links):
        print(f"Studies: {address}/")
        for name, addresses in links.items():
            print(f'"{name}"', *(f"  {what}: {url}" for what, url in addresses.items()), sep="\n")
        print("Ctrl-C stops the servers.", flush=True)
        for each in studies:
            output.mention_offline_runs(each)
        with suppress(KeyboardInterrupt):
            threading.Event().wait()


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
