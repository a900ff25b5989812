"""The commands that use finished runs' weights: `translate` and `evaluate`."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from ablations.cli import output
from ablations.config.changes import Change, split_arguments
from ablations.config.identity import variant_name
from ablations.config.paths import READING_KEYS
from ablations.config.text import decode_lines
from ablations.data.held_out import encode_lines
from ablations.errors import UserError, suggest
from ablations.reports.figures import attention_plots, save_plot
from ablations.reports.variants import find, gather, one_of
from ablations.store.evaluations import SPLITS, Evaluations
from ablations.store.files import write_text
from ablations.store.jobs import file_name_of
from ablations.store.records import Record, Study
from ablations.training import finished, scoring
from ablations.training.hardware import choose_device

_MOST_MAPPED_LINES = 20

log = logging.getLogger(__name__)


def translate(name: str, study: str | None, accelerator: str, maps_folder: Path | None) -> None:
    """`maps_folder` is where attention maps go, if they are wanted."""
    (found,) = find([name], study)
    device = choose_device(accelerator)
    module = finished.load_module(found.study, found.record).to(device)
    subwords = module.subwords
    if sys.stdin.isatty():
        print("Type a sentence a line, then Ctrl-D.", file=sys.stderr)
    lines = decode_lines(sys.stdin.buffer.read(), "stdin")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if maps_folder and not 0 < len(filled) <= _MOST_MAPPED_LINES:
        raise UserError(
            f"--attention draws 1 to {_MOST_MAPPED_LINES} sentences, and stdin has {len(filled)}"
        )
    translations = scoring.translate(
        module.model, encode_lines(lines, subwords, "stdin"), module.config.decode
    )
    # As bytes: a translation must not depend on the locale.
    sys.stdout.buffer.write("".join(f"{subwords.decode(ids)}\n" for ids in translations).encode())
    sys.stdout.flush()
    if maps_folder is None:
        return
    config = found.record.config
    run = f"{found.variant.name} seed={config.seed}, on {config.data.label()}"
    for index in filled:
        if (attended := finished.maps_of(module, lines[index], translations[index])) is None:
            log.warning(
                "line %d is over %d pieces, and gets no map", index + 1, finished.MOST_MAPPED_PIECES
            )
            continue
        for plot in attention_plots(*attended, run):
            stem = f"{found.record.id}-{index + 1}-{plot.name}"
            path, _ = save_plot(plot._replace(name=stem), maps_folder)
            print(f"Written to {path.with_suffix('')}.{{png,pdf}}", file=sys.stderr)


def evaluate(
    arguments: Sequence[str],
    study_name: str | None,
    name: str | None,
    variants: Sequence[str],
    export: Path | None,
    accelerator: str,
) -> None:
    files, reading = _files_and_settings(arguments)
    study, runs = _chosen(study_name, variants)
    store = Evaluations(study.results, name or _name_of(files[0]))
    device, base = choose_device(accelerator), study.base().config
    for record, texts in finished.evaluate(study, runs, files, reading, store, device):
        if export:
            stem = file_name_of(f"{variant_name(base, record.config)} seed={record.config.seed}")
            write_text(export / f"{stem}_{record.id}.txt", texts.read_bytes().decode())
    output.show_all(study, store.name)
    where = export or f"{study.runs}/<id>/{store.name}.hyp"
    print(f"The translations are in {where}", file=sys.stderr)


def _files_and_settings(arguments: Sequence[str]) -> tuple[list[Path], list[Change]]:
    names, changes = split_arguments(arguments)
    allowed = [f"data.{key}" for key in READING_KEYS]
    for change in changes:
        if change.key not in allowed:
            raise UserError(
                f"{change.place}: only how the files are read can be set here; "
                f"{suggest(change.key, allowed)}"
            )
    if len(names) not in (1, 2):
        raise UserError(f"give two aligned files or one file of pairs, not {len(names)}")
    return [*map(Path, names)], changes


def _chosen(study_name: str | None, variants: Sequence[str]) -> tuple[Study, list[Record]]:
    """The runs of the variants named, or of every row of the table."""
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
    """`news` for `news.en.gz`. A run's own test set has the name `test` already."""
    name = path.name.lstrip(".").partition(".")[0]
    return f"{name}-2" if name.lower() in SPLITS else name
