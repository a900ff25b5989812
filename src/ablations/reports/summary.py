"""A study's answer in plain sentences: what mattered, what did not, and what is still open."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ablations.metrics import BLEU
from ablations.reports import formatting
from ablations.reports.effects import effects
from ablations.reports.findings import findings
from ablations.reports.formatting import Row, fill, listed
from ablations.reports.results import Results, blank_warnings
from ablations.stats.sequential import MAX_SEEDS
from ablations.stats.verdicts import MIN_SEEDS, NO_DIVERGENCE, SET_TOO_SMALL, TOO_FEW_SEEDS

_MOST_NAMED = 6


class Statement(NamedTuple):
    topic: str
    sentences: Sequence[str]


def summary(results: Results) -> list[Statement]:
    """Return the answer in the metric that the results lead with. Each model counts once."""
    every, metric = results.rows(), results.metric
    base, *rows = (every[row] for row in results.main_rows)
    note = fill(" ({})", base["note"])
    if not base["seeds"]:
        return [Statement("Base", [f"Base has no finished run{note}, so nothing can be compared."])]
    score = f"{formatting.score(base)} {metric.long_name}"
    seeds = _count(base["seeds"], "seed")
    said = {
        "Base": [f"Base has {score} on {results.set_description}, over {seeds}{note}."],
        "Caution": [*blank_warnings([base, *rows]), *_decoded_otherwise(results)],
        "What mattered": [*_mattered(results, rows), *_main_effects(results)],
        "What did not": [*_did_not_matter(results, rows)],
        "Still open": [*_still_open(results, rows)],
        "The paper": [*_the_paper(results)],
    }
    return [Statement(topic, sentences) for topic, sentences in said.items() if sentences]


def _mattered(results: Results, rows: Sequence[Row]) -> Iterator[str]:
    has_others = any(variant.against for variant in results.variants)
    for verdict in ("better", "worse"):
        if found := [row for row in rows if row["verdict"] == verdict]:
            found.sort(key=lambda row: -abs(row["delta"]))
            names = [_with_difference(row, formatting.note_on_scores(row)) for row in found]
            than = "" if has_others else " than base"
            yield f"{_rows(len(found))} {verdict}{than}: {listed(names, _MOST_NAMED)}."
    if rows and not any(row["verdict"] in ("better", "worse") for row in rows):
        yield "No row has been shown to be better or worse."


def _main_effects(results: Results) -> Iterator[str]:
    """A factorial design asks for each change's mean effect, more than for any of its rows."""
    decimals = results.rows()[0].get("decimals", 2)
    for sweep, table in effects(results, of_grids=False).items():
        found = [
            f"{row['effect']} ({formatting.number(row['delta'], '+', decimals)}, {row['verdict']})"
            for row in formatting.rows_of(table.frame)
            if row["verdict"] in ("better", "worse") or row["kind"] == "main effect"
            if row["delta"] is not None
        ]
        if found:
            yield f'The mean effects in "{sweep}" are {listed(found, _MOST_NAMED)}.'


def _decoded_otherwise(results: Results) -> Iterator[str]:
    every = results.rows()
    names = [
        _with_difference(every[row], every[row]["verdict"])
        for row, twin in results.redecoded.items()
        if every[row]["verdict"] not in (None, every[twin]["verdict"])
    ]
    if names:
        yield f"Decoding the same models otherwise changes verdicts: {listed(names, _MOST_NAMED)}."


def _did_not_matter(results: Results, rows: Sequence[Row]) -> Iterator[str]:
    if found := [row for row in rows if row["verdict"] == "same"]:
        margin = formatting.margin(results.metric)
        yield f"{_rows(len(found))} the same, within {margin}: {_names(found)}."
    elif any(row["verdict"] == "unclear" for row in rows):
        yield "No row has been shown to make no difference."


def _still_open(results: Results, rows: Sequence[Row]) -> Iterator[str]:
    """Say what each row without a verdict would take."""
    unclear = [row for row in rows if row["verdict"] == "unclear"]
    counted = [row for row in unclear if row["seeds_needed"] and row["to_settle"] != TOO_FEW_SEEDS]
    counted.sort(key=lambda row: row["seeds_needed"])
    if near := [row for row in counted if row["seeds_needed"] <= MAX_SEEDS]:
        names = [f"{formatting.name(row)} ({row['seeds_needed']} seeds)" for row in near]
        yield f"More seeds would likely settle {listed(names, _MOST_NAMED)}."
        if results.split == "dev" and not results.part:
            chosen = results.metric.code.rpartition("-")[0] or results.metric.name
            option = f" --metric {chosen}" * (chosen != BLEU.name)
            yield f"A sweep with --settle{option} adds them."
    needs = {
        f"over {MAX_SEEDS} seeds": counted[len(near) :],
        "more sentences": [r for r in unclear if (r["to_settle"] or "").endswith(SET_TOO_SMALL)],
        f"{MIN_SEEDS} finished seeds on both sides": [
            row for row in unclear if row["to_settle"] == TOO_FEW_SEEDS
        ],
        NO_DIVERGENCE: [
            row
            for row in rows
            if row["to_settle"] == NO_DIVERGENCE
            or (not row["seeds"] and "diverged" in (row["note"] or ""))
        ],
    }
    for what, found in needs.items():
        if found:
            yield f"{_rows(len(found), 'needs', 'need')} {what}: {_names(found)}."
    named = {id(row) for found in (near, *needs.values()) for row in found}
    rest = [row for row in rows if row["verdict"] in (None, "unclear") and id(row) not in named]
    if found := [row for row in rest if not row["seeds"]]:
        yield f"{_rows(len(found), 'has', 'have')} no scores yet: {_names(found)}."
    if found := [row for row in rest if row["seeds"]]:
        yield f"{_rows(len(found), 'has', 'have')} no comparable score: {_names(found)}."


def _the_paper(results: Results) -> Iterator[str]:
    if not results.mirrors_the_paper or (tested := findings(results).cells).empty:
        return
    found = tested["finding"].value_counts()
    verbs = {
        "holds": ("holds", "hold"),
        "reversed": ("is reversed", "are reversed"),
        "unclear": ("is unclear", "are unclear"),
    }
    counts = [
        f"{found[each]} {verbs[each][int(found[each] > 1)]}" for each in verbs if each in found
    ]
    yield f"The study tests {len(tested)} of the paper's conclusions: {listed(counts)}."


def _with_difference(row: Row, remark: str) -> str:
    details = filter(None, [formatting.value(row, "delta", "+"), remark])
    return f"{formatting.name(row)} ({', '.join(details)})"


def _names(rows: Sequence[Row]) -> str:
    return listed([formatting.name(row) for row in rows], _MOST_NAMED)


def _rows(count: int, one: str = "is", several: str = "are") -> str:
    return f"{_count(count, 'row')} {one if count == 1 else several}"


def _count(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
