"""The seven conclusions that the paper draws from Table 3, each set against a study.

docs/tables.md states the rule.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ablations.reports import cells
from ablations.reports.cells import Line
from ablations.reports.paper import paper_row
from ablations.reports.results import Results
from ablations.reports.table import Table, cell

NOT_RUN, NOT_COMPARABLE = "not run", "not comparable"
_ROWS_FOR_A_CORRELATION = 4
_OPPOSITE = {"better": "worse", "worse": "better"}


class Conclusion(NamedTuple):
    group: str
    text: str
    expected: dict[tuple[str, Any], str]
    """For each of the paper's rows, as its key and value, the verdict in BLEU that supports it."""
    expected_ppl: str | None = None


CONCLUSIONS = (
    Conclusion("A", "One head is worse than eight", {("model.heads", 1): "worse"}),
    Conclusion("A", "Too many heads (32) are worse too", {("model.heads", 32): "worse"}),
    Conclusion(
        "B", "Smaller keys are worse", {("model.d_k", 16): "worse", ("model.d_k", 32): "worse"}
    ),
    Conclusion(
        "C",
        "Bigger models are better",
        {
            ("model.layers", 2): "worse",
            ("model.layers", 4): "worse",
            ("model.layers", 8): "better",
            ("model.d_model", 256): "worse",
            ("model.d_model", 1024): "better",
            ("model.d_ff", 1024): "worse",
            ("model.d_ff", 4096): "better",
        },
    ),
    Conclusion("D", "Dropout helps", {("model.dropout", 0.0): "worse"}),
    Conclusion(
        "D",
        "Label smoothing worsens perplexity and improves BLEU",
        {("train.label_smoothing", 0.0): "worse"},
        expected_ppl="better",
    ),
    Conclusion(
        "E",
        "Learned positions are about equal to sinusoids",
        {("model.positions", "learned"): "same"},
    ),
)


class _Evidence(NamedTuple):
    line: Line
    varied: list[str]
    papers: tuple[str, Any] | None
    """The key and value of the paper's row that it stands for, if that changes one factor."""


def findings(results: Results) -> Table:
    evidence = _evidence(results)
    found = [_finding(conclusion, evidence, results.margin) for conclusion in CONCLUSIONS]
    lines = [each.line for each in evidence]
    (bleu, bleu_rows), (ppl, ppl_rows) = (_rank_correlation(lines, m) for m in ("bleu", "ppl"))
    frame = pd.DataFrame(
        {"number": number, "group": conclusion.group, "conclusion": conclusion.text}
        | {"finding": finding, "evidence": words}
        | {"rank_correlation": bleu, "rank_rows": bleu_rows, "ppl_rank_correlation": ppl}
        | {"study": results.study.name, "data": results.data}
        for number, (conclusion, (finding, words)) in enumerate(
            zip(CONCLUSIONS, found, strict=True), 1
        )
    )
    rows = [
        [f"{number}. ({conclusion.group})", conclusion.text, *each]
        for number, (conclusion, each) in enumerate(zip(CONCLUSIONS, found, strict=True), 1)
    ]
    correlations = [
        cell("{:+.2f} in BLEU over {} rows", bleu, bleu_rows),
        cell("{:+.2f} in perplexity over {} rows", ppl, ppl_rows),
    ]
    correlation = "Rank correlation (Spearman) of our differences and the paper's: " + (
        ", ".join(filter(None, correlations))
        or f"none; it needs {_ROWS_FOR_A_CORRELATION} of the paper's rows that differ"
    )
    rule = (
        "Holds: a verdict supports the conclusion and none opposes it. Reversed: the other way "
        "round. A finding is about this study's model, data and training length, not the paper's."
    )
    header = ["", "the paper's conclusion", "finding", "evidence"]
    title = f'Findings of "{results.study.name}": {results.where}'
    table = Table(title, header, rows, frame, [f"{correlation}.", rule], header)
    warnings = results.bleu_warnings([each.line for each in evidence if each.papers])
    table = replace(table, warnings=warnings, groups=[row[0] for row in rows])
    tried = [row for row in rows if row[2] != NOT_RUN]
    others = ", ".join(row[0].partition(".")[0] for row in rows if row[2] == NOT_RUN)
    notes = [f"Conclusions not run: {others}. " * bool(others) + f"{correlation}."]
    return replace(table, narrow=replace(table, rows=tried, notes=notes, warnings=[]))


def _evidence(results: Results) -> list[_Evidence]:
    """Each variant once. If two sweeps list it, the paper's own comes first."""
    base, evidence = results.scored[0].row.config, {}
    for index, (scored, line) in enumerate(zip(results.scored, results.lines, strict=True)):
        if index and scored.row.config not in evidence:
            paper = paper_row(base, scored.row.config)
            changes = paper.changes if paper else {}
            # The paper's d_k and d_v follow the first change; only big changes more than that.
            single = changes and list(changes)[1:] in ([], ["model.d_k", "model.d_v"])
            papers = next(iter(changes.items())) if single else None
            evidence[scored.row.config] = _Evidence(line, results.varied([index]), papers)
    return list(evidence.values())


def _finding(conclusion: Conclusion, evidence: list[_Evidence], margin: float) -> tuple[str, str]:
    """The finding, and the evidence for it in words."""
    listed = [
        (each.line, conclusion.expected[each.papers])
        for each in evidence
        if each.papers is not None and each.papers in conclusion.expected
    ]
    judged = [(line, expected) for line, expected in listed if line["verdict"]]
    words = "; ".join(_in_words(line, bool(conclusion.expected_ppl)) for line, _ in listed)
    # A row that diverged says something about its factor, though no verdict can say what.
    undecided = any(
        "diverged" in (line["note"] or "") and line["verdict"] in (None, "unclear")
        for line, _ in listed
    )
    if undecided:
        return "unclear", words
    if judged:
        agreements = [_agrees(line, expected, margin) for line, expected in judged]
        if len(conclusion.expected) > 1:
            count = f"{agreements.count(True)} of {len(conclusion.expected)} rows"
            words = f"Supported by {count}. {words}"
        parts = [_combined(agreements)]
        if wanted := conclusion.expected_ppl:
            ppl_lines = [line | {"verdict": line["ppl_verdict"]} for line, _ in judged]
            parts.append(_combined([_agrees(line, wanted, margin) for line in ppl_lines]))
        if "reversed" in parts:
            return "reversed", words
        return "holds" if set(parts) == {"holds"} else "unclear", words
    if listed:
        return NOT_RUN, words
    keys = list(dict.fromkeys(key for key, _ in conclusion.expected))
    unlike = [
        each.line["variant"]
        for each in evidence
        if len(each.varied) == 1 and each.varied[0] in keys
        if each.line["seeds"] and each.line["paper_bleu"] is None
    ]
    if unlike:
        return NOT_COMPARABLE, f"{', '.join(unlike)}: not the paper's values or ratios"
    return NOT_RUN, f"sweep {', '.join(map(cells.short_key, keys))} to find out"


def _agrees(line: Line, expected: str, margin: float) -> bool | None:
    """None if the row says neither."""
    if line["verdict"] == expected:
        return True
    if expected != "same":
        return False if line["verdict"] == _OPPOSITE[expected] else None
    # A real difference may still be a small one, which "about equal" allows.
    differs = line["verdict"] in _OPPOSITE
    return False if differs and max(line["delta_low"], -line["delta_high"]) > margin else None


def _combined(agreements: list[bool | None]) -> str:
    said = set(agreements) - {None}
    return "holds" if said == {True} else "reversed" if said == {False} else "unclear"


def _in_words(line: Line, with_ppl: bool) -> str:
    words = cell("{:+.2f} BLEU, {}", line["delta_bleu"], line["verdict"]) or "not measured"
    if with_ppl:
        words += cell(", and {:+.2f} PPL, {}", line["delta_ppl"], line["ppl_verdict"])
    return f"{line['variant']}: {words}{cell(' ({})', line['note'])}"


def _rank_correlation(lines: list[Line], metric: str) -> tuple[float | None, int]:
    """The paper's scores rank as its differences do, and keep their ties exact."""
    pairs = [(line[f"delta_{metric}"], line[f"paper_{metric}"]) for line in lines]
    ranks = pd.DataFrame([pair for pair in pairs if None not in pair]).rank()
    if len(ranks) < _ROWS_FOR_A_CORRELATION or ranks.nunique().min() < 2:
        return None, len(ranks)
    return float(np.corrcoef(ranks.T)[0, 1]), len(ranks)
