"""Main effects and interactions: of a factorial design, and of any grid of two factors."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import pandas as pd

from ablations.reports import formatting
from ablations.reports.factors import Crossing, Factor, crossing, level_of
from ablations.reports.judging import margin_of, row_to_judge, to_frame
from ablations.reports.results import Results
from ablations.reports.writers import Table
from ablations.stats import verdicts

_CSV_COLUMNS = "effect kind seeds delta delta_low delta_high p p_adj verdict remark metric data"


class Effect(NamedTuple):
    name: str
    kind: str
    weights: dict[int, float]
    """It is this sum of the scores of Table 3's rows."""


def effects(results: Results, *, of_grids: bool = True) -> dict[str, Table]:
    """Return a table for each sweep that has effects to show, by the sweep's name."""
    tables = {}
    for sweep, rows in results.sweeps().items():
        if results.variants[rows[0]].design == "factorial":
            found = list(_of_a_factorial(results, rows))
        elif of_grids and sweep and (grid := crossing(results, rows)):
            found = list(_of_a_grid(results, grid))
        else:
            continue
        if found and (table := _table(results, sweep, found)):
            tables[sweep] = table
    return tables


def _of_a_factorial(results: Results, rows: list[int]) -> Iterator[Effect]:
    base, others = results.base_and_others(rows)
    subsets = {frozenset[str](): base} | {frozenset(results.variants[r].factors): r for r in others}
    names = max((results.variants[row].factors for row in others), key=len)
    if len(subsets) < 2 ** len(names):  # each effect is a mean over all of them
        return
    for size, kind in ((1, "main effect"), (2, "interaction")):
        share = 2.0 ** (size - len(names))  # it is a mean over the other changes, on and off
        for chosen in combinations(names, size):
            weights = {row: share * (-1) ** len({*chosen} - has) for has, row in subsets.items()}
            yield Effect(" × ".join(chosen), kind, weights)


def _of_a_grid(results: Results, grid: Crossing) -> Iterator[Effect]:
    """Yield a difference of differences for each point, from base's levels or else the first."""

    def steps(factor: Factor) -> Iterator[tuple[int, int, str]]:
        usual, labels = level_of(results, 0, factor.keys), factor.labels()
        start = factor.levels.index(usual) if usual in factor.levels else 0
        for end in (end for end in range(len(labels)) if end != start):
            yield start, end, f"{factor.name} {labels[start]} → {labels[end]}"

    for (i, k, down), (j, m, across) in product(steps(grid.down), steps(grid.across)):
        corners = grid.rows[k][m], grid.rows[k][j], grid.rows[i][m], grid.rows[i][j]
        signs = zip(corners, (1.0, -1.0, -1.0, 1.0), strict=True)
        if len(weights := {row: sign for row, sign in signs if row is not None}) == 4:
            yield Effect(f"{down} × {across}", "interaction", weights)


def _table(results: Results, sweep: str, found: list[Effect]) -> Table | None:
    metric, base, all_rows = results.metric, results.variants[0], results.rows()
    involved = sorted({row for effect in found for row in effect.weights})
    if not base.runs:
        return None
    judged = verdicts.judge_contrasts(
        {row: row_to_judge(results.variants[row], base, metric) for row in involved},
        [
            verdicts.Contrast(e.weights, e.kind == "interaction" and len(e.weights) == 4)
            for e in found
        ],
        margin=margin_of(metric, base),
        higher_is_better=metric.higher_is_better,
    )
    if not judged:
        return None
    frame = to_frame(judged, range(len(found)), results.split).assign(
        effect=[effect.name for effect in found],
        kind=[effect.kind for effect in found],
        seeds=[judged[index].seeds if index in judged else 0 for index in range(len(found))],
        metric=metric.name,
        data=results.data,
    )
    rows = [row | {"decimals": all_rows[0].get("decimals", 2)} for row in formatting.rows_of(frame)]
    cells = {
        "effect": frame["effect"],
        "n": frame["seeds"].astype(str),
        f"Δ{metric.label} [95%]": map(formatting.difference, rows),
        "p_adj": [formatting.p_value(row["p_adj"]) for row in rows],
        "verdict": map(formatting.verdict, rows),
    }
    shown = [all_rows[row] for row in involved]
    marked = [f"{row['label']}: {row['note']}" for row in shown if row["note"]]
    notes = ["An interaction is what two changes give together, beyond the sum of what each gives."]
    if found[0].kind == "main effect":
        notes.insert(0, "Effects are means over every setting of the other changes.")
    return Table(
        f'Effects in the sweep "{sweep}": {results.set_description}',
        frame[_CSV_COLUMNS.split()],
        pd.DataFrame({name: list(column) for name, column in cells.items()}),
        text_columns=("effect", "verdict"),
        groups=list(frame["kind"]),
        warnings=[*results.warnings(shown), *[f"{'; '.join(marked)}."] * bool(marked)],
        notes=[" ".join([*notes, "n counts the seeds that all of an effect's rows have."])],
    )
