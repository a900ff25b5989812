"""Finding the variant or the run that a user names."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ablations.config.changes import apply_changes, parse_overrides
from ablations.config.identity import variant_name, variant_of
from ablations.config.schema import DEFAULTS, Config
from ablations.errors import UserError, suggest
from ablations.reports.variants import Row, Variant, gather
from ablations.store.records import Base, Record, Study

_SHORTEST_ID = 4

log = logging.getLogger(__name__)


class Found(NamedTuple):
    study: Study
    base: Base
    row: Row
    record: Record
    """The run that was named, or else the variant's first."""


def find(names: Sequence[str], study: str | None) -> list[Found]:
    """Each name is a variant (`base`, `heads=4`, `heads=4 seed=2`) or a run's id or folder.

    They are looked for in `study`, or in the `one_of` the studies that have them all. `other:base`
    names a variant of the study `other`.
    """
    known = {each.name for each in Study.existing()}
    found, loose = {}, []
    for name in names:
        prefix, _, rest = name.partition(":")
        if rest and prefix in known:
            (found[name],) = _in_one_study([rest], Study.existing(prefix))
        else:
            loose.append(name)
    if loose:
        found |= zip(loose, _in_one_study(loose, Study.existing(study)), strict=True)
    return [found[name] for name in names]


def one_of(studies: Sequence[Study]) -> Study:
    """Of several, the only one that was trained here: a clone also holds the published ones."""
    if len(studies) == 1:
        return studies[0]
    trained = [study for study in studies if study.has_weights()]
    if len(trained) != 1:
        names = ", ".join(study.name for study in studies)
        raise UserError(f"several studies fit; add --study: {names}")
    log.warning('several studies fit; using "%s", which was trained here', trained[0].name)
    return trained[0]


def _in_one_study(names: list[str], studies: list[Study]) -> list[Found]:
    matches, problems = {}, []
    for study in studies:
        try:
            matches[study] = list(map(_Catalogue(study).find, names))
        except UserError as problem:
            problems.append(str(problem))
    if not matches:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return matches[one_of([*matches])]


class _Catalogue:
    """A study's variants that have finished runs, those of searches included."""

    def __init__(self, study: Study) -> None:
        gathered = gather(study)
        self._study, self._base, self._records = study, gathered.base, gathered.records
        searched: dict[Config, Variant] = defaultdict(Variant)
        for record in gathered.records:
            searched[variant_of(record.config)].records.append(record)
        self._rows = {
            config: Row("", "", variant_name(self._base.config, config), config, runs)
            for config, runs in searched.items()
        } | {row.config: row for row in gathered.rows if row.runs.records}

    def find(self, name: str) -> Found:
        start = Path(name).name
        by_id = [r for r in self._records if len(start) >= _SHORTEST_ID and r.id.startswith(start)]
        if len(by_id) > 1:
            raise UserError(f'"{name}" starts the ids of {len(by_id)} runs; give more of it')
        if by_id:
            return Found(self._study, self._base, self._rows[variant_of(by_id[0].config)], by_id[0])
        seeds = [word for word in name.split() if word.startswith("seed=")]
        row = self._row(" ".join(word for word in name.split() if word not in seeds) or "base")
        records = {f"seed={record.config.seed}": record for record in row.runs.records}
        if seeds and seeds[0] not in records:
            raise UserError(f"{row.name} has no run with {seeds[0]}; it has {', '.join(records)}")
        return Found(self._study, self._base, row, records[(seeds or [*records])[0]])

    def _row(self, name: str) -> Row:
        named = {row.name: row for row in self._rows.values()}
        if name in named:
            return named[name]
        if "=" in name and (row := self._rows.get(self._changed(name))):
            return row
        in_sweep = [row for row in self._rows.values() if row.sweep == name]
        if len(in_sweep) == 1:  # such as big
            return in_sweep[0]
        advice = suggest(name, [*named][:40]) if named else "it has no finished run at all"
        raise UserError(f'the study "{self._study.name}" has no finished run of "{name}"; {advice}')

    def _changed(self, name: str) -> Config:
        def in_full(word: str) -> str:
            key, _, value = word.partition("=")
            keys = [full for full in DEFAULTS if full.endswith(f".{key}")]
            return f"{keys[0]}={value}" if len(keys) == 1 else word

        changes = parse_overrides(map(in_full, name.replace(",", " ").split()))
        return variant_of(apply_changes(self._base.config, changes))
