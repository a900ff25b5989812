"""The steps of `remove`: find the variant, show what would go, ask, and rebuild the tables."""

import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial

import rich.box
import rich.table
import typer
from rich.filesize import decimal
from rich.text import Text

from ablations.cli import output
from ablations.complexity.tabulate import report_section
from ablations.config.identity import variant_name, variant_of
from ablations.config.schema import Config
from ablations.errors import UserError
from ablations.reports import lookup, outputs, run_scores, variants
from ablations.reports.writers import printable
from ablations.store.disk import size_of
from ablations.store.evaluations import Evaluations
from ablations.store.records import Study
from ablations.sweeps import removal
from ablations.sweeps.removal import Removal
from ablations.sweeps.states import stored_jobs

_TABLES = ("table3", "differences", "findings", "dev_sets")
_FOLDERS = ("plots", "pivots", "effects")


def remove_variant(name: str, study_name: str | None, *, weights_only: bool, yes: bool) -> None:
    study, variant = _find(name, study_name)
    listing = removal.of_weights if weights_only else removal.of_variant
    what = f"{'the weights of ' * weights_only}{variant_name(study.base().config, variant)}"
    _remove([partial(listing, study, variant)], what, yes=yes)


def remove_stale_runs(names: Sequence[str] | None, *, yes: bool) -> None:
    listings = [partial(removal.of_stale_runs, study) for study in Study.existing(names)]
    _remove(listings, "the stale runs", yes=yes)


def _remove(listings: Sequence[Callable[[], Removal]], what: str, *, yes: bool) -> None:
    listed = {listing: listing() for listing in listings}
    for each in listed.values():
        _show(each, what)
    if not (chosen := {listing: each for listing, each in listed.items() if not each.is_empty}):
        return
    if not yes and not (sys.stdin and sys.stdin.isatty()):
        raise UserError("nothing was removed, since there is no terminal to ask on; add --yes")
    if not yes and not typer.confirm("Delete this for good?"):
        print("Nothing was removed.")
        return
    for listing, shown in chosen.items():
        study, size = shown.study, size_of(shown.paths)
        with study.lock():
            if listing() != shown:
                raise UserError(f'the study "{study.name}" has changed meanwhile; repeat this')
            splits = _written_splits(study)
            removal.delete(shown)
        if not shown.weights_only:
            _rebuild_tables(study, splits)
        freed = decimal(size.bytes - size.shared_bytes)
        print(f'Removed {what} from the study "{study.name}", which freed {freed}.')


def _find(name: str, study_name: str | None) -> tuple[Study, Config]:
    """Find a variant in one study. Those that were never trained here come second.

    So a name that one's own study lacks never falls through to a study that came with a clone.
    """
    prefix, _, rest = name.partition(":")
    if rest and prefix in {each.name for each in Study.existing()}:
        if study_name not in (None, prefix):
            raise UserError(f'"{name}" is not in the study "{study_name}"; name one study')
        name, study_name = rest, prefix
    studies = Study.existing(study_name)
    matches, problems = {}, []
    for study in [each for each in studies if each.runs.is_dir()] or studies:
        try:
            matches[study] = _find_in(study, name)
        except UserError as problem:
            problems.append(str(problem))
    if not matches:
        raise UserError("\n".join(dict.fromkeys(problems)))
    if len(matches) > 1:
        raise UserError(f"several studies fit; add --study: {', '.join(s.name for s in matches)}")
    return next(iter(matches.items()))


def _find_in(study: Study, name: str) -> Config:
    """Unlike other commands, this also takes a variant that has no finished run."""
    named = {job.variant: variant_of(job.config) for job in stored_jobs(study)}
    labelled = {row.config for row in variants.gather(study) if row.label == name}
    if name in named:
        return named[name]
    if len(labelled) == 1:
        return labelled.pop()
    if labelled:
        names = sorted(f'"{variant_name(study.base().config, each)}"' for each in labelled)
        raise UserError(f'several rows have the label "{name}"; say {" or ".join(names)}')
    ((_, variant, record),) = lookup.find([name], study.name)
    start = name.rstrip("/").rpartition("/")[2]
    if record.id.startswith(start) or any(word.startswith("seed=") for word in name.split()):
        raise UserError(
            f'"{name}" names one run, and a variant goes with all its seeds; say "{variant.name}"'
        )
    return variant.config


def _show(listed: Removal, what: str) -> None:
    study = listed.study
    if listed.is_empty:
        print(f'Study "{study.name}": nothing to remove of {what}.')
        for note in () if listed.weights_only else listed.notes:
            print(printable(note))
        return
    grid = rich.table.Table("id", "run", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    grid.add_column("size", justify="right")
    for run, paths in listed.files.items():
        size = decimal(size_of(paths).bytes) if paths else "not begun"
        grid.add_row(*map(Text, (run.id, printable(run.name), size)))
    output.console().print(grid)
    total = size_of(listed.paths)
    print(f'To remove from the study "{study.name}": {what}, {decimal(total.bytes)} in all.')
    if total.shared_bytes:
        print(f"Of that, {decimal(total.shared_bytes)} stays on the disk for another study.")
    for note in listed.notes:
        print(printable(note))


def _written_splits(study: Study) -> list[str]:
    """Return the sets besides dev whose tables have been asked for."""
    splits = ("test", *Evaluations.names(study.results))
    return [s for s in splits if (study.results / f"{outputs.for_split('table3', s)}.csv").exists()]


def _rebuild_tables(study: Study, splits: Sequence[str]) -> None:
    """Only the dev set's are printed. A table that has nothing left to show is deleted."""
    for search in study.searches():
        _delete_table(study, f"{search.name}-importances")
    for split in splits:
        try:
            run_scores.studies_scored_on([study], split)
        except UserError:
            outputs.report_path(study, split).unlink(missing_ok=True)
            for stem in _TABLES:
                _delete_table(study, outputs.for_split(stem, split))
            for stem in _FOLDERS:
                shutil.rmtree(study.results / outputs.for_split(stem, split), ignore_errors=True)
        else:
            outputs.write_report(outputs.write_tables(study, split), report_section)
    output.show_all(study, "dev")


def _delete_table(study: Study, stem: str) -> None:
    for suffix in ("csv", "md", "tex"):
        (study.results / f"{stem}.{suffix}").unlink(missing_ok=True)
