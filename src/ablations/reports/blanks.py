"""Sentences that beam search left blank, which can decide a difference in BLEU by themselves."""

from collections.abc import Sequence

import numpy as np

from ablations.reports.cells import Line
from ablations.reports.scored import Scored
from ablations.reports.statistics import HYPOTHESIS, corpus_bleu

_WORTH_A_WARNING = 0.01


def blank_cells(scored: Scored, base: Scored) -> dict[str, float]:
    if not scored.runs:
        return {}
    cells = {"blank_share": float(_blank(scored).mean())}
    if scored is not base and base.runs and scored.same_sentences(base):
        kept = ~np.vstack([_blank(base), _blank(scored)]).any(axis=0)
        if kept.any():
            before, after = (corpus_bleu(s.sentences("bleu")[:, kept]) for s in (base, scored))
            cells["delta_bleu_no_blanks"] = after.mean() - before.mean()
    return cells


def blank_warnings(lines: Sequence[Line]) -> list[str]:
    """For any table of these rows' BLEU. The first is the one that the others are set against."""
    worst = max(lines, key=lambda line: line["blank_share"] or 0)
    if (worst["blank_share"] or 0) < _WORTH_A_WARNING:
        return []
    shown = [worst] if worst is lines[0] or lines[0]["blank_share"] is None else [lines[0], worst]
    shares = ", and up to ".join(f"{x['blank_share']:.1%} in {x['variant']}" for x in shown)
    return [
        f"Blank translations: {shares}. Table 3's CSV has each row's share, and its difference "
        "without them; decode.min_length=1 forbids them."
    ]


def _blank(scored: Scored) -> np.ndarray:
    """(seeds, sentences). The translation of a blank source is rightly blank."""
    has_source = scored.runs[0].sentences.get("source_words", 1) > 0
    return (scored.sentences("bleu")[..., HYPOTHESIS] == 0) & has_source
