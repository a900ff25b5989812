"""The seven conclusions that the paper draws from Table 3, each set against a study.

docs/tables.md states the rule.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ablations.config.identity import short_key
from ablations.metrics import BLEU, PERPLEXITY
from ablations.reports.formatting import Row, detectable, fill, note_on_scores
from ablations.reports.paper import paper_row
from ablations.reports.results import Results
from ablations.reports.writers import Table

NOT_RUN, NOT_COMPARABLE = "not run", "not comparable"
_ROWS_FOR_A_CORRELATION = 10  # by chance alone, one in twenty is beyond ±0.65 even then
_OPPOSITE = {"better": "worse", "worse": "better"}


class Conclusion(NamedTuple):
    group: str
    text: str
    # The verdict in BLEU that supports it, for each of the paper's rows by its key and value.
    expected: dict[tuple[str, Any], str]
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


def findings(results: Results) -> Table:
    """Return a table of the conclusions that the study tests. Its CSV has all seven."""
    rows = _evidence(results)
    bleu, bleu_rows = _rank_correlation(rows, BLEU.name)
    ppl, ppl_rows = _rank_correlation(rows, PERPLEXITY.name)
    frame = pd.DataFrame(
        [
            (number, conclusion.group, conclusion.text, *_finding(conclusion, rows))
            for number, conclusion in enumerate(CONCLUSIONS, 1)
        ],
        columns=["number", "group", "conclusion", "finding", "evidence"],
    )
    cells = frame[["conclusion", "finding", "evidence"]]
    cells = cells.rename(columns={"conclusion": "the paper's conclusion"})
    cells.insert(0, "", [f"{n}. ({each.group})" for n, each in enumerate(CONCLUSIONS, 1)])
    frame = frame.assign(rank_correlation=bleu, rank_rows=bleu_rows, ppl_rank_correlation=ppl)
    frame = frame.assign(study=results.study.name, data=results.data)

    cells = cells[~frame["finding"].isin([NOT_RUN, NOT_COMPARABLE])].reset_index(drop=True)

    correlations = [
        fill("{:+.2f} in BLEU over {} rows", bleu, bleu_rows),
        fill("{:+.2f} in perplexity over {} rows", ppl, ppl_rows),
    ]
    found = ", ".join(filter(None, correlations)) or None
    correlation = fill("Rank correlation (Spearman) of our differences and the paper's: {}.", found)
    rule = (
        "Holds: a verdict supports the conclusion and none opposes it. Reversed: the other way "
        "round. A finding is about this study's model, data and training length, not the paper's."
    )
    notes = [correlation] * bool(correlation)
    table = Table(
        f'Findings of "{results.study.name}": {results.set_description}',
        frame,
        cells,
        text_columns=list(cells.columns),
        groups=list(cells[""]),
        warnings=results.warnings([row for row in rows if row["paper_change"]]),
        notes=[*notes, rule, *detectable(results.rows(BLEU), BLEU.label)],
    )
    return replace(table, for_terminal=replace(table, groups=(), warnings=[], notes=notes))


def _evidence(results: Results) -> list[Row]:
    """Return each variant's row once, from the paper's own sweep if two sweeps list it.

    A row also gets its `changes`, and as `paper_change` the key and value of the paper's row that
    it stands for, if that row changes one factor.
    """
    base, rows = results.variants[0].config, {}
    for variant, row in zip(results.variants[1:], results.rows(BLEU)[1:], strict=True):
        if variant.config not in rows and not (variant.against or variant.tuned):
            paper = paper_row(base, variant.config) if row["paper"] else None
            changes = paper.changes if paper else {}
            # The paper's d_k and d_v follow the first change; only big changes more than that.
            is_single = changes and list(changes)[1:] in ([], ["model.d_k", "model.d_v"])
            change = next(iter(changes.items())) if is_single else None
            rows[variant.config] = row | {"changes": variant.changes, "paper_change": change}
    return list(rows.values())


def _finding(conclusion: Conclusion, evidence: list[Row]) -> tuple[str, str]:
    """Return the finding, and the evidence for it in words."""
    rows = [row for row in evidence if row["paper_change"] in conclusion.expected]
    if not rows:
        return _without_evidence(conclusion, evidence)
    words = "; ".join(_describe(row, with_ppl=bool(conclusion.expected_ppl)) for row in rows)
    # A row that diverged says something about its factor, though no verdict can say what.
    if any("diverged" in (r["note"] or "") and r["verdict"] in (None, "unclear") for r in rows):
        return "unclear", words
    if not (judged := [row for row in rows if row["verdict"]]):
        return NOT_RUN, words
    support = [_supports(r, r["verdict"], conclusion.expected[r["paper_change"]]) for r in judged]
    if len(conclusion.expected) > 1:
        words = f"Supported by {support.count(True)} of {len(conclusion.expected)} rows. {words}"
    parts = {_combine(support)}
    if expected := conclusion.expected_ppl:
        parts.add(_combine([_supports(row, row["ppl_verdict"], expected) for row in judged]))
    if "reversed" in parts:
        return "reversed", words
    return "holds" if parts == {"holds"} else "unclear", words


def _without_evidence(conclusion: Conclusion, evidence: list[Row]) -> tuple[str, str]:
    keys = list(dict.fromkeys(key for key, _ in conclusion.expected))
    unlike = [
        row["variant"]
        for row in evidence
        if len(row["changes"]) == 1 and row["changes"].keys() <= set(keys)
        if row["seeds"] and row["paper"] is None
        # Another size is the same question at another scale, but rotary positions are not learned.
        if all(
            each in conclusion.expected for each in row["changes"].items() if type(each[1]) is str
        )
    ]
    if unlike:
        return NOT_COMPARABLE, f"{', '.join(unlike)}: not the paper's values or ratios"
    return NOT_RUN, f"sweep {', '.join(map(short_key, keys))} to find out"


def _supports(row: Row, verdict: str | None, expected: str) -> bool | None:
    """Return whether the verdict supports the expected one or opposes it, or None for neither."""
    if verdict == expected:
        return True
    if expected != "same":
        return False if verdict == _OPPOSITE[expected] else None
    # A real difference may still be a small one, which "about equal" allows.
    if verdict in _OPPOSITE and max(row["delta_low"], -row["delta_high"]) > row["margin"]:
        return False
    return None


def _combine(support: list[bool | None]) -> str:
    said = set(support) - {None}
    return "holds" if said == {True} else "reversed" if said == {False} else "unclear"


def _describe(row: Row, *, with_ppl: bool) -> str:
    words = fill("{:+.2f} BLEU, {}", row["delta"], row["verdict"]) or "not measured"
    if with_ppl:
        words += fill(", and {:+.2f} PPL, {}", row["delta_ppl"], row["ppl_verdict"])
    return f"{row['variant']}: {words}{fill(' ({})', note_on_scores(row) or None)}"


def _rank_correlation(rows: list[Row], metric: str) -> tuple[float | None, int]:
    """Return Spearman's correlation with the paper, and the number of rows that it is over.

    The paper's scores rank as its differences do, and keep their ties exact.
    """
    pairs = [(row[f"delta_{metric}"], row[f"paper_{metric}"]) for row in rows]
    ranks = pd.DataFrame([pair for pair in pairs if None not in pair]).rank()
    if len(ranks) < _ROWS_FOR_A_CORRELATION or ranks.nunique().min() < 2:
        return None, len(ranks)
    return float(np.corrcoef(ranks.T)[0, 1]), len(ranks)
