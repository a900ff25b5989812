"""The numbers of Table 3: a row a variant, from records alone."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from ablations.config.identity import differences
from ablations.errors import UserError, suggest
from ablations.records import Study
from ablations.reports import statistics
from ablations.reports.paper import paper_row
from ablations.reports.table import Table, cell
from ablations.reports.variants import Gathered, Row, gather

SETTINGS = {
    **{name: f"model.{name}" for name in ("layers", "d_model", "d_ff", "heads", "d_k", "d_v")},
    "dropout": "model.dropout",
    "label_smoothing": "train.label_smoothing",
    "positions": "model.positions",
    "window": "model.window",
    "steps": "train.steps",
}
_COLUMNS = """
    group variant layers d_model d_ff heads d_k d_v dropout label_smoothing positions window steps
    seeds params ppl bleu bleu_sd delta_bleu delta_low delta_high p p_adj verdict delta_ppl
    ppl_verdict paper_ppl paper_bleu ppl_sd chrf train_seconds sweep study data note
"""
_TEXT = "group variant positions verdict ppl_verdict sweep study data note"
_WHOLE = "layers d_model d_ff heads d_k d_v window steps seeds params"
SPLITS = ("dev", "test")
SEEDS_FOR_A_VERDICT = 3
BLEU_MARGIN = 0.5
PPL_MARGIN = 0.02
"""As a share of base's perplexity."""


def check_split(split: str) -> None:
    if split not in SPLITS:
        raise UserError(f'unknown split "{split}"; {suggest(split, SPLITS)}')


def build_table(study: Study, split: str = "dev") -> Table:
    check_split(split)
    gathered = gather(study)
    rows, corpus = gathered.rows, gathered.base.config.data.corpus
    data = f"{corpus} (synthetic)" if gathered.base.synthetic else corpus
    scored = [_Scored(study, row, split) for row in rows]
    cells = [_cells(row, scored[0]) | {"study": study.name, "data": data} for row in scored]
    _add_differences(scored, cells)
    numbers = {name: "float64" for name in _COLUMNS.split() if name not in _TEXT.split()}
    frame = pd.DataFrame(cells, columns=_COLUMNS.split())
    frame = frame.astype(numbers).astype(dict.fromkeys(_WHOLE.split(), "Int64"))
    title = f'Table 3 of the study "{study.name}", on the {split} set of {data}'
    rows_ = [_readable(row) for _, row in frame.iterrows()]
    flagged = frame.dropna(subset="note").groupby("note", sort=False)
    marks = [f"{', '.join(each['variant'].unique())}: {note}." for note, each in flagged]
    texts, words = [[*row.values()] for row in rows_], ("group", "variant", "verdict")
    return Table(title, [*rows_[0]], texts, frame, _notes(gathered), words, keys=2, warnings=marks)


def _readable(row: "pd.Series[Any]") -> dict[str, str]:
    return {
        "group": row["group"],
        "variant": row["variant"],
        "n": cell("{}", row["seeds"]),
        "params": cell("{:.2f}M", row["params"] / 1e6),
        "PPL": cell("{:.2f}" if row["ppl"] < 1000 else "{:.3g}", row["ppl"]),
        "BLEU": cell("{:.2f}", row["bleu"]) + cell(" ± {:.2f}", row["bleu_sd"]),
        "ΔBLEU [95%]": cell("{:+.2f}", row["delta_bleu"])
        + cell(" [{:+.2f}, {:+.2f}]", row["delta_low"], row["delta_high"]),
        "verdict": cell("{}", row["verdict"]),
        "paper PPL": cell("{:.2f}", row["paper_ppl"]),
        "paper BLEU": cell("{:.1f}", row["paper_bleu"]),
    }


class _Scored:
    """A row's runs that were scored on one split."""

    def __init__(self, study: Study, row: Row, split: str) -> None:
        self.row, self._split = row, split
        self.records = [record for record in row.runs.records if f"{split}_bleu" in record.metrics]
        self._sentences = [study.sentences(record.id) for record in self.records]

    def scores(self, name: str) -> np.ndarray:
        return np.array([record.metrics[f"{self._split}_{name}"] for record in self.records])

    def sentences(self, name: str) -> np.ndarray:
        """(seeds, sentences, ...)."""
        return np.stack([arrays[f"{self._split}_{name}"] for arrays in self._sentences])


def _cells(scored: _Scored, base: _Scored) -> dict[str, Any]:
    row, records, flat = scored.row, scored.records, scored.row.config.flat()
    cells = {"group": row.group, "variant": row.name, "sweep": row.sweep or None}
    cells |= {name: flat[key] for name, key in SETTINGS.items()}
    numbers: dict[str, Any] = {"seeds": len(records), "note": _note(scored, base)}
    if paper := paper_row(base.row.config, row.config):
        numbers |= {"paper_ppl": paper.ppl, "paper_bleu": paper.bleu}
    if records:
        numbers |= {name: scored.scores(name).mean() for name in ("ppl", "bleu", "chrf")}
        numbers["params"] = records[0].metrics["params"]
        numbers["train_seconds"] = np.mean([record.metrics["train_seconds"] for record in records])
    if len(records) > 1:
        numbers |= {f"{name}_sd": scored.scores(name).std(ddof=1) for name in ("ppl", "bleu")}
    return cells | numbers


def _note(scored: _Scored, base: _Scored) -> str | None:
    """What a reader must know before trusting the row."""
    runs = scored.row.runs
    counts: Counter[str] = Counter(sorted(failure.kind for failure in runs.failures))
    tried = {outcome.config.seed for outcome in (*runs.records, *runs.failures)}
    counts["missing"] = len(runs.planned_seeds - tried)
    counts["not scored on this split"] = len(runs.records) - len(scored.records)
    notes = [f"{count} {what}" for what, count in counts.items() if count]
    for fact in ("hardware", "precision") if scored.records else ():
        if len({record.provenance[fact] for record in (*scored.records, *base.records)}) > 1:
            notes.append(f"mixed {fact}")
    if not _same_pieces(scored, base):
        notes.append("perplexity is over other pieces")
    return ", ".join(notes) or None


def _same_pieces(one: _Scored, other: _Scored) -> bool:
    return len({record.vocabulary for record in (*one.records, *other.records)}) <= 1


def _same_weights(one: _Scored, other: _Scored) -> bool:
    """Equal perplexities, seed by seed, show that no run was trained again in between."""
    changed = differences(one.row.config, other.row.config)
    return (
        all(key.startswith("decode.") for key in changed)
        and len(one.records) == len(other.records)
        and np.allclose(one.scores("ppl"), other.scores("ppl"), rtol=1e-6)
    )


def _add_differences(scored: list[_Scored], cells: list[dict[str, Any]]) -> None:
    base, bleu, ppl = scored[0], {}, {}
    for i, row in enumerate(scored):
        if not (i and row.records and base.records):
            continue
        paired = _same_weights(base, row)
        sides = base.sentences("bleu"), row.sentences("bleu")
        bleu[i] = statistics.bleu_difference(*sides, paired=paired)
        if paired:
            ppl[i] = statistics.Difference(0.0, 0.0, 0.0, 1.0)
        elif _same_pieces(base, row):
            sides = base.sentences("nll"), row.sentences("nll")
            ppl[i] = statistics.perplexity_difference(*sides, base.sentences("tokens")[0])

    def verdict(i: int, found: statistics.Difference, p: float, margin: float, up: bool) -> str:
        if min(len(base.records), len(scored[i].records)) < SEEDS_FOR_A_VERDICT:
            return "unclear"
        return statistics.verdict(found, p, margin, higher_is_better=up)

    bleu_p, ppl_p = _adjusted(bleu, scored), _adjusted(ppl, scored)
    for i, found in bleu.items():
        cells[i] |= {"delta_bleu": found.delta, "delta_low": found.low, "delta_high": found.high}
        cells[i] |= {"p": found.p, "p_adj": bleu_p.get(i)}
        cells[i]["verdict"] = verdict(i, found, bleu_p.get(i, 1), BLEU_MARGIN, up=True)
    for i, found in ppl.items():
        cells[i]["delta_ppl"], margin = found.delta, PPL_MARGIN * cells[0]["ppl"]
        cells[i]["ppl_verdict"] = verdict(i, found, ppl_p.get(i, 1), margin, up=False)


def _adjusted(found: dict[int, statistics.Difference], scored: list[_Scored]) -> dict[int, float]:
    """Holm's correction within each sweep.

    A row that has no p-value yet counts as one with p = 1, so an unfinished sweep is not judged
    more leniently than the finished one will be.
    """
    p_values = {i: difference.p for i, difference in found.items() if difference.p is not None}
    adjusted: dict[int, float] = {}
    for sweep in {row.row.sweep for row in scored}:
        family = [i for i, row in enumerate(scored) if i and row.row.sweep == sweep]
        adjusted |= zip(
            family, statistics.holm([p_values.get(i, 1.0) for i in family]), strict=True
        )
    return {i: adjusted[i] for i in p_values}


def _notes(gathered: Gathered) -> list[str]:
    records = [record for row in gathered.rows for record in row.runs.records]
    notes = [
        "Ours: mean ± standard deviation over n seeds. ΔBLEU is from base, with a 95% interval for "
        f"seed noise and the choice of sentences. A verdict needs {SEEDS_FOR_A_VERDICT} seeds.",
        "Paper: Vaswani et al. (2017), Table 3; WMT14, one run a row, tokenised BLEU. "
        "Compare differences from base, not scores.",
    ]
    notes += [f"sacreBLEU {signature}" for signature in sorted({r.signature for r in records})]
    if gathered.base.synthetic:
        notes.insert(0, "The data is synthetic: these scores say nothing about real translation.")
    if gathered.stale:
        notes.append(
            f"Left out as stale (other recipe version or data): {gathered.stale} record(s)."
        )
    return notes
