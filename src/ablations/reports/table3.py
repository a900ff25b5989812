"""Table 3 in the paper's shape, and its other views: the tests, each dev set, and pivots."""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import pandas as pd

from ablations.config.identity import differences, short_key
from ablations.metrics import BLEU, PERPLEXITY, Metric
from ablations.reports import formatting, paper
from ablations.reports.factors import Crossing, crossing
from ablations.reports.formatting import MARK, Row, fill
from ablations.reports.frame import columns_of
from ablations.reports.results import Results
from ablations.reports.variants import mixed_provenance
from ablations.reports.writers import TERMINAL_WIDTH, Table, split_columns
from ablations.stats.verdicts import MIN_SEEDS, NO_DIVERGENCE

Columns = dict[str, list[str]]

_PAPERS_SETTINGS = {
    **{"model.layers": "N", "model.d_model": "d_model", "model.d_ff": "d_ff", "model.heads": "h"},
    **{"model.d_k": "d_k", "model.d_v": "d_v", "model.dropout": "P_drop"},
    **{"train.label_smoothing": "ε_ls", "train.steps": "steps"},
}
_PAPERS_NOTE = (
    "Paper: Vaswani et al. (2017), Table 3; WMT14, one run a row, tokenised BLEU. "
    "Compare differences from base, not scores."
)
_OTHER = "other changes"
_COSTS = ("params", "cost")
_REMARK_WIDTH = 20  # that of an interval


def table3(results: Results) -> Table:
    rows, settings, scores = results.rows(), _settings(results), _scores(results)
    groups, labels = [formatting.group(row) for row in rows], _labels(results)
    settings |= {name: column for name, column in _tuned(results).items() if name not in settings}
    table = Table(
        f'Table 3 of the study "{results.study.name}", on {results.set_description}',
        results.frame,
        _cells({"group": groups} | labels | settings | scores),
        text_columns=("group", "variant", *labels, _OTHER, "verdict"),
        groups=groups,
        warnings=[*results.warnings(rows), *_footnotes(results)],
        notes=_notes(results),
    )
    varied = {name: column for name, column in settings.items() if any(column[1:])}
    first_of_group = ["" if group == above else group for above, group in pairwise(["", *groups])]
    short = _for_terminal(table, {"group": first_of_group} | varied | scores)
    if labels or _tuned(results) or len(split_columns(short, TERMINAL_WIDTH)) > 1:
        # A name says what the settings would, and the verdict must be in the first grid.
        names = {"variant": [formatting.name(row) for row in rows]} | _tuned(results)
        costs = {name: scores.pop(name) for name in _COSTS}
        for count in (2, 1, 0):  # the files have the costs that there is no room for
            short = _for_terminal(table, names | scores | dict([*costs.items()][:count]))
            if len(split_columns(short, TERMINAL_WIDTH)) == 1:
                break
    return replace(table, for_terminal=short)


def rows_table(results: Results, rows: Sequence[int], title: str) -> Table:
    """Return these rows by their names, each with its own note, in the leading metric alone."""
    every = results.rows()
    columns = {"variant": [formatting.name(row) for row in every], **_tuned(results)}
    columns["seeds"] = [str(row["seeds"]) for row in every]
    columns |= {name: column for name, column in _scores(results).items() if name in _COSTS}
    columns[results.metric.label] = [formatting.score(row) for row in every]
    columns |= _tests(results, results.metric)
    columns["needs"] = [row["to_settle"] or "" for row in every]
    columns["note"] = [formatting.note_on_scores(row) for row in every]
    unlike = [row for row in rows if mixed_provenance(results.variants[row], results.variants[0])]
    for row in unlike:
        columns["cost"][row] += MARK * bool(columns["cost"][row])
    cost_note = (
        f"{MARK} It ran with other hardware, precision or threads, so its cost is not alike."
    )
    del columns["p"]
    return Table(
        f"{title}, on {results.set_description}",
        results.frame.iloc[list(rows)],
        _cells({name: [column[row] for row in rows] for name, column in columns.items()}),
        text_columns=("variant", "verdict", "needs", "note"),
        groups=[every[row]["group"] for row in rows],
        warnings=[cost_note] * bool(unlike),
    )


def beside_the_paper(results: Results) -> Table:
    """Return the rows of Table 3 that the paper has too, in the paper's columns."""
    every = results.rows()
    rows = [row for row in results.once_each() if every[row]["paper_bleu"]]
    groups = [formatting.group(row) for row in every]
    columns = {"group": groups} | _settings(results) | _scores(results)
    columns["verdict"] = [row["verdict"] or "" for row in every]
    del columns["n"], columns["cost"], columns["needs"]
    return Table(
        f"Table 3, on {results.set_description}",
        results.frame.iloc[rows],
        _cells({name: [column[row] for row in rows] for name, column in columns.items()}),
        text_columns=("group", _OTHER, "verdict"),
        groups=[groups[row] for row in rows],
        notes=["A blank setting is as in base.", _PAPERS_NOTE],
    )


def differences_table(results: Results) -> Table:
    """Return each difference from base with its p-values, in every metric."""
    rows, (first, *others) = results.rows(), results.metrics
    tested = ["delta", "delta_low", "delta_high", "p", "p_adj", "verdict", "to_settle"]
    # Scripts rely on the order up to the note.
    csv_columns = ["group", "variant", "seeds", *(columns_of(BLEU)[name] for name in tested)]
    csv_columns += [columns_of(PERPLEXITY)[name] for name in ("score", "score_sd", *tested)]
    csv_columns += ["data", "note", "label", "against"]
    for metric in results.in_column_order():
        further = (
            ["remark"]
            if metric.name in paper.DECIMALS
            else ["score", "score_sd", *tested, "remark"]
        )
        csv_columns += [columns_of(metric)[name] for name in further]
    first_tests, other_tests = _tests(results, first), {}
    for metric in others:
        other_tests[metric.label] = [formatting.score(row) for row in results.rows(metric)]
        other_tests |= _tests(results, metric, prefix=f"{metric.label} ")
    names = {"variant": [formatting.name(row) + formatting.mark(row) for row in rows]}
    groups = [formatting.group(row) for row in rows]
    cells = _cells({"group": groups} | names | first_tests | other_tests)
    method = (
        "Intervals are per row; p_adj is Dunnett's correction within the row's own sweep. "
        f"{formatting.same(*results.metrics)}"
    )
    table = Table(
        f'{results.differences_title} in "{results.study.name}": {results.set_description}',
        results.frame[csv_columns],
        cells,
        text_columns=[
            "group",
            "variant",
            *(name for name in cells.columns if name.endswith("verdict")),
        ],
        groups=groups,
        warnings=[*results.warnings(rows), *_footnotes(results)],
        notes=[method, *_power(results), formatting.needs_note(results.split)],
    )
    # In the terminal it follows Table 3, and need not repeat that.
    adjusted = {f"{first.label} p_adj": first_tests["p_adj"]}
    short = _for_terminal(table, names | adjusted | other_tests)
    return replace(table, for_terminal=replace(short, warnings=[], notes=[method]))


def dev_sets_table(results: Results) -> Table | None:
    """Return each row's score on each set, which is what published scores compare with."""
    if not results.dev_sets:
        return None
    rows, metric = results.rows(), results.metric
    columns = {name: f"{metric.name}_{name}" for name in results.dev_sets} | {"all": metric.name}
    cells = {"variant": [row["label"] + formatting.mark(row) for row in rows]}
    cells |= {name: [formatting.value(row, c) for row in rows] for name, c in columns.items()}
    return Table(
        f'{metric.label} on each dev set in "{results.study.name}": {results.data}',
        results.frame[["group", "variant", "seeds", *columns.values(), "note"]],
        pd.DataFrame(cells),
        text_columns=["variant"],
        groups=[formatting.group(row) for row in rows],
        warnings=[*results.warnings(rows), *_footnotes(results)],
        notes=["Means over seeds. The verdicts are on all the sets together."],
    )


def pivots(results: Results) -> dict[str, Table]:
    """Return a table for each sweep that is a grid of two factors, by the sweep's name."""
    grids = {sweep: crossing(results, rows) for sweep, rows in results.sweeps().items() if sweep}
    return {sweep: _pivot(results, sweep, grid) for sweep, grid in grids.items() if grid}


def _cells(columns: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Return the columns as a frame, without those that are empty throughout."""
    return pd.DataFrame({name: column for name, column in columns.items() if any(column)})


def _for_terminal(table: Table, columns: Columns) -> Table:
    """Return the table with these columns, made narrow.

    A verdict's remark goes under its interval. Without a column of groups, each gets a line above.
    """
    lines = []
    headed = () if "group" in columns else table.group_starts()
    for row, texts in enumerate(zip(*columns.values(), strict=True)):
        line, interval = dict(zip(columns, texts, strict=True)), ""
        below: dict[int, dict[str, str]] = defaultdict(dict)
        for name in columns:
            interval = name if name.startswith("Δ") else interval
            if name.endswith("verdict"):
                line[name], _, remark = line[name].partition(": ")
                for depth, words in enumerate(textwrap.wrap(remark, _REMARK_WIDTH)):
                    below[depth][interval] = words
        if row in headed:
            lines.append({"variant": f"{table.groups[row]}:"})
        lines += [line, *below.values()]
    cells = _cells({name: [line.get(name, "") for line in lines] for name in columns})
    return replace(table, cells=cells, groups=())


def _labels(results: Results) -> Columns:
    """Return the names that sweeps gave their rows, and each one's reference if it is not base."""
    variants = results.variants
    columns = {
        "label": [each.own_label or "" for each in variants],
        "against": [variants[each.against].label if each.against else "" for each in variants],
    }
    return {name: column for name, column in columns.items() if any(column)}


def _tuned(results: Results) -> Columns:
    """Return the value of each tuned or matched key, in base and in the rows of its sweep."""
    variants = results.variants
    return {
        short_key(key): [
            formatting.setting(each.config.flat().get(key))
            if key in (*each.tuned, *each.matched) or not row
            else ""
            for row, each in enumerate(variants)
        ]
        for key in dict.fromkeys(key for each in variants for key in (*each.tuned, *each.matched))
    }


def _settings(results: Results) -> Columns:
    """Return the paper's columns of settings, blank where as in base, and one for all others."""
    base, *others = results.variants
    shown = [base.config.flat(), *(differences(base.config, each.config) for each in others)]
    for values, each in zip(shown, results.variants, strict=True):
        if len(set(each.config.model.depths)) > 1:  # the other changes give its depths
            values.pop("model.layers", None)
    columns = {
        name: [formatting.setting(values[key]) if key in values else "" for values in shown]
        for key, name in _PAPERS_SETTINGS.items()
    }
    columns[_OTHER] = [
        formatting.settings({k: v for k, v in each.changes.items() if k not in _PAPERS_SETTINGS})
        for each in results.variants
    ]
    return columns


def _scores(results: Results) -> Columns:
    rows, (first, *others) = results.rows(), results.metrics
    others = [other for other in others if other.name in paper.DECIMALS]
    columns = {
        "n": [f"{row['seeds']}{formatting.mark(row)}" for row in rows],
        "params": [formatting.params(row["params"]) for row in rows],
        "cost": [formatting.duration(row["device_seconds"]) for row in rows],
        **{other.label: [formatting.number(row[other.name]) for row in rows] for other in others},
        first.label: [formatting.score(row) for row in rows],
        **_tests(results, first),
    }
    del columns["p"], columns["p_adj"]
    labels = {metric.name: metric.label for metric in results.metrics}
    for name, decimals in paper.DECIMALS.items():
        scores = [row[f"paper_{name}"] for row in rows]
        columns[f"paper {labels[name]}"] = [fill("{:.{}f}", score, decimals) for score in scores]
    return columns


def _tests(results: Results, metric: Metric, prefix: str = "") -> Columns:
    rows = results.rows(metric)
    return {
        f"Δ{metric.label} [95%]": [formatting.difference(row) for row in rows],
        f"{prefix}p": [formatting.p_value(row["p"]) for row in rows],
        f"{prefix}p_adj": [formatting.p_value(row["p_adj"]) for row in rows],
        f"{prefix}verdict": [formatting.verdict(row) for row in rows],
        f"{prefix}needs": [formatting.needs(row) for row in rows],
    }


def _footnotes(results: Results) -> list[str]:
    """Explain the marked rows, naming together those that have the same note."""
    notes = ((row["label"], row["note"]) for row in results.rows())
    footnotes = [f"{MARK} {note}" for note in formatting.by_note(notes)]
    to_settle = results.frame[[columns_of(metric)["to_settle"] for metric in results.metrics]]
    if to_settle.isin([NO_DIVERGENCE]).any(axis=None):
        footnotes.append(
            "Seeds that did not diverge flatter their side, which leaves a row unclear."
        )
    return footnotes


def _power(results: Results, rows: Sequence[Row] | None = None) -> list[str]:
    """Say what the study could have found, and which intervals allow for repeated looks."""
    notes = formatting.detectable(rows or results.rows(), results.metric.label)
    if looks := {look for variant in results.variants[1:] for look in variant.looks}:
        notes.append(
            "Rows that were settled have wider intervals, which allow for looks at "
            f"{', '.join(map(str, sorted(looks)))} seeds."
        )
    return notes


def _notes(results: Results) -> list[str]:
    rows, metric, base = results.rows(), results.metric, results.variants[0].config.flat()
    shown = {key: base[key] for key in (*_PAPERS_SETTINGS, *results.varied_keys()) if key in base}
    others = ", or from the row that it is against" * any(v.against for v in results.variants)
    method = (
        f"Ours: mean ± standard deviation over n seeds. Δ{metric.label} is from base{others}, with "
        f"a 95% interval for seed noise and the choice of sentences. {formatting.same(metric)} "
        f"A verdict needs {MIN_SEEDS} seeds. Cost: a run's training time × its devices."
    )
    if facts := mixed_provenance(*results.variants):
        method += f" Runs differ in {' and '.join(facts)}, so their costs are not alike."
    notes = [f"A blank setting is as in base: {formatting.settings(shown)}", method]
    notes += _power(results)
    if results.dev_sets and rows[0]["score"] is not None:
        own = (
            f"{name} {formatting.value(rows[0], f'{metric.name}_{name}')}"
            for name in results.dev_sets
        )
        notes.append(f"Base's {metric.label} on each dev set: {', '.join(own)}.")
    if any(row["to_settle"] not in (None, NO_DIVERGENCE) for row in rows):
        notes.append(formatting.needs_note(results.split))
    if results.mirrors_the_paper:
        notes.append(_PAPERS_NOTE)
    if metric.code:
        notes.append(f"{metric.label} is the mean over sentences of {metric.code}.")
    signatures = {signature for variant in results.variants for signature in variant.signatures}
    notes += [f"sacreBLEU {signature}" for signature in sorted(signatures)]
    if results.stale:
        notes.append(
            f"Left out as stale (other recipe version, data or code): {results.stale} record(s)."
        )
    return notes


def _pivot(results: Results, sweep: str, grid: Crossing) -> Table:
    def cell(row: Row) -> str:
        verdict = "base" if row["label"] in ("base", "tuned base") else row["verdict"]
        return " ".join(filter(None, [formatting.score(row), verdict, formatting.mark(row)]))

    def notes_of(points: Sequence[Row | None]) -> str:
        return "; ".join(
            f"{row['variant']}: {row['note']}" for row in points if row and row["note"]
        )

    rows = results.rows()
    points = [[None if index is None else rows[index] for index in line] for line in grid.rows]
    header = [f"{grid.across.name}={label}" for label in grid.across.labels()]
    scores = [[row and row["score"] for row in line] for line in points]
    frame = pd.DataFrame(scores, columns=header, dtype="float64")
    frame = frame.assign(data=results.data, note=[notes_of(line) for line in points])
    cells = pd.DataFrame([[cell(r) if r else "" for r in line] for line in points], columns=header)
    for each in (frame, cells):
        each.insert(0, grid.down.name, grid.down.labels())

    shown = [row for line in points for row in line if row]
    warnings = results.warnings(shown)
    if notes := notes_of(shown):
        warnings.append(f"{MARK} {notes}.")
    fixed = "".join(f", {formatting.settings({key: value})}" for key, value in grid.fixed.items())
    return Table(
        f'{results.metric.label} in the sweep "{sweep}"{fixed}: {results.set_description}',
        frame,
        cells,
        text_columns=list(cells.columns),
        warnings=warnings,
        notes=[
            "Mean ± standard deviation over seeds, and the verdict against base.",
            *_power(results, shown),
        ],
    )
