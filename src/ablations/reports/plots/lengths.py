"""BLEU by the length of the source, for each window r. A window should hurt long sentences most."""

from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from ablations.reports.figures import COLOURS, INK, Plot
from ablations.reports.plots import labels
from ablations.reports.results import Results
from ablations.reports.scored import Scored
from ablations.reports.statistics import corpus_bleu

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BINS = 5


def length_bins(words: np.ndarray) -> dict[str, np.ndarray]:
    """Masks of about equal size, by their range of lengths. Equal lengths share a bin."""
    tops = np.unique(np.quantile(words, np.linspace(0, 1, _BINS + 1)[1:], method="lower"))
    masks = [(words > low) & (words <= high) for low, high in pairwise([-1, *tops])]
    ranges = [dict.fromkeys([words[mask].min(), words[mask].max()]) for mask in masks]
    return {"–".join(map(str, ends)): mask for ends, mask in zip(ranges, masks, strict=True)}


def bleu_by_length(scored: Scored, bins: dict[str, np.ndarray]) -> np.ndarray:
    """(seeds, bins)."""
    counts = scored.sentences("bleu")
    return np.stack([corpus_bleu(counts[:, mask]) for mask in bins.values()], axis=1)


def plot(results: Results) -> Plot | None:
    base, lines = results.scored[0], results.lines
    windows = {
        scored.row.name: row
        for row, scored in enumerate(results.scored)
        if row and scored.runs and scored.same_sentences(base)
        if all(key.startswith("model.window") for key in results.varied([row]))
    }
    if not (windows and base.runs and "source_words" in base.runs[0].sentences):
        return None
    bins = length_bins(base.runs[0].sentences["source_words"])

    def draw(figure: "Figure") -> None:
        left, right = figure.subplots(1, 2, sharex=True)
        level = bleu_by_length(base, bins).mean(axis=0)
        for row, colour in zip([0, *windows.values()], [INK, *COLOURS], strict=False):
            seeds = bleu_by_length(results.scored[row], bins)
            name = labels.variant(lines[row]).replace("window=", "r=")
            for axes, scores in ((left, seeds), (right, seeds - level)):
                axes.plot(scores.mean(axis=0), "o-" if row else "o--", color=colour, label=name)
                low, high = scores.min(axis=0), scores.max(axis=0)
                axes.fill_between(range(len(bins)), low, high, fc=colour, alpha=0.15)
        ticks = [f"{name}\n({mask.sum():,})" for name, mask in bins.items()]
        left.set_xticks(range(len(bins)), ticks)
        left.set(xlabel="source words (sentences)", ylabel="BLEU")
        right.set(xlabel="source words (sentences)", ylabel="ΔBLEU from base")
        figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=6)
        labels.headline(figure, "BLEU by source length and window r", results)

    caption = (
        "Corpus BLEU of the sentences in each range of lengths, for each window r: the mean over "
        "seeds, in a band from lowest to highest. The bands leave out the choice of sentences."
    )
    caption += labels.first_of(len(COLOURS), len(windows), "windows")
    caption += labels.caveats([lines[row] for row in (0, *windows.values())])
    return Plot("lengths", caption, (labels.WIDTH, 3.7), draw)
