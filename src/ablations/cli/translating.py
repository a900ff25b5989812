"""The commands that use finished runs' weights: `translate` and `evaluate`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from ablations.cli.options import OneStudy
from ablations.errors import UserError, suggest
from ablations.launch.options import AcceleratorName

if TYPE_CHECKING:
    from ablations.config.changes import Change
    from ablations.store.records import Record, Study

app = typer.Typer()

Device = Annotated[AcceleratorName, Option(help="Where to translate.")]

_MOST_MAPPED_LINES = 20

log = logging.getLogger(__name__)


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
    from ablations.config.text import decode_lines
    from ablations.data.held_out import encode_lines
    from ablations.reports.figures import attention_plots, save_plot
    from ablations.reports.lookup import find

    (found,) = find([run], study)

    from ablations.training import finished, scoring
    from ablations.training.hardware import choose_device

    module = finished.load_module(found.study, found.record).to(choose_device(accelerator))
    subwords, config = module.subwords, module.config
    if sys.stdin.isatty():
        print("Type a sentence a line, then Ctrl-D.", file=sys.stderr)
    lines = decode_lines(sys.stdin.buffer.read(), "stdin")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if attention and not 0 < len(filled) <= _MOST_MAPPED_LINES:
        raise UserError(
            f"--attention draws 1 to {_MOST_MAPPED_LINES} sentences, and stdin has {len(filled)}"
        )
    source = encode_lines(lines, subwords, "stdin")
    translations = scoring.translate(module.model, source, config.decode)
    # It is written as bytes, since a translation must not depend on the locale.
    sys.stdout.buffer.write("".join(f"{subwords.decode(ids)}\n" for ids in translations).encode())
    sys.stdout.flush()
    if not attention:
        return
    title = f"{found.variant.name} seed={config.seed}, on {config.data.label()}"
    for index in filled:
        if (attended := finished.maps_of(module, lines[index], translations[index])) is None:
            log.warning(
                "line %d is over %d pieces, and gets no map", index + 1, finished.MOST_MAPPED_PIECES
            )
            continue
        for plot in attention_plots(*attended, title):
            stem = f"{found.record.id}-{index + 1}-{plot.name}"
            path, _ = save_plot(plot._replace(name=stem), output)
            print(f"Written to {path.with_suffix('')}.{{png,pdf}}", file=sys.stderr)


@app.command()
def evaluate(
    arguments: Annotated[list[str], Argument(metavar="FILE... [KEY=VALUE...]")],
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

    The set is one file of pairs, or aligned files: the sources, then one or more of references.
    KEY=VALUE says how to read them, as in data.encoding=cp1252.
    """
    from ablations.cli.output import show_all
    from ablations.config.identity import variant_name
    from ablations.store.evaluations import Evaluations
    from ablations.store.files import write_text
    from ablations.store.jobs import file_name_of

    files, reading = _files_and_settings(arguments)
    chosen, runs = _chosen_runs(study, variant or [])
    store = Evaluations(chosen.results, name or _name_of(files[0]))

    from ablations.training import finished
    from ablations.training.hardware import choose_device

    device, base = choose_device(accelerator), chosen.base().config
    for record, texts in finished.evaluate(chosen, runs, files, reading, store, device):
        if output:
            stem = file_name_of(f"{variant_name(base, record.config)} seed={record.config.seed}")
            write_text(output / f"{stem}_{record.id}.txt", texts.read_bytes().decode())
    show_all(chosen, store.name)
    where = output or f"{chosen.runs}/<id>/{store.name}.hyp"
    print(f"The translations are in {where}", file=sys.stderr)


def _files_and_settings(arguments: Sequence[str]) -> tuple[list[Path], list["Change"]]:
    from ablations.config.changes import split_arguments
    from ablations.config.paths import READING_KEYS

    names, changes = split_arguments(arguments)
    allowed = [f"data.{key}" for key in READING_KEYS]
    for change in changes:
        if change.key not in allowed:
            raise UserError(
                f"{change.place}: only how the files are read can be set here; "
                f"{suggest(change.key, allowed)}"
            )
    if not names:
        raise UserError("there is no file to score; give one file of pairs, or aligned files")
    return [*map(Path, names)], changes


def _chosen_runs(study_name: str | None, variants: Sequence[str]) -> tuple["Study", list["Record"]]:
    """Return the runs of the variants named, or of every row of the table."""
    from ablations.reports.lookup import find, one_of
    from ablations.reports.variants import gather
    from ablations.store.records import Study

    if variants:
        found = find(variants, study_name)
        studies = [*{each.study.name: each.study for each in found}.values()]
        records = [record for each in found for record in each.variant.records]
    else:
        studies = [one_of(Study.existing(study_name))]
        records = [record for row in gather(studies[0]) for record in row.records]
    if len(studies) > 1:
        raise UserError(f"choose one study with --study: {', '.join(s.name for s in studies)}")
    if not records:
        raise UserError(
            f'the table of "{studies[0].name}" has no finished run; train some, or name a '
            "search's run with --variant"
        )
    return studies[0], [*{record.id: record for record in records}.values()]


def _name_of(path: Path) -> str:
    """Name the set `news.en.gz` `news`. A run's own test set has the name `test` already."""
    from ablations.store.evaluations import SPLITS

    name = path.name.lstrip(".").partition(".")[0]
    return f"{name}-2" if name.lower() in SPLITS else name
