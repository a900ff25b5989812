"""Table 3 in the paper's shape, and the table of tests that stands behind its verdicts."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ablations.config.identity import differences
from ablations.errors import UserError, suggest
from ablations.reports import cells, narrow
from ablations.reports.cells import Line
from ablations.reports.judging import BLEU_MARGIN, NO_DIVERGENCE, PPL_MARGIN, SEEDS_FOR_A_VERDICT
from ablations.reports.narrow import Columns
from ablations.reports.results import Results, tabulate
from ablations.reports.scored import mixed_facts
from ablations.reports.table import Table, cell
from ablations.store.evaluations import SPLITS
from ablations.store.records import Study

_PAPERS_COLUMNS = {
    **{"model.layers": "N", "model.d_model": "d_model", "model.d_ff": "d_ff", "model.heads": "h"},
    **{"model.d_k": "d_k", "model.d_v": "d_v", "model.dropout": "P_drop"},
    **{"train.label_smoothing": "ε_ls", "train.steps": "steps"},
}
_WRITTEN_ACROSS = ("positions", "window", "layer_types")
"""Sweeps whose rows, on a page, name their change across the settings, as the paper's (E) does."""
_WORDS = ("group", "variant", "verdict", "PPL verdict", "note")
_MOST_NAMED = 8

_SCORES: dict[str, Callable[[Line], str]] = {
    "params": cells.params,
    "cost": lambda line: cells.duration(line["device_seconds"]),
    "PPL": cells.ppl,
    "BLEU": cells.bleu,
    "ΔBLEU [95%]": cells.bleu_difference,
    "verdict": lambda line: line["verdict"] or "",
    "needs": cells.needs,
    "paper PPL": lambda line: cell("{:.2f}", line["paper_ppl"]),
    "paper BLEU": lambda line: cell("{:.1f}", line["paper_bleu"]),
}
_BLEU_TEST: dict[str, Callable[[Line], str]] = {
    "ΔBLEU [95%]": cells.bleu_difference,
    "p": lambda line: cells.p_value(line["p"]),
    "p_adj": lambda line: cells.p_value(line["p_adj"]),
    "verdict": lambda line: line["verdict"] or "",
    "needs": cells.needs,
}
_PPL_TEST: dict[str, Callable[[Line], str]] = {
    "PPL": lambda line: cells.ppl(line, spread=True),
    "ΔPPL [95%]": cells.ppl_difference,
    "PPL p": lambda line: cells.p_value(line["ppl_p"]),
    "PPL p_adj": lambda line: cells.p_value(line["ppl_p_adj"]),
    "PPL verdict": lambda line: line["ppl_verdict"] or "",
    "PPL needs": lambda line: cells.needs(line, "ppl_"),
}


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise UserError(f'unknown split "{split}"; {suggest(split, SPLITS)}')


def build_table(study: Study, split: str = "dev", margin: float = BLEU_MARGIN) -> Table:
    return table3(tabulate(study, split, margin))


def table3(results: Results) -> Table:
    lines = results.lines
    warnings = results.bleu_warnings(lines)
    title = f'Table 3 of the study "{results.study.name}", on {results.where}'
    blank = Table(title, [], [], results.frame, _notes(results, lines), _WORDS, warnings=warnings)
    marked = replace(blank, warnings=[*warnings, *_marks(lines)])
    scores = {"n": [f"{line['seeds']}{cells.mark(line)}" for line in lines]}
    scores |= _columns(_SCORES, lines)
    notes = _columns({"note": lambda line: line["note"] or ""}, lines)
    settings = _settings(results, results.varied())
    return replace(
        _grouped(_explaining_blanks(blank), lines, settings | scores | notes),
        narrow=_narrow(marked, results, lines, scores),
        paged=_paged(_explaining_blanks(marked), results, lines, scores),
    )


def tests_table(results: Results) -> Table:
    """Each difference from base with its p-values, in BLEU and in perplexity."""
    lines = results.lines
    names = """
        group variant seeds delta_bleu delta_low delta_high p p_adj verdict to_settle ppl ppl_sd
        delta_ppl delta_ppl_low delta_ppl_high ppl_p ppl_p_adj ppl_verdict ppl_to_settle data note
    """
    title = f'Differences from base in "{results.study.name}": {results.where}'
    notes = [
        "Intervals are per row; p_adj is Holm's correction within the row's own sweep. Same: the "
        f"interval lies within ±{results.margin:g} BLEU, or ±{PPL_MARGIN:.0%} of base's perplexity."
    ]
    table = Table(title, [], [], results.frame[names.split()], notes, _WORDS, keys=2)
    bleu, ppl = _columns(_BLEU_TEST, lines), _columns(_PPL_TEST, lines)
    variants = {"variant": [line["variant"] + cells.mark(line) for line in lines]}
    in_full = replace(
        table,
        notes=[*notes, cells.needs_note(results.split)],
        warnings=[*results.bleu_warnings(lines), *_marks(lines)],
    )
    adjusted = {"BLEU p_adj": bleu["p_adj"]} if "p_adj" in bleu else {}
    return replace(
        _grouped(in_full, lines, variants | bleu | ppl),
        narrow=narrow.named(table, lines, adjusted | ppl),
    )


def _columns(makers: Mapping[str, Callable[[Line], str]], lines: Sequence[Line]) -> Columns:
    """Without those that are empty throughout."""
    columns = {name: [*map(make, lines)] for name, make in makers.items()}
    return {name: column for name, column in columns.items() if any(column)}


def _settings(results: Results, varied: Sequence[str], left_out: Sequence[int] = ()) -> Columns:
    """The paper's columns and those of `varied`; a cell that is as in base is left blank."""
    base = results.scored[0].row.config
    changes = [base.flat(), *(differences(base, each.row.config) for each in results.scored[1:])]
    changes = [{} if index in left_out else changed for index, changed in enumerate(changes)]
    keys = list(dict.fromkeys([*_PAPERS_COLUMNS, *varied]))
    short = [_PAPERS_COLUMNS.get(key) or cells.short_key(key) for key in keys]
    return {
        name if short.count(name) == 1 and name not in (*_SCORES, *_WORDS) else key: [
            cells.setting(changed[key]) if key in changed else "" for changed in changes
        ]
        for key, name in zip(keys, short, strict=True)
    }


def _grouped(table: Table, lines: Sequence[Line], columns: Columns) -> Table:
    groups = [*map(cells.group, lines)]
    rows = list(zip(groups, *columns.values(), strict=True))
    return replace(table, header=["group", *columns], rows=rows, groups=groups)


def _paged(table: Table, results: Results, lines: Sequence[Line], scores: Columns) -> Table:
    across = _written_across(lines)
    settings = _settings(results, results.varied(sorted({*range(len(lines))} - {*across})))
    for index in across:
        for position, column in enumerate(settings.values()):
            column[index] = "" if position else lines[index]["variant"]
    table = _grouped(table, lines, settings | scores)
    return replace(table, spans=dict.fromkeys(across, range(1, 1 + len(settings))))


def _narrow(table: Table, results: Results, lines: Sequence[Line], scores: Columns) -> Table:
    def layout(across: Sequence[int]) -> narrow.Layout:
        return narrow.Layout(_settings(results, results.varied(), across), across)

    beyond = [i for i in range(len(lines)) if {*results.varied([i])} - _PAPERS_COLUMNS.keys()]
    layouts = [layout([]), layout(_written_across(lines))]
    if len(beyond) < len(lines) - 1:  # else no row would have a column left
        layouts.append(layout(beyond))
    table = replace(table, notes=[_base_in_words(results), *table.notes])
    return narrow.with_settings(table, lines, layouts, scores)


def _written_across(lines: Sequence[Line]) -> list[int]:
    return [index for index, line in enumerate(lines) if line["sweep"] in _WRITTEN_ACROSS]


def _explaining_blanks(table: Table) -> Table:
    return replace(table, notes=["A blank setting is as in base.", *table.notes])


def _base_in_words(results: Results) -> str:
    flat = results.scored[0].row.config.flat()
    keys = dict.fromkeys([*_PAPERS_COLUMNS, *results.varied()])
    settings = " ".join(f"{cells.short_key(key)}={cells.setting(flat[key])}" for key in keys)
    return f"A blank setting is as in base: {settings}"


def _marks(lines: Sequence[Line]) -> list[str]:
    variants: dict[str, dict[str, None]] = defaultdict(dict)
    for line in filter(cells.mark, lines):
        variants[line["note"]][line["variant"]] = None
    marks = []
    for note, names in variants.items():
        more = f" and {len(names) - _MOST_NAMED} more (see the CSV)" * (len(names) > _MOST_NAMED)
        marks.append(f"{cells.MARK} {', '.join([*names][:_MOST_NAMED])}{more}: {note}.")
    if any(NO_DIVERGENCE in (line["to_settle"], line["ppl_to_settle"]) for line in lines):
        marks.append("Seeds that did not diverge flatter their side, which leaves a row unclear.")
    return marks


def _notes(results: Results, lines: Sequence[Line]) -> list[str]:
    runs = [run for each in results.scored for run in each.runs]
    notes = [
        "Ours: mean ± standard deviation over n seeds. ΔBLEU is from base, with a 95% interval for "
        f"seed noise and the choice of sentences. Same: within ±{results.margin:g} BLEU. A verdict "
        f"needs {SEEDS_FOR_A_VERDICT} seeds. Cost: a run's training time × its devices."
    ]
    if facts := mixed_facts(*results.scored):
        notes[0] += f" Runs differ in {' and '.join(facts)}, so their costs are not alike."
    if any(line["to_settle"] not in (None, NO_DIVERGENCE) for line in lines):
        notes.append(cells.needs_note(results.split))
    if any(line["paper_bleu"] for line in lines):
        notes.append(
            "Paper: Vaswani et al. (2017), Table 3; WMT14, one run a row, tokenised BLEU. "
            "Compare differences from base, not scores."
        )
    notes += [f"sacreBLEU {signature}" for signature in sorted({run.signature for run in runs})]
    if stale := results.gathered.stale:
        notes.append(f"Left out as stale (other recipe version or data): {stale} record(s).")
    return notes
