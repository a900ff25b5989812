"""Which of Multi30k's dev sets give `quick` the narrowest interval for the minute.

One study on all four sets answers for every subset, since its records keep each sentence's
statistics. `python -m benchmarks.dev_sets STUDY` reports on such a study in the working directory.
"""

import itertools
import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import chdir
from typing import NamedTuple

import numpy as np

from ablations import UserError, load_config
from ablations.config.identity import variant_name
from ablations.config.schema import DEV_SETS
from ablations.data.prepared import prepare
from ablations.metrics import BLEU
from ablations.stats.intervals import Difference, Sample, differences
from ablations.store.records import Record, Study
from ablations.sweeps.planning import DEFAULT_SEEDS
from benchmarks.measuring import judge, show
from benchmarks.whole_runs import KEPT, command

_STUDY, _SEEDS = "dev-sets", 6


class Run(NamedTuple):
    record: Record
    sentences: dict[str, np.ndarray]


def dev_sets(_: int) -> None:
    """Train the heads sweep, which is kept for the next time, and report on it."""
    prepare(load_config("quick", {"data.dev_sets": DEV_SETS}).data)
    KEPT.mkdir(parents=True, exist_ok=True)
    every_set = f"data.dev_sets=[{','.join(DEV_SETS)}]"
    options = "--config=quick", f"--study={_STUDY}", f"--seeds={_SEEDS}", "--accelerator=cpu"
    command(KEPT, "sweep", "heads", every_set, *options)
    with chdir(KEPT):
        report(Study(_STUDY))


def report(study: Study) -> None:
    """Show each subset with val, best first. A figure is the mean over all choices of 3 seeds."""
    rows = _rows(study)
    seeds = sorted(set.intersection(*map(set, rows.values()))) if rows else []
    if study.base().config.data.dev_sets != DEV_SETS or len(seeds) < DEFAULT_SEEDS:
        raise UserError(f'"{study.name}" needs all four dev sets, and {DEFAULT_SEEDS} seeds a row')
    runs = [row[seed] for row in rows.values() for seed in seeds]
    show("dev sets", f"{len(rows)} rows of {len(seeds)} seeds, judged {DEFAULT_SEEDS} at a time")
    lines = []
    for count in range(len(DEV_SETS)):
        for others in itertools.combinations(range(1, len(DEV_SETS)), count):
            chosen = np.isin(runs[0].sentences["dev_set"], [0, *others])
            half_width = statistics.fmean(
                _median_half_width(
                    _differences([[row[s] for s in some] for row in rows.values()], chosen)
                )
                for some in itertools.combinations(seeds, DEFAULT_SEEDS)
            )
            seconds = statistics.fmean(_seconds(run, chosen) for run in runs)
            name = " + ".join(DEV_SETS[index] for index in (0, *others))
            figures = f"{chosen.sum():,} sentences, ±{half_width:.2f} BLEU, {seconds:.0f} s a run"
            lines.append((half_width * (seconds / 60) ** 0.5, name, figures))
    for cost, name, figures in sorted(lines):
        show(f"  {name}", f"{figures}; half-width × √minutes {cost:.3f}")
    if len(seeds) >= 2 * DEFAULT_SEEDS:
        _compare_halves(rows, seeds[:DEFAULT_SEEDS], seeds[DEFAULT_SEEDS : 2 * DEFAULT_SEEDS])


def _compare_halves(rows: dict[str, dict[int, Run]], *halves: Sequence[int]) -> None:
    """Judge the first seeds and the next ones apart. They share the dev set, but no seed's luck."""
    first, second = (_differences([[r[s] for s in half] for r in rows.values()]) for half in halves)
    for name, *pair in zip(list(rows)[1:], first, second, strict=True):
        noises = [each.noise for each in pair if each.noise]
        both = [f"{d.delta:+.2f} ± {n.half_width():.2f}" for d, n in zip(pair, noises, strict=True)]
        gap = abs(pair[0].delta - pair[1].delta) / sum(n.seeds_variance for n in noises) ** 0.5
        show(f"  {name}", f"{' and '.join(both)}: {gap:.1f} standard errors apart")
    judge("the first seeds' median half-width", _median_half_width(first), " BLEU", most=0.7)


def _rows(study: Study) -> dict[str, dict[int, Run]]:
    """Return each variant's runs by seed, base's first."""
    base, rows = study.base(), defaultdict[str, dict[int, Run]](dict, base={})
    for record in filter(base.counts, study.records().values()):
        run = Run(record, study.sentences(record.id))
        rows[variant_name(base.config, record.config)][record.config.seed] = run
    return rows


def _differences(
    rows: Sequence[Sequence[Run]], chosen: np.ndarray | slice = slice(None)
) -> list[Difference]:
    counts = (np.stack([run.sentences["dev_bleu"][chosen] for run in row]) for row in rows)
    base, *variants = (Sample(range(len(each)), *BLEU.linearise({"bleu": each})) for each in counts)
    return differences(base, variants)


def _median_half_width(found: Sequence[Difference]) -> float:
    return statistics.median(each.noise.half_width() for each in found if each.noise)


def _seconds(run: Run, chosen: np.ndarray) -> float:
    """Return the time of training, and that of scoring in proportion to the source words."""
    words, metrics = run.sentences["dev_source_words"], run.record.metrics
    return metrics["train_seconds"] + metrics["score_seconds"] * words[chosen].sum() / words.sum()


if __name__ == "__main__":
    try:
        report(Study.existing(sys.argv[1] if sys.argv[1:] else _STUDY)[0])
    except UserError as error:
        sys.exit(f"error: {error}")
