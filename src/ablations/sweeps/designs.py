"""A sweep's `design`, `match` and `tune`, which all expand to the rows of a plain grid."""

import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

from ablations.config.changes import Change, read_changes
from ablations.config.identity import TUNING_SEED, variant_of
from ablations.config.schema import Config, ModelConfig
from ablations.config.yaml_files import place_of
from ablations.errors import UserError, suggest

KEYS = ("design", "changes", "match", "tune")
KINDS = ("add_one", "leave_one_out", "ladder", "factorial")
TOLERANCE = 0.01
_MOST_IN_A_FACTORIAL = 8
_MOST_GROWTH = 64

Make = Callable[[Sequence[Change]], Config]
"""This gives the variant that some changes make of base."""

log = logging.getLogger(__name__)


class NamedChange(NamedTuple):
    changes: list[Change]
    match: Change | None
    place: str


class Design(NamedTuple):
    kind: str | None
    named: dict[str, NamedChange]
    match: Change | None
    """This names the key to move, and has no value yet."""
    tune: dict[str, list[Change]]

    @property
    def is_plain(self) -> bool:
        return not (self.kind or self.match or self.tune)

    @property
    def matched_keys(self) -> list[str]:
        matches = self.match, *(each.match for each in self.named.values())
        return list(dict.fromkeys(match.key for match in matches if match))

    @property
    def changes(self) -> list[Change]:
        groups = (*(each.changes for each in self.named.values()), *self.tune.values())
        return [change for group in groups for change in group]


@dataclass(frozen=True)
class Row:
    changes: list[Change]
    config: Config
    label: str | None = None
    against: int | None = None
    factors: Sequence[str] = ()
    is_tuned_base: bool = False
    at_edge: list[str] = field(default_factory=list)


# Reading


def read_design(content: Mapping[Any, Any], source: str) -> Design:
    kind = content.get("design")
    named: dict[str, NamedChange] = {}
    if "design" in content or "changes" in content:
        if kind not in KINDS:
            place = place_of(source, content, "design" if "design" in content else "changes")
            problem = f'unknown design "{kind}"' if kind else '"changes" need a "design"'
            raise UserError(f"{place}: {problem}; {suggest(str(kind), KINDS)}")
        named = _read_named_changes(content, source)
    return Design(kind, named, _read_match(content, source), _read_tune(content, source))


def _read_named_changes(content: Mapping[Any, Any], source: str) -> dict[str, NamedChange]:
    example = "as in `RMSNorm: {model.norm_type: rms}`"
    block, place = content.get("changes"), place_of(source, content, "changes")
    if not isinstance(block, Mapping) or not block:
        raise UserError(f'{place}: a design needs "changes", each under its name, {example}')
    if content["design"] == "factorial" and len(block) > _MOST_IN_A_FACTORIAL:
        raise UserError(
            f"{place}: {len(block)} changes are over a factorial's limit of "
            f"{_MOST_IN_A_FACTORIAL}; use fewer, or another design"
        )
    named: dict[str, NamedChange] = {}
    for name, settings in block.items():
        place = place_of(source, block, name)
        if not isinstance(settings, Mapping) or not settings:
            raise UserError(f'{place}: "{name}" needs the keys that it changes, {example}')
        if str(name).strip() in ("", "base", *named):
            raise UserError(f'{place}: the name "{name}" is taken or blank; choose another')
        changes = [change for change in read_changes(settings, source) if change.key != "match"]
        named[str(name).strip()] = NamedChange(changes, _read_match(settings, source), place)
    return named


def _read_match(holder: Mapping[Any, Any], source: str) -> Change | None:
    if "match" not in holder:
        return None
    block, place = holder["match"], place_of(source, holder, "match")
    if not isinstance(block, Mapping) or list(block) != ["params"]:
        raise UserError(f'{place}: "match" names one key, as in `match: {{params: model.d_ff}}`')
    return Change(str(block["params"]), None, place)


def _read_tune(content: Mapping[Any, Any], source: str) -> dict[str, list[Change]]:
    if "tune" not in content:
        return {}
    block = content["tune"]
    keys = read_changes(block, source) if isinstance(block, Mapping) else []
    if not keys or not all(isinstance(key.value, list) and key.value[1:] for key in keys):
        raise UserError(
            f'{place_of(source, content, "tune")}: "tune" needs two or more values for each key, '
            "as in `tune: {train.lr_scale: [x1/2, x1, x2]}`"
        )
    return {key.key: [key._replace(value=value) for value in key.value] for key in keys}


# Expanding


def expand(design: Design, points: Sequence[list[Change]], make: Make) -> list[Row]:
    """Return the design's rows, or without one a grid's `points`, with their parameters matched."""
    rows = _design_rows(design, make) if design.kind else [Row(p, make(p)) for p in points]
    if not design.match:
        return rows
    for row in rows:  # an unknown key is refused, and so is one that a row sets itself
        make([*row.changes, design.match._replace(value="x1")])
    matched = (_matched(row.changes, design.match, make, row.label, make([])) for row in rows)
    return [replace(r, changes=c, config=make(c)) for r, c in zip(rows, matched, strict=True)]


def _design_rows(design: Design, make: Make) -> list[Row]:
    named = design.named

    def row(label: str, names: Sequence[str], against: int | None = None) -> Row:
        """A matched change keeps the size of what it joins, so outside a ladder it comes last."""
        is_ladder, changes = design.kind == "ladder", list[Change]()
        for name in sorted(names, key=lambda name: not is_ladder and bool(named[name].match)):
            own, match, _ = named[name]
            before = changes
            replaced = {change.key for change in own} if is_ladder else set()
            changes = [*(change for change in before if change.key not in replaced), *own]
            if match and match.key not in {change.key for change in own}:
                changes = _matched(changes, match, make, name, like=make(before))
            elif match:
                make([*changes, match])  # refuses the key, which is set twice
        return Row(changes, make(changes), label, against, names)

    def has_effect(name: str, new: Row, old: Config) -> bool:
        if new.config == old:
            log.warning(
                '%s: "%s" changes nothing, so it has no row', design.named[name].place, name
            )
        return new.config != old

    names, base, rows = list(named), make([]), list[Row]()
    match design.kind:
        case "add_one":
            rows = [new for name in names if has_effect(name, new := row(name, [name]), base)]
        case "ladder":
            for count, name in enumerate(names, 1):
                new = row(name, names[:count], len(rows) - 1 if rows else None)
                rows += [new] * has_effect(name, new, rows[-1].config if rows else base)
        case "leave_one_out":
            rows = [row("all changes", names)]
            for name in names:
                new = row(f"without {name}", [other for other in names if other != name], 0)
                rows += [new] * has_effect(name, new, rows[0].config)
        case "factorial":
            # A change that acts only beside another, as a window's place does, is still a factor.
            everything = row("", names).config
            without = {name: row("", [other for other in names if other != name]) for name in names}
            names = [name for name in names if has_effect(name, without[name], everything)]
            subsets = (s for size in range(len(names)) for s in combinations(names, size + 1))
            rows = [row(" + ".join(subset), subset) for subset in subsets]
    if all(each.config == base for each in rows):
        place = next(iter(design.named.values())).place
        raise UserError(f"{place}: base has all these changes already; choose another --config")
    return rows


def _matched(
    changes: list[Change], match: Change, make: Make, label: str | None, like: Config
) -> list[Change]:
    """Set the key to give the parameters of `like`, unless the changes give those as they are."""
    wanted, config = parameters_of(like), make(changes)
    if type(start := config.flat().get(match.key)) is not int:
        raise UserError(f'{match.place}: "match" moves a whole number, such as model.d_ff')
    if abs(parameters_of(config) / wanted - 1) <= TOLERANCE:
        return changes
    name = f'"{label}"' if label else " ".join(f"{key}={value}" for key, value, _ in changes)
    changes = [change for change in changes if change.key != match.key]

    @cache
    def at_least(value: int) -> tuple[int, int]:
        """Return the parameters at the first valid value from this one on, and that value."""
        for valid in range(value, value + 4 * config.model.heads):
            with suppress(UserError):
                return parameters_of(make([*changes, match._replace(value=valid)])), valid
        return 2**62, value

    top = start
    while at_least(top)[0] < wanted and top < _MOST_GROWTH * start:
        top *= 2
    below = bisect_left(range(1, top + 1), wanted, key=lambda value: at_least(value)[0])
    near = at_least(max(below, 1)), at_least(below + 1)
    count, value = min(near, key=lambda each: abs(each[0] - wanted))
    if abs(count / wanted - 1) > TOLERANCE:
        raise UserError(
            f'{match.place}: no "{match.key}" gives {name} the {wanted:,} parameters it needs; the '
            f"nearest is {count:,}, at {value}; match another key, or give that row its own sweep"
        )
    return [*changes, match._replace(value=value)]


def parameters_of(config: Config) -> int:
    if config.model.plugins:  # its code may change while this process lives
        return _parameters.__wrapped__(config.model_with_extra, config.data.vocab_size)
    return _parameters(config.model, config.data.vocab_size)


@cache
def _parameters(model: ModelConfig, vocab_size: int) -> int:
    # A finished sweep answers in a second because it never gets here, and so never imports torch.
    from ablations.model.transformer import count_parameters

    return count_parameters(model, vocab_size)


# Tuning


def tuning_runs(design: Design, rows: Sequence[Row], make: Make) -> list[list[Config]]:
    """Return the runs that `tune` chooses among: base's, and then each row's."""
    points = list(product(*design.tune.values()))
    choices = []
    for row in (Row([], make([]), "base"), *rows):
        runs = (make([*row.changes, *point]).with_seed(TUNING_SEED) for point in points)
        choices.append(list(dict.fromkeys(runs)))
    for key, (first, *_) in design.tune.items():
        acts = [len({run.flat().get(key) for run in runs}) > 1 for runs in choices]
        if not any(acts) or not (all(acts) or key.startswith("extra.")):
            raise UserError(
                f'{first.place}: these values of "{key}" make no difference in '
                f"{acts.count(False)} row(s), which would stay untuned; tune another key"
            )
    return choices


def tuned_rows(
    design: Design, rows: Sequence[Row], choices: list[list[Config]], scores: Mapping[Config, float]
) -> list[Row]:
    """Give each row its run with the highest score. A tuned base comes first, in base's place."""

    def tuned(row: Row, runs: list[Config]) -> Row:
        best = max(runs, key=lambda run: scores.get(run, -math.inf))
        at_edge = []
        for key in design.tune:
            values: set[Any] = {run.flat().get(key) for run in runs}
            is_range = len(values) > 1 and all(type(value) in (int, float) for value in values)
            at_edge += [key] * (is_range and best.flat()[key] in (min(values), max(values)))
        return replace(row, config=best.with_seed(row.config.seed), at_edge=at_edge)

    base = tuned(Row([], variant_of(choices[0][0]), "tuned base", is_tuned_base=True), choices[0])
    others = (
        replace(tuned(row, runs), against=0 if row.against is None else row.against + 1)
        for row, runs in zip(rows, choices[1:], strict=True)
    )
    return [base, *others]
