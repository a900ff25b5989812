"""The command that measures Table 1."""

import sys
from typing import Annotated

import typer
from typer import Option

from ablations.launch.options import AcceleratorName

app = typer.Typer()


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
    import tempfile

    from ablations.errors import UserError
    from ablations.reports import table1
    from ablations.store import measurements

    folder = table1.folder_of(study)
    if memory is not None and not 0.01 <= memory <= 1e6:
        raise UserError(f"--memory cannot be {memory:g}; give gigabytes, from 0.01 up")

    from ablations.cli import output
    from ablations.complexity.measuring import Sizes, measure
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
