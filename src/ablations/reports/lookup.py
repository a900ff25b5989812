"""The variant or run that a user names, and the study that is meant."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ablations.config.changes import apply_changes, parse_overrides
from ablations.config.identity import variant_of
from ablations.config.schema import DEFAULTS, Config
from ablations.errors import UserError, suggest
from ablations.reports.variants import Variant, gather, read_records, variant_with
from ablations.store.records import Record, Study

_SHORTEST_ID = 4

log = logging.getLogger(__name__)


class Found(NamedTuple):
    study: Study
    variant: Variant
    record: Record  # the run that was named, or else the variant's first


def find(names: Sequence[str], study: str | None) -> list[Found]:
    """Look up variants (`base`, `heads=4`), runs (`heads=4 seed=2`), and runs' ids or folders.

    They are looked for in `study`, or else in `one_of` the studies that have them all. `other:base`
    names a variant of the study `other`.
    """
    known = {each.name for each in Study.existing()}
    found, unprefixed = {}, []
    for name in names:
        prefix, _, rest = name.partition(":")
        if rest and prefix in known:
            (found[name],) = _find_in_one_study([rest], Study.existing(prefix))
        else:
            unprefixed.append(name)
    if unprefixed:
        found |= zip(unprefixed, _find_in_one_study(unprefixed, Study.existing(study)), strict=True)
    return [found[name] for name in names]


def one_of(studies: Sequence[Study]) -> Study:
    """Return the only study, or the only one trained here: a clone also holds published ones."""
    if len(studies) == 1:
        return studies[0]
    trained = [study for study in studies if study.has_weights()]
    if len(trained) != 1:
        names = ", ".join(study.name for study in studies)
        raise UserError(f"several studies fit; add --study: {names}")
    log.warning('several studies fit; using "%s", which was trained here', trained[0].name)
    return trained[0]


def _find_in_one_study(names: list[str], studies: list[Study]) -> list[Found]:
    matches, problems = {}, []
    for study in studies:
        try:
            finder = _Finder(study)
            matches[study] = [finder.run(name) for name in names]
        except UserError as problem:
            problems.append(str(problem))
    if not matches:
        raise UserError("\n".join(dict.fromkeys(problems)))
    return matches[one_of(list(matches))]


class _Finder:
    """Looks names up among a study's variants that have finished runs, those of searches too."""

    def __init__(self, study: Study) -> None:
        self._study, self._base = study, study.base()
        self._records, self._stale = read_records(study)
        by_config = defaultdict(list)
        for record in self._records:
            by_config[variant_of(record.config)].append(record)
        self._variants = {
            key: variant_with(self._base, key, runs) for key, runs in by_config.items()
        }
        self._rows = [row for row in gather(study, self._records) if row.records]
        self._variants |= {row.config: row for row in self._rows}

    def run(self, name: str) -> Found:
        start = Path(name).name
        by_id = [r for r in self._records if len(start) >= _SHORTEST_ID and r.id.startswith(start)]
        if len(by_id) > 1:
            raise UserError(f'"{name}" starts the ids of {len(by_id)} runs; give more of it')
        if by_id:
            return Found(self._study, self._variants[variant_of(by_id[0].config)], by_id[0])
        seeds = [word for word in name.split() if word.startswith("seed=")]
        settings = [word for word in name.split() if word not in seeds]
        variant = self._variant(" ".join(settings) or "base")
        records = {f"seed={record.config.seed}": record for record in variant.records}
        seed = seeds[0] if seeds else next(iter(records))
        if seed not in records:
            raise UserError(f"{variant.name} has no run with {seed}; it has {', '.join(records)}")
        return Found(self._study, variant, records[seed])

    def _variant(self, name: str) -> Variant:
        named = {variant.name: variant for variant in self._variants.values()}
        if name in named:
            return named[name]
        labelled = {row.config: row for row in self._rows if row.label == name}
        if len(labelled) > 1:
            others = " or ".join(f'"{row.name}"' for row in labelled.values())
            raise UserError(f'several rows have the label "{name}"; say {others}')
        if labelled:
            return next(iter(labelled.values()))
        if "=" in name and (variant := self._variants.get(self._config(name))):
            return variant
        in_sweep = [variant for variant in self._variants.values() if variant.sweep == name]
        if len(in_sweep) == 1:  # such as big
            return in_sweep[0]
        advice = suggest(name, list(named)[:40]) if named else "it has no finished run at all"
        if self._stale:
            advice += f" ({self._stale} record(s) are stale, since their code or data has changed)"
        raise UserError(f'the study "{self._study.name}" has no finished run of "{name}"; {advice}')

    def _config(self, overrides: str) -> Config:
        def with_full_key(word: str) -> str:
            key, _, value = word.partition("=")
            keys = [full for full in DEFAULTS if full.endswith(f".{key}")]
            keys = keys or [f"extra.{key}"] * any(key in c.extra.root for c in self._variants)
            return f"{keys[0]}={value}" if len(keys) == 1 else word

        changes = parse_overrides(map(with_full_key, overrides.replace(",", " ").split()))
        return variant_of(apply_changes(self._base.config, changes))
