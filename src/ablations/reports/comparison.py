"""Any two variants side by side: their difference, and the sentences where they differ most."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ablations.data.prepared import dev_set_of
from ablations.errors import UserError
from ablations.metrics import BLEU, is_blank, sentence_bleu
from ablations.reports import formatting
from ablations.reports.results import blank_warnings, describe_set, judge, shared_metrics
from ablations.reports.variants import Found, find, with_scores
from ablations.reports.writers import Table
from ablations.stats.verdicts import MIN_SEEDS


def find_pair(a: str, b: str, study: str | None, split: str) -> tuple[Found, Found]:
    """Return the two named variants with their scores, and refuse two that cannot be compared."""
    pair = find([a, b], study)
    spans_studies = pair[0].study.name != pair[1].study.name

    def scored(found: Found) -> Found:
        (variant,) = with_scores(found.study, [found.variant], split)
        if not variant.runs:
            way = "repeat the sweep with data.test=true" if split == "test" else "evaluate it first"
            raise UserError(f'{variant.name} has no scores on "{split}"; {way}')
        name = f"{found.study.name}:{variant.name}" if spans_studies else variant.name
        return found._replace(variant=replace(variant, name=name))

    first, second = map(scored, pair)
    test_sets = {side.variant.runs[0].config.data.test for side in (first, second)}
    same_test_set = split != "test" or len(test_sets) == 1
    if not (first.variant.can_be_compared(second.variant) and same_test_set):
        raise UserError(
            f"{first.variant.name} and {second.variant.name} were scored on different sentences, "
            "so their difference would mean nothing; choose variants that share a dev or test set"
        )
    return first, second


def comparison(first: Found, second: Found, split: str, margin: float) -> Table:
    """Return a row for each metric, which tests the second variant against the first."""
    a, b = first.variant, second.variant
    metrics = shared_metrics([a, b], margin)
    rows, cells = [], []
    for metric in metrics:
        (row,) = formatting.rows_of(judge(a, {0: b}, metric, split))
        scores = a.scores[metric.name], b.scores[metric.name]
        rows.append(row | {"metric": metric.name, "a": scores[0].mean(), "b": scores[1].mean()})
        cells.append(
            {
                "": metric.label,
                "A": _mean_and_deviation(scores[0]),
                "B": _mean_and_deviation(scores[1]),
                "B − A [95%]": formatting.difference(row),
                "p": formatting.p_value(row["p"]),
                "B is": row["verdict"] or "",
                "to settle": row["to_settle"] or "",
            }
        )
    frame = pd.DataFrame(rows).rename(columns={"delta_low": "low", "delta_high": "high"})

    caveats = [(side.name, side.caveats(a)) for side in (a, b)]
    warnings = [f"{name}: {', '.join(notes)}." for name, notes in caveats if notes]
    warnings += blank_warnings(
        [{"variant": side.name, "blank_share": is_blank(side.sentences).mean()} for side in (a, b)]
    )
    note = (
        f"Same: the interval lies within {formatting.margins(*metrics, reference='A')}. "
        f"A verdict needs {MIN_SEEDS} seeds. p is for this pair alone, and too small if "
        "the pair was picked from many for its scores."
    )
    return Table(
        f"A: {a.name} (n = {len(a.runs)}) and B: {b.name} (n = {len(b.runs)}), "
        f"on {describe_set(first.study.base(), split)}",
        frame[["metric", "a", "b", "delta", "low", "high", "p", "verdict", "to_settle"]],
        pd.DataFrame(cells),
        text_columns=("", "B is", "to settle"),
        warnings=warnings,
        notes=[note],
    )


def as_json(a: Found, b: Found, table: Table) -> dict[str, Any]:
    """Return a comparison as plain values: the names, each metric's row and the warnings."""
    metrics = json.loads(table.frame.set_index("metric").to_json(orient="index"))
    return {"a": a.variant.name, "b": b.variant.name, **metrics, "notes": table.warnings}


def differing_sentences(a: Found, b: Found, split: str, count: int) -> list[dict[str, Any]]:
    """Return the sentences whose mean BLEU over seeds differs most, the longer first among equals.

    Each side shows the translation of the seed that is nearest to its mean. Results hold no text,
    so that is None unless `runs/` or the prepared corpus is at hand.
    """
    sides = {"a": a, "b": b}
    bleu = {k: sentence_bleu(BLEU.statistics(side.variant.sentences)) for k, side in sides.items()}
    means = {key: scores.mean(axis=0) for key, scores in bleu.items()}
    gap = np.abs(means["b"] - means["a"]).round(6)
    order = np.lexsort((-a.variant.sentences["tokens"][0], -gap))[:count]
    if not (lines := order[gap[order] > 0].tolist()):
        return []
    sources, references = _sources_and_references(a, split)
    sentences = []
    for line in lines:
        sentence = {
            "line": line + 1,
            "a_bleu": means["a"][line],
            "b_bleu": means["b"][line],
            "source": sources and sources[line],
            "reference": references and references[line],
        }
        for key, side in sides.items():
            run = side.variant.runs[np.abs(bleu[key][:, line] - means[key][line]).argmin()]
            translations = _read_lines(side, run.id, f"{split}.hyp")
            sentence |= {key: translations and translations[line], f"{key}_seed": run.config.seed}
        sentences.append(sentence)
    return sentences


def _mean_and_deviation(scores: np.ndarray) -> str:
    return f"{scores.mean():.2f}" + formatting.fill(" ± {:.2f}", pd.Series(scores).std())


def _sources_and_references(side: Found, split: str) -> tuple[list[str] | None, list[str] | None]:
    run = side.variant.runs[0]
    sources, references = (_read_lines(side, run.id, f"{split}.{kind}") for kind in ("src", "ref"))
    # WMT14 is at hand only where the run was made, and is too large to fetch for a few lines.
    if sources is None and split == "dev" and (references or run.config.data.corpus != "wmt14"):
        with suppress(UserError):
            dev = dev_set_of(run.config.data)
            if len(dev.references) == _set_size(side):
                return dev.source_lines, dev.references
    return sources, references


def _read_lines(side: Found, run_id: str, name: str) -> list[str] | None:
    """Return the lines of a file in a run's folder, or None if it is absent or of another set."""
    with suppress(OSError, UnicodeError):
        lines = (side.study.runs / run_id / name).read_bytes().decode().split("\n")[:-1]
        if len(lines) == _set_size(side):
            return lines
    return None


def _set_size(side: Found) -> int:
    return side.variant.sentences["tokens"].shape[1]
