"""A table for the user's own paper: chosen rows, columns and metrics, of one study or several."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ablations.config.identity import short_key
from ablations.config.schema import DEFAULTS
from ablations.errors import UserError, suggest
from ablations.metrics import BLEU, PERPLEXITY, SHIPPED, Metric, plain_name, signature_for
from ablations.reports import formatting
from ablations.reports.column_latex import to_column_latex
from ablations.reports.formatting import MARK, VERDICT_MARKS, Row, fill, listed
from ablations.reports.frame import columns_of
from ablations.reports.metric_choice import choose_metric
from ablations.reports.results import most_blank
from ablations.reports.selection import Labels, Names, RowKey, Side, as_list, select
from ablations.reports.variants import mixed_provenance
from ablations.reports.writers import Table, render, to_csv, to_markdown
from ablations.stats.intervals import ALPHA
from ablations.stats.verdicts import MIN_SEEDS
from ablations.store.files import write_text
from ablations.store.records import Study

_DEFAULT_COLUMNS = ("params", "score", "delta")
_WRITERS: dict[str, Callable[[Table], str]] = {
    ".tex": to_column_latex,
    ".md": to_markdown,
    ".csv": lambda table: to_csv(table.frame),
    ".html": lambda table: render("table.html", table=table),
}


class _Column(NamedTuple):
    heading: str  # `{}` stands for its metric
    numbers: tuple[str, ...]  # the DataFrame gets these columns of Table 3
    text: Callable[[Row], str]
    metric: Metric | None = None


_OF_A_MODEL = {
    "params": _Column("params", ("params",), lambda row: formatting.params(row["params"])),
    "seeds": _Column("seeds", ("seeds",), lambda row: str(row["seeds"])),
    "cost": _Column(
        "cost", ("device_seconds",), lambda r: formatting.duration(r["device_seconds"])
    ),
    "speed": _Column("tokens/s", ("tokens_per_s",), lambda r: fill("{:,.0f}", r["tokens_per_s"])),
    "memory": _Column("MB", ("peak_memory_mb",), lambda r: fill("{:,.0f}", r["peak_memory_mb"])),
}
_OF_A_METRIC = {
    "score": _Column("{}", ("score", "score_sd"), formatting.score),
    "delta": _Column(
        "Δ{} [95%]", ("delta", "delta_low", "delta_high", "verdict"), formatting.difference
    ),
    "p": _Column("{} p", ("p", "p_adj"), lambda row: formatting.p_value(row["p_adj"])),
    "verdict": _Column("{} verdict", ("verdict",), lambda row: row["verdict"] or ""),
    "needs": _Column("{} needs", ("to_settle",), lambda row: row["to_settle"] or ""),
}
_VERDICT_MARK = _Column("", (), lambda row: VERDICT_MARKS.get(row["verdict"], ""))
_COSTS = {"cost", "speed", "memory"}


def own_table(
    studies: Mapping[str, Study],
    sweeps: Names = None,
    metric_names: Names = None,
    columns: Names = None,
    against: str | None = None,
    labels: Labels | None = None,
    split: str = "dev",
    margin: float | None = None,
) -> Table:
    """Return the rows of the `sweeps`, or all, with the `studies` side by side by their headings.

    The numbers are those of each study's Table 3, unless the rows are `against` another. A
    `margin` replaces the first metric's.
    """
    first, *others = as_list(metric_names) or [BLEU.name]
    chosen = choose_metric(first, margin), *map(choose_metric, others)
    metrics = [
        each for at, each in enumerate(chosen) if each.name not in [m.name for m in chosen[:at]]
    ]
    words = (word.strip() for each in as_list(columns) for word in each.split(","))
    columns = as_list([*filter(None, words)] or _DEFAULT_COLUMNS)
    layout = list(_layout(columns, metrics, studies.values()))
    shown = list(dict.fromkeys(column.metric for column in layout if column.metric))
    sides = select(studies, as_list(sweeps), shown or metrics, against, labels or {}, split)
    keys = list(dict.fromkeys(key for side in sides for key in side.shown))
    rows = [next(side.shown[key] for side in sides if key in side.shown) for key in keys]
    references, names = _names(keys, rows)
    has_costs = not _COSTS.isdisjoint(columns)
    notes = list(_notes_on_rows(sides, names, has_costs=has_costs))
    marked = [names[key] + MARK * (names[key] in dict(notes)) for key in keys]
    spans, header, texts = zip(("", "variant", marked), *_cells(sides, layout, keys), strict=True)
    caption = _scores_caption(sides, shown)
    tested = [each for each in columns if each in _OF_A_METRIC and each != "score"]
    if tested and references:
        caption += _tests_caption(sides, metrics, references, with_marks="verdict" not in tested)
    return Table(
        " ".join([*caption, *_signature(sides, shown)]),
        _frame(sides, layout, keys),
        pd.DataFrame(zip(*texts, strict=True), columns=header),
        text_columns=[name for name in header if name.endswith(("variant", "verdict", "needs"))],
        groups=[row["group"] for row in rows] if len({r["group"] for r in rows}) > 2 else (),
        warnings=[
            *_warnings(sides, has_costs=has_costs),
            *(f"{MARK} {note}" for note in formatting.by_note(notes)),
        ],
        spans=spans,
    )


def writer_for(path: Path) -> Callable[[Table], None]:
    """Return what writes a table to this file, in the format that its ending names."""
    if (to_text := _WRITERS.get(path.suffix.lower())) is None:
        raise UserError(f'"{path}" names no format; end it in one of {", ".join(_WRITERS)}')
    return lambda table: write_text(path, to_text(table), durable=False)


def _layout(
    columns: list[str], metrics: Sequence[Metric], studies: Iterable[Study]
) -> Iterator[_Column]:
    """Yield a study's columns. Each metric's stand together, where the first of them is named."""
    swept = {key for study in studies for g in study.grids() for row in g.variants for key in row}
    settings = [key for key in (*swept, *DEFAULTS) if key != "seed"]
    known = SHIPPED | {metric.name: metric for metric in metrics}
    keys = {spelling: key for key in settings for spelling in (short_key(key), key)}
    of_a_metric = [name for name in columns if name in _OF_A_METRIC]
    for name in columns:
        if name in _OF_A_MODEL:
            yield _OF_A_MODEL[name]
        elif name in of_a_metric[:1]:
            yield from (column for each in metrics for column in _of(each, of_a_metric))
        elif metric := known.get(name) or known.get(plain_name(name)):
            yield from _of(metric, ["score"])
        elif name in keys:
            yield _setting(keys[name])
        elif name not in of_a_metric:
            advice = suggest(name, [*_OF_A_MODEL, *_OF_A_METRIC])
            raise UserError(f'unknown column "{name}"; {advice} (or name a metric or a config key)')


def _of(metric: Metric, names: Sequence[str]) -> Iterator[_Column]:
    for name in names:
        column = _OF_A_METRIC[name]
        yield column._replace(heading=column.heading.format(metric.label), metric=metric)
        if name == "delta" and "verdict" not in names:
            yield _VERDICT_MARK._replace(metric=metric)


def _setting(key: str) -> _Column:
    return _Column(short_key(key), (key,), lambda row: formatting.setting(row.get(key)))


def _rows_for(side: Side, column: _Column, keys: Sequence[RowKey]) -> list[Row | None]:
    rows = side.rows[column.metric.name] if column.metric else side.shown
    return [rows.get(key) for key in keys]


def _frame(sides: Sequence[Side], layout: Sequence[_Column], keys: list[RowKey]) -> pd.DataFrame:
    """Return the unrounded numbers under Table 3's names, each after its study's heading."""
    numbers: dict[str, list[Any]] = {
        "label": [key.label for key in keys],
        "against": [key.against for key in keys],
    }
    for side in sides:
        prefix = f"{side.heading} " * (len(sides) > 1)
        for column in (
            _Column("", ("variant", "seeds"), str),
            *layout,
            _Column("", ("note",), str),
        ):
            names = columns_of(column.metric) if column.metric else {}
            rows = _rows_for(side, column, keys)
            for name in column.numbers:
                numbers[prefix + names.get(name, name)] = [row and row.get(name) for row in rows]
    return pd.DataFrame(numbers)


def _cells(
    sides: Sequence[Side], layout: Sequence[_Column], keys: Sequence[RowKey]
) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each column's study, heading and texts. What the studies share comes first, once."""

    def texts(side: Side, column: _Column) -> list[str]:
        return [column.text(row) if row else "" for row in _rows_for(side, column, keys)]

    def is_shared(column: _Column) -> bool:
        same = all(texts(side, column) == texts(sides[0], column) for side in sides)
        return len(sides) > 1 and not column.metric and same

    shared = [column for column in layout if is_shared(column)]
    yield from (("", column.heading, texts(sides[0], column)) for column in shared)
    for side in sides:
        span = side.heading if len(sides) > 1 or side.heading != side.results.study.name else ""
        yield from ((span, c.heading, texts(side, c)) for c in layout if c not in shared)


def _names(keys: Sequence[RowKey], rows: Sequence[Row]) -> tuple[list[str], dict[RowKey, str]]:
    """Return what the differences are from, and the rows' names, which mention any other row."""
    rungs = [key for key, row in zip(keys, rows, strict=True) if row["design"] == "ladder"]
    names = {key: "+ " * (key in rungs) + key.label for key in keys}
    from_above = {key for above, key in pairwise(keys) if key.against == above.label}
    steps = from_above & {*rungs} if from_above >= {*rungs[1:]} else set()
    rest = [key for key in keys if key not in steps]
    references = Counter(key.against for key in rest if key.against)
    usual = max(references, key=references.__getitem__, default=None)
    others = [key for key in rest if key.against not in (None, usual)]
    names |= {key: f"{names[key]} vs {key.against}" for key in others}
    sources = [usual] * bool(usual) + ['the row named after "vs"'] * bool(others)
    if steps:
        sources.append("the row above" + " for a row with +" * bool(sources))
    return [source for source in sources if source], names


def _notes_on_rows(
    sides: Sequence[Side], names: Mapping[RowKey, str], *, has_costs: bool
) -> Iterator[tuple[str, str]]:
    for side in sides:
        for key, row in side.shown.items():
            if note := row["note"] if has_costs else formatting.note_on_scores(row):
                yield names[key], note + f" ({side.heading})" * (len(sides) > 1)


def _warnings(sides: Sequence[Side], *, has_costs: bool) -> Iterator[str]:
    for side in sides:
        warnings = side.results.data_warnings()
        if worst := most_blank(list(side.shown.values())):
            warnings.append(f"Up to {worst['blank_share']:.1%} of a row's translations are blank.")
        if has_costs and (facts := mixed_provenance(*side.results.variants)):
            warnings.append(f"Runs differ in {listed(facts)}, so their costs are not alike.")
        yield from (f"{side.heading}: " * (len(sides) > 1) + warning for warning in warnings)


def _scores_caption(sides: Sequence[Side], metrics: Sequence[Metric]) -> list[str]:
    seeds = sorted(row["seeds"] for side in sides for row in side.shown.values() if row["seeds"])
    counts = " to ".join(map(str, dict.fromkeys(seeds[:1] + seeds[-1:])))
    how = "one seed" if counts == "1" else f"mean ± standard deviation over {counts} seeds"
    what = listed([metric.long_name for metric in metrics]) or "The models"
    what = what.replace(PERPLEXITY.long_name, "Perplexity") if metrics[:1] == [PERPLEXITY] else what
    where = [s.results.set_description + f" for {s.heading}" * (len(sides) > 1) for s in sides]
    sentences = [f"{what} on {listed(where)}: {how}."]
    for side in sides:
        if tuned := {short_key(key): None for row in side.shown.values() for key in row["tuned"]}:
            which = (
                "Every row" if all(row["tuned"] for row in side.shown.values()) else "A tuned row"
            )
            of = f" for {side.heading}" * (len(sides) > 1)
            sentences.append(f"{which}{of} has its own best {listed([*tuned])}.")
    if any(row["design"] == "ladder" for side in sides for row in side.shown.values()):
        sentences.append("A row with + adds its change to those above it.")
    return sentences


def _tests_caption(
    sides: Sequence[Side], metrics: Sequence[Metric], references: list[str], *, with_marks: bool
) -> list[str]:
    rows = [row for side in sides for row in side.shown.values()]
    source = f"Differences are from {', or from '.join(references)}"
    if not any(row["delta_low"] is not None for row in rows):
        return [f"{source}. They have no interval or verdict, which take more seeds."]
    better, worse, same, unclear = (
        f"{mark} {verdict}" if with_marks else verdict for verdict, mark in VERDICT_MARKS.items()
    )
    verdicts = [f"{better} or {worse} (p < {ALPHA}, with Dunnett's correction within each sweep)"]
    if any(0 < row["seeds"] < MIN_SEEDS for row in rows):
        unclear += f", as is any difference with under {MIN_SEEDS} seeds on a side"
    first = next(row["label"] for row in rows if not row["against"])
    if margins := [formatting.margin(each, first) for each in metrics if each.margin is not None]:
        verdicts.append(f"{same} (the 90% interval lies within {', or '.join(margins)})")
    sentences = [
        f"{source}, with 95% intervals from a t-test over seeds and paired sentences.",
        f"Verdicts: {'; '.join([*verdicts, unclear])}.",
    ]
    for side in sides:
        looks = sorted({look for row in side.shown.values() for look in row["looks"]})
        if len(looks) > 1:
            which = f"Those for {side.heading}" if len(sides) > 1 else "They"
            sentences.append(f"{which} allow for looks at {listed([*map(str, looks)])} seeds.")
    return sentences


def _signature(sides: Sequence[Side], metrics: Sequence[Metric]) -> list[str]:
    variants = [variant for side in sides for variant in side.results.variants]
    of_bleu = sorted({each for variant in variants for each in variant.signatures})
    signed = {
        metric.label: [signature_for(metric, each) or "" for each in of_bleu] for metric in metrics
    }
    found = [
        f"{label} {listed([*dict.fromkeys(own)])}" for label, own in signed.items() if any(own)
    ]
    return [f"sacreBLEU's signature: {'; '.join(found)}."] if found else []
