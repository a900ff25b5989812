"""The rows of a user's own table: which they are, what they are called, and their reference."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ablations.config.schema import Config
from ablations.config.yaml_files import BUNDLES
from ablations.errors import UserError, suggest
from ablations.metrics import Metric
from ablations.reports.formatting import Row, label, listed
from ablations.reports.lookup import find, one_of
from ablations.reports.results import Results, tabulate
from ablations.reports.run_scores import studies_scored_on
from ablations.reports.variants import Variant
from ablations.stats import verdicts
from ablations.store.records import Study

Names = str | Sequence[str] | None
Labels = Mapping[str, str] | Sequence[str]
"""Variants' names for the table. Each may be written as `heads=4=Four heads`."""


class RowKey(NamedTuple):
    """Rows of different studies share a line if they agree in these two labels."""

    label: str
    against: str | None


class Side(NamedTuple):
    """One study's part of the table."""

    heading: str
    results: Results
    rows: dict[str, dict[RowKey, Row]]  # by the name of each metric

    @property
    def shown(self) -> dict[RowKey, Row]:
        return next(iter(self.rows.values()))


def as_list(names: Names) -> list[str]:
    is_one = names is not None and (isinstance(names, str) or not isinstance(names, Iterable))
    return [str(names)] if is_one else list(dict.fromkeys(map(str, names or ())))


def studies_named(studies: Names | Mapping[str, str], sweeps: Names = None) -> dict[str, Study]:
    """Return the studies by their headings. Without any, it is the one that has the sweeps."""
    if not studies:
        fitting = [
            s for s in Study.existing() if all(_stored_names(each, [s]) for each in as_list(sweeps))
        ]
        studies = one_of(fitting or Study.existing()).name
    if not isinstance(studies, Mapping):
        studies = {name: name for name in as_list(studies)}
    return {str(heading): Study.existing(name)[0] for heading, name in studies.items()}


def read_headings(arguments: Sequence[str]) -> dict[str, str]:
    """Read `En-De=ende` or `ende`. A heading may hold `=`, and so may a study's name."""
    known, studies = {study.name for study in Study.existing()}, {}
    for argument in arguments:
        readings = [(argument, argument), *_splits(argument)]
        heading, name = next((each for each in readings if each[1] in known), readings[-1])
        if heading in studies:
            raise UserError(f'two studies have the heading "{heading}"; write --study HEADING=NAME')
        studies[heading] = name
    return studies


def select(
    studies: Mapping[str, Study],
    sweeps: Sequence[str],
    metrics: Sequence[Metric],
    against: str | None,
    labels: Labels,
    split: str,
) -> list[Side]:
    """Return each study's rows of these sweeps, or all its rows, after base."""
    every = list(studies.values())
    for study in every:
        studies_scored_on([study], split)  # refuses a set that it has no scores on
    names = [name for sweep in sweeps for name in _sweep_names(sweep, every)]
    chosen = {heading: _Chosen(study, metrics, split) for heading, study in studies.items()}
    for each in chosen.values() if names else ():
        each.choose(names, list(chosen.values()))
    if isinstance(labels, Mapping):
        readings = [[(str(variant), str(name))] for variant, name in labels.items()]
    else:
        readings = [_splits(argument)[::-1] or [(argument, "")] for argument in as_list(labels)]
    for possible in readings:
        _give_label(possible, list(chosen.values()))
    sides = [each.as_side(heading, against) for heading, each in chosen.items()]
    if not any(row["seeds"] for side in sides for row in side.shown.values()):
        raise UserError("none of these rows has scores; run a sweep that is a grid or a design")
    return sides


class _Chosen:
    """The chosen rows of one study, judged in each metric."""

    def __init__(self, study: Study, metrics: Sequence[Metric], split: str) -> None:
        self._judged: dict[Metric, Results] = {}
        for metric in metrics:
            found = next((each for each in self._judged.values() if metric in each.metrics), None)
            self._judged[metric] = found or tabulate(study, split, metric)
        self._results = self._judged[metrics[0]]
        self._rows = self._results.main_rows
        self._labels: dict[Config, str] = {}

    def choose(self, sweeps: Sequence[str], studies: Sequence["_Chosen"]) -> None:
        """Keep the sweeps' rows. For one that only other studies ran, keep the rows named alike."""
        own, named = self._results.sweeps(), self._named(self._rows)
        self._rows = [0]
        for sweep in sweeps:
            theirs = (each._named(each._results.sweeps().get(sweep, ())) for each in studies)
            alike = [named[name] for names in theirs for name in names if name in named]
            self._rows += own.get(sweep, alike)

    def _named(self, rows: Sequence[int]) -> dict[str, int]:
        """Return those of the rows that are judged against base, by name."""
        variants = self._results.variants
        return {variants[row].name: row for row in rows if not variants[row].against}

    def row_named(self, name: str) -> int:
        """Return the row that a name stands for: a chosen one, if it is the label of one."""
        variants, study = self._results.variants, self._results.study.name
        fitting = [r for r in self._rows if name in (variants[r].name, self._label(variants[r]))]
        if len({variants[row].config for row in fitting}) != 1:
            (found,) = find([name], study)
            is_a_row = found.study.name == study and "seed=" not in name
            rows = (*self._rows, *range(len(variants))) if is_a_row else ()
            fitting = [row for row in rows if variants[row].config == found.variant.config]
        if not fitting:
            raise UserError(f'"{name}" is no row of the table of "{study}"; name one of those')
        return fitting[0]

    def rename(self, row: int, name: str) -> None:
        self._labels[self._results.variants[row].config] = name

    def as_side(self, heading: str, against: str | None) -> Side:
        judged, rows = self._judged, self._rows
        if against is not None:
            reference = self.row_named(str(against))
            if not self._results.variants[reference].runs:
                where = self._results.set_description
                raise UserError(f'"{against}" has no scores on {where}; choose another reference')
            rows = rows if reference in rows else [0, reference, *rows[1:]]
            rows = [{0: reference, reference: 0}.get(row, row) for row in rows]
            judged = {metric: each.against(reference) for metric, each in judged.items()}
        results = next(iter(judged.values()))
        rows, variants = results.once_each(rows), results.variants
        labels = [
            self._labels.get(v.config, label(r))
            for v, r in zip(variants, results.rows(), strict=True)
        ]
        # Where all the rows are tuned, so is the base that a paper prints.
        first = next((row for row in rows if variants[row].is_tuned_base), 0)
        if (
            first
            and against is None
            and all(variants[r].against for r in rows if r not in (0, first))
        ):
            rows.remove(0)
            labels[first] = self._labels.get(variants[first].config, labels[0])
        else:
            first = 0
        models = Counter(name for name, _ in {(labels[row], variants[row].config) for row in rows})
        labels = [
            f"{name} ({variant.name})" if models[name] > 1 else name
            for name, variant in zip(labels, variants, strict=True)
        ]
        by_metric = {m.name: _rows(judged[m], m, rows, labels, first) for m in judged}
        return Side(heading, results, by_metric)

    def _label(self, variant: Variant) -> str:
        return self._labels.get(variant.config, variant.label)


def _give_label(readings: Sequence[tuple[str, str]], studies: Sequence[_Chosen]) -> None:
    """Rename a row in each study that has it, by the first reading whose variant is in any."""
    problems = []
    for variant, name in readings:
        if not name.strip():
            problems.append(UserError(f'"{variant}" has no name; write one, as in heads=4=Four'))
            continue
        failed = len(problems)
        for study in studies:
            try:
                study.rename(study.row_named(variant), name)
            except UserError as problem:
                problems.append(problem)
        if len(problems) - failed < len(studies):
            return
    raise problems[0]


def _stored_names(sweep: str, studies: Sequence[Study]) -> Sequence[str]:
    """Return the stored sweeps that a name stands for. It may be given as it was run."""
    known = {grid.name for study in studies for grid in study.grids()}
    spellings = [sweep], [Path(sweep).stem], BUNDLES.get(sweep, [])
    return next((names for names in spellings if known.intersection(names)), [])


def _sweep_names(sweep: str, studies: Sequence[Study]) -> Sequence[str]:
    if names := _stored_names(sweep, studies):
        return names
    known = {grid.name for study in studies for grid in study.grids()}
    advice = suggest(sweep, known) if known else "leave --sweep out, or run one that is a grid"
    where = listed([f'"{study.name}"' for study in studies])
    raise UserError(f'there is no sweep "{sweep}" with rows in {where}; {advice}')


def _splits(text: str) -> list[tuple[str, str]]:
    return [(text[:at], text[at + 1 :]) for at, each in enumerate(text) if each == "=" and at]


def _rows(
    results: Results, metric: Metric, rows: Sequence[int], labels: Sequence[str], reference: int
) -> dict[RowKey, Row]:
    """Return the rows under the user's labels, with their settings. The `reference` has no test."""
    every, variants = results.rows(metric), results.variants
    found: dict[RowKey, Row] = {}
    for row in rows:
        variant = variants[row]
        key = RowKey(labels[row], None if row == reference else labels[variant.against])
        own: Row = {"looks": variant.looks, "tuned": variant.tuned, **key._asdict()}
        if note := every[row]["note"]:
            own["note"] = note.replace(f" in {every[row]['against']}", f" in {key.against}")
        untested = dict.fromkeys(verdicts.COLUMNS if row == reference else ())
        found.setdefault(key, every[row] | variant.config.flat() | own | untested)
    return found
