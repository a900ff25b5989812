"""How a row's numbers are written, the same in every table. What is missing is left empty."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median
from typing import Any

import pandas as pd

from ablations.config.identity import format_value, short_key
from ablations.config.yaml_files import GROUPS
from ablations.metrics import Metric
from ablations.stats.verdicts import NO_DIVERGENCE, POWER, TOO_FEW_SEEDS

Row = dict[str, Any]

MARK = "†"
VERDICT_MARKS = {"better": "▲", "worse": "▼", "same": "≈", "unclear": "?"}
_MOST_SEEDS, _MOST_NAMED = 99, 8


def rows_of(frame: pd.DataFrame) -> list[Row]:
    """Return a frame's rows as dicts, with None for every kind of missing value."""
    values = frame.to_numpy(dtype=object, copy=True)
    values[pd.isna(values)] = None
    return [dict(zip(frame.columns, row, strict=True)) for row in values]


def fill(template: str, *values: Any) -> str:
    """Fill `template` with `values`, or return an empty string if one of them is missing."""
    return "" if any(map(pd.isna, values)) else template.format(*values)


def group(row: Row) -> str:
    if row["sweep"] in GROUPS and row["group"] != "big":
        return f"({row['group']})"
    return "layer types" if row["sweep"] == "layer_types" else row["group"]


def label(row: Row) -> str:
    return "big" if row["sweep"] == "big" and row["paper_bleu"] else row["label"]


def name(row: Row) -> str:
    """Name a row, with the row that it is judged against unless that is base."""
    if row["against"] in (None, "base"):
        return label(row)
    return f"{label(row)} {'added to' if row['design'] == 'ladder' else 'vs'} {row['against']}"


def mark(row: Row) -> str:
    return MARK if row["note"] else ""


def note_on_scores(row: Row) -> str:
    """Return a row's note for a table without costs. Other hardware only rounds otherwise."""
    return ", ".join(part for part in (row["note"] or "").split(", ") if part != "mixed hardware")


def by_note(notes: Iterable[tuple[str, str]]) -> list[str]:
    """Write each note once, after the names of the rows that have it."""
    named = defaultdict(list)
    for label, note in dict.fromkeys(notes):
        named[note].append(label)
    return [f"{listed(labels, _MOST_NAMED)}: {note}." for note, labels in named.items() if note]


def listed(words: Sequence[str], most: int | None = None) -> str:
    """Write `a, b and c`, or `a, b and 5 more`."""
    if most and len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def setting(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else format_value(value)


def settings(values: dict[str, Any]) -> str:
    return " ".join(f"{short_key(key)}={setting(value)}" for key, value in values.items())


def number(value: float | None, sign: str = "", decimals: int = 2) -> str:
    if value is None:
        return ""
    return format(value, sign + (f".{decimals}f" if abs(value) < 1000 else ".3g"))


def decimals_for(scores: pd.Series) -> int:
    """Return the decimals that give scores of an unknown scale four digits."""
    largest = scores.abs().max()
    return max(2, 3 - math.floor(math.log10(largest))) if 0 < largest < math.inf else 2


def value(row: Row, column: str, sign: str = "") -> str:
    return number(row[column], sign, row.get("decimals", 2))


def score(row: Row) -> str:
    """Write the mean over seeds, and the standard deviation if there is one."""
    return " ± ".join(filter(None, [value(row, "score"), value(row, "score_sd")]))


def difference(row: Row) -> str:
    delta, low, high = (value(row, column, "+") for column in ("delta", "delta_low", "delta_high"))
    return f"{delta} [{low}, {high}]" if low else delta


def verdict(row: Row) -> str:
    return ": ".join(filter(None, [row["verdict"], row["remark"]]))


def detectable(rows: Sequence[Row], unit: str = "") -> list[str]:
    """Return a note on the smallest difference that the rows could have shown, if any could."""
    sizes = [row["detectable"] for row in rows if row["detectable"]]
    if not sizes:
        return []
    size = f"{number(median(sizes), '', rows[0].get('decimals', 2))} {unit}".strip()
    where = " in the median row" * (len(sizes) > 1)
    return [
        f"The smallest difference that would be found, {POWER:.0%} of the time, is {size}{where}."
    ]


def p_value(p: float | None) -> str:
    if p is None:
        return ""
    # Truncated, not rounded: 0.0497 decides a verdict, and must not read as 0.050.
    return "<0.001" if p < 0.001 else f"{p:.9f}"[:5]


def needs(row: Row) -> str:
    """Write what would settle an unclear row in a few characters, which `needs_note` explains."""
    to_settle, seeds = row["to_settle"], row["seeds_needed"]
    if to_settle is None:
        return ""
    if seeds is None:
        return MARK if to_settle == NO_DIVERGENCE else "data"
    if to_settle == TOO_FEW_SEEDS:
        return f"{seeds}+"
    return f">{_MOST_SEEDS}" if seeds > _MOST_SEEDS else str(seeds)


def needs_note(split: str) -> str:
    return (
        'Needs: the seeds a side that would likely settle an unclear row; "data" if the '
        f"{'dev' if split == 'dev' else 'test'} set is too small for any number to."
    )


def margin(metric: Metric, reference: str = "base") -> str:
    assert metric.margin is not None
    if metric.margin_is_relative:
        return f"±{100 * metric.margin:g}% of {reference}'s {metric.long_name}"
    return f"±{metric.margin:g} {metric.long_name}"


def same(*metrics: Metric, reference: str = "base") -> str:
    """Say what `same` means in these metrics."""
    margins = [margin(metric, reference) for metric in metrics if metric.margin is not None]
    sentences = [f"Same: the 90% interval lies within {', or '.join(margins)}."] * bool(margins)
    sentences += [
        f"No row is same in {m.label} without --margin." for m in metrics if m.margin is None
    ]
    return " ".join(sentences)


def params(count: int | None) -> str:
    if count is None:
        return ""
    if count < 1e5:
        return f"{count / 1e3:.1f}k"
    return f"{count / 1e6:.2f}M" if count < 1e7 else f"{count / 1e6:.1f}M"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = ("s", 1) if seconds < 1000 else ("m", 60) if seconds < 6000 else ("h", 3600)
    amount = seconds / size
    return f"{amount:.1f}{unit}" if amount < 9.95 else f"{amount:.0f}{unit}"


def truncate(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: letters - 1]}…"
