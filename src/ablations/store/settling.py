"""`results/<study>/settling.json`: the rows that are given seeds until they have a verdict."""

from typing import Any

from pydantic import BaseModel

from ablations.config.changes import apply_changes, read_changes
from ablations.config.identity import variant_changes, variant_of
from ablations.config.schema import Config
from ablations.store.files import Damaged, Stored, read_json, write_json
from ablations.store.records import Study

_NAME = "settling.json"


class Rule(BaseModel):
    """A row's group-sequential rule, and how far the row has come."""

    looks: list[int]
    """The row may stop at each of these numbers of seeds, and its p-value allows for that."""
    seeds: int
    """It has been given the seeds from 1 to this."""


class _Row(Rule):
    changes: dict[str, Any]


class _Settling(Stored):
    rows: list[_Row]


def read_rules(study: Study) -> dict[Config, Rule]:
    """Return the rules by variant. Without them, the verdicts would be too bold."""
    path = study.results / _NAME
    if not path.exists():
        return {}
    try:
        rows, base = read_json(path, _Settling).rows, study.base().config
    except Damaged:
        raise Damaged(f"{path} is damaged; restore it, or delete it and settle again") from None
    return {
        variant_of(apply_changes(base, read_changes(row.changes, str(path)))): row for row in rows
    }


def extend_rules(study: Study, rules: dict[Config, Rule]) -> None:
    """Store the rules. A look that was once planned still counts, and a seed stays given."""
    with study.lock():
        stored, merged = read_rules(study), {}
        for variant in stored | rules:
            both = [each[variant] for each in (stored, rules) if variant in each]
            looks = sorted({look for rule in both for look in rule.looks})
            merged[variant] = Rule(looks=looks, seeds=max(rule.seeds for rule in both))
        _write_rules(study, merged)


def forget_rule(study: Study, variant: Config) -> None:
    """Drop the rule of a variant that is gone. Hold the study's lock."""
    rules = read_rules(study)
    if rules.pop(variant, None):
        _write_rules(study, rules)


def _write_rules(study: Study, rules: dict[Config, Rule]) -> None:
    base = study.base().config
    rows = [
        _Row(changes=variant_changes(base, variant), looks=rule.looks, seeds=rule.seeds)
        for variant, rule in rules.items()
    ]
    write_json(study.results / _NAME, _Settling(rows=rows))
