"""Any two variants side by side: their difference, and the sentences where they differ most."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ablations.errors import UserError
from ablations.reports import cells
from ablations.reports.blanks import blank_cells, blank_warnings
from ablations.reports.judging import PPL_MARGIN, SEEDS_FOR_A_VERDICT, check_margin, judge
from ablations.reports.lookup import Found
from ablations.reports.results import describe_set, judged_cells
from ablations.reports.scored import Scored, score_rows
from ablations.reports.statistics import sentence_bleu
from ablations.reports.table import Table, cell


class Side(NamedTuple):
    found: Found
    scored: Scored
    name: str


class Contrast(NamedTuple):
    line: int
    """In the set, from 0."""
    bleu: tuple[float, float]
    """Each side's sentence BLEU, as a mean over its seeds."""
    typical: tuple[int, int]
    """Which of each side's runs is nearest to that mean."""


def sides(a: Found, b: Found, split: str) -> tuple[Side, Side]:
    def side(found: Found) -> Side:
        (scored,) = score_rows(found.study, [found.row], split, found.base)
        if not scored.runs:
            way = "repeat the sweep with data.test=true" if split == "test" else "evaluate it first"
            raise UserError(f'{found.row.name} has no scores on "{split}"; {way}')
        study = f"{found.study.name}:" if a.study.name != b.study.name else ""
        return Side(found, scored, study + found.row.name)

    first, second = side(a), side(b)
    test_sets = {each.scored.runs[0].record.config.data.test for each in (first, second)}
    if not first.scored.same_sentences(second.scored) or (split == "test" and len(test_sets) > 1):
        raise UserError(
            f"{first.name} and {second.name} were scored on different sentences, so their "
            "difference would mean nothing; choose variants that share a dev or test set"
        )
    return first, second


def comparison(a: Side, b: Side, split: str, margin: float) -> Table:
    check_margin(margin)
    rows, records = [], []
    for metric, name, prefix, difference in (
        ("bleu", "BLEU", "", cells.bleu_difference),
        ("ppl", "PPL", "ppl_", cells.ppl_difference),
    ):
        (judgement,) = judge(a.scored, [b.scored], metric, margin)
        line = judged_cells(judgement, metric, split)
        p, verdict, needs = (line[prefix + key] for key in ("p", "verdict", "to_settle"))
        means = [_mean(side.scored.scores(metric)) for side in (a, b)]
        rows.append([name, *means, difference(line), cells.p_value(p), verdict or "", needs or ""])
        delta, low, high = list(line.values())[:3]
        records.append(
            {"metric": metric, "a": a.scored.scores(metric).mean()}
            | {"b": b.scored.scores(metric).mean(), "delta": delta, "low": low, "high": high}
            | {"p": p, "verdict": verdict, "to_settle": needs}
        )
    header = ["", "A", "B", "B − A [95%]", "p", "B is", "to settle"]
    warnings = [
        f"{side.name}: {', '.join(caveats)}."
        for side, other in ((a, a), (b, a))
        if (caveats := side.scored.caveats(other.scored))
    ]
    shares = [{"variant": side.name} | blank_cells(side.scored, side.scored) for side in (a, b)]
    warnings += blank_warnings(shares)
    note = (
        f"Same: the interval lies within ±{margin:g} BLEU, or ±{PPL_MARGIN:.0%} of A's perplexity. "
        f"A verdict needs {SEEDS_FOR_A_VERDICT} seeds. p is for this pair alone, and too small if "
        "the pair was picked from many for its scores."
    )
    names = [f"{side.name} (n = {len(side.scored.runs)})" for side in (a, b)]
    title = f"A: {names[0]} and B: {names[1]}, on {describe_set(a.found.base, split)}"
    words = ("", "B is", "to settle")
    return Table(title, header, rows, pd.DataFrame(records), [note], words, warnings=warnings)


def contrasts(a: Scored, b: Scored, count: int) -> list[Contrast]:
    """Those whose mean sentence BLEU differs most; of equal ones, the longer first."""
    scores = [sentence_bleu(side.sentences("bleu")) for side in (a, b)]
    first, second = (each.mean(axis=0) for each in scores)
    gap = np.abs(second - first).round(6)
    order = np.lexsort((-a.runs[0].sentences["tokens"], -gap))[:count]

    def typical(seeds: np.ndarray) -> int:
        return int(np.abs(seeds - seeds.mean()).argmin())

    return [
        Contrast(i, (first[i], second[i]), (typical(scores[0][:, i]), typical(scores[1][:, i])))
        for i in map(int, order[gap[order] > 0])
    ]


def _mean(scores: np.ndarray) -> str:
    return f"{np.mean(scores):.2f}" + cell(" ± {:.2f}", pd.Series(scores).std())
