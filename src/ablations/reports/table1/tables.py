"""Table 1, and the two tables behind it: time and memory, and where attention gets dearer."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from ablations.reports import cells
from ablations.reports.table import Table, cell
from ablations.reports.table1 import fits
from ablations.reports.table1.scores import Scores
from ablations.reports.table1.stated import STATED, TOLERANCE, label
from ablations.store.measurements import Measurements, Timing

_CHECKS = {
    "flops": "operations",
    "whole": "whole layer",
    "sequential": "depth",
    "path": "path",
    "time": "time",
    "memory": "memory",
}
_NO_ROOM = "does not fit"


def orders(found: Measurements, study: Scores | None) -> Table:
    scores = study.by_layer if study else {}
    lines = [fits.row(found, layer) for layer in fits.layers(found)]
    for line in lines:
        line["bleu"], line["bleu_sd"], _ = scores.get(line["layer"], (None, None, None))
        line["hardware"] = found.machine.name
    rows = [_readable(line) for line in lines]
    header = [name for name in rows[0] if name != "BLEU" or scores]
    frame = pd.DataFrame(lines)
    kinds = {name: "float64" for name in lines[0] if "_exp_" in name or name.startswith("bleu")}
    kinds |= {f"{check}_agrees": "boolean" for check in _CHECKS}
    marks = [f"BLEU of {layer}: {score.note}." for layer, score in scores.items() if score.note]
    return Table(
        "The layer types' stated orders, and the exponents that were measured",
        header,
        [[row[name] for name in header] for row in rows],
        frame.astype(kinds),
        notes=[*_method(found, lines[0]), *([study.source] if study and scores else [])],
        words=("layer", "per layer", "sequential", "max path", "path class", "agrees"),
        groups=[line["stated_by"] for line in lines],
        warnings=[*_too_big(found), *marks],
    )


def _readable(line: dict[str, Any]) -> dict[str, str]:
    def number(*names: str) -> str:
        return "".join(cell("{:z.2f}", line[name]) for name in names)

    verdicts = {word: line[f"{check}_agrees"] for check, word in _CHECKS.items()}
    against = [
        f"{word}{'' if agrees is False else ' unknown'}"
        for word, agrees in verdicts.items()
        if not agrees
    ]
    return {
        "layer": line["layer"],
        "per layer": line["stated_flops"],
        "mixing in n": number("flops_exp_n"),
        "mixing in d": number("flops_exp_d"),
        "mixing in r,k": number("flops_exp_r", "flops_exp_k"),
        "whole in n": number("whole_exp_n"),
        "whole in d": number("whole_exp_d"),
        "sequential": line["stated_sequential"],
        "depth in n": number("sequential_exp_n"),
        "max path": line["stated_path"],
        "path in n": number("path_exp_n"),
        "path class": line["path_class"],
        "wall-clock in n": number("time_exp_n"),
        "memory in n": number("memory_exp_n"),
        "agrees": f"but for {', '.join(against)}" if against else "yes",
        "BLEU": cells.bleu(line),
    }


def _method(found: Measurements, attention: Mapping[str, Any]) -> list[str]:
    by_n, by_d = (fits.series(found.counts, "attention", name) for name in ("n", "d"))
    paths = fits.series(found.paths, "attention", "n")
    scores = attention["scores_time_exp_n"], attention["scores_memory_exp_n"]
    return [
        "The first four rows' orders are the paper's, whose logarithm is to the base k; the others "
        f"follow from the definitions. An exponent agrees within {TOLERANCE}. The stated order "
        "of memory is n, and n·√n for sparse.",
        f"Operations are counted for n = {_span([c.n for c in by_n])} at d = {by_n[0].d}, and for "
        f"d = {_span([c.d for c in by_d])} at n = {by_d[0].n}: in the mixing alone, as the paper "
        "does, and in the whole layer, whose projections and feed-forward add O(n·d²). Depth is "
        f"that of the executed graph. Paths are for n = {_span([path.n for path in paths])}.",
        f"Time and memory are of the mixing, forward and backward, on {_machine(found)}."
        + cell(" With its n×n scores held, attention's exponents are {:.2f} and {:.2f}.", *scores),
    ]


def costs(found: Measurements) -> Table:
    order = ["attention", "scores", *fits.layers(found)[1:]]
    timings = {layer: fits.series(found.timings, layer, "n") for layer in order}
    shown = [
        _cost_line(next((each for each in reversed(own) if each.cost), own[0]))
        for own in timings.values()
    ]

    def spread(line: Mapping[str, Any], name: str) -> str:
        times = (line[f"{name}_ms{end}"] for end in ("", "_low", "_high"))
        return cell("{:,.1f} ({:,.1f} to {:,.1f})", *times) or _NO_ROOM

    widths = ", ".join(
        f"{layer} {width} = {fits.series(found.counts, layer, 'n')[0].width}"
        for layer in fits.layers(found)
        if (width := STATED[layer].width)
    )
    return Table(
        f"Time and memory of the mixing, for one sentence at d = {shown[0]['d']}",
        ["layer", "n", "forward ms", "backward ms", "forward MB", "peak MB"],
        [
            [
                label(line["layer"]),
                f"{line['n']:,}",
                *(spread(line, name) for name in ("forward", "backward")),
                *(cell("{:,.1f}", line[name]) for name in ("forward_mb", "peak_mb")),
            ]
            for line in shown
        ],
        pd.DataFrame(_cost_line(each) for own in timings.values() for each in own),
        notes=[
            f"Medians with their range, in fp32 on {_machine(found)}. Memory is the most that "
            "torch allocated beyond inputs and weights. The CSV and the plots have every length.",
            f"{found.heads} heads; {widths}.",
        ],
        words=("layer",),
        warnings=_too_big(found),
    )


def _cost_line(timing: Timing) -> dict[str, Any]:
    cost = timing.cost
    line: dict[str, Any] = {"layer": timing.layer, "n": timing.n, "d": timing.d}
    line |= {"fits": cost is not None, "repeats": len(cost.forward) if cost else 0}
    for name in ("forward", "backward"):
        for end, pick in (("", statistics.median), ("_low", min), ("_high", max)):
            line[f"{name}_ms{end}"] = round(1e3 * pick(getattr(cost, name)), 4) if cost else None
    for name in ("forward", "peak"):
        held = getattr(cost, f"{name}_bytes", None)
        line[f"{name}_mb"] = None if held is None else held / 1e6
    return line


def crossovers(found: Measurements) -> Table:
    ways = {"count": "by count", "whole": "by count, whole layer", "clock": "by clock"}
    by_d = fits.crossovers(found)

    def readable(d: int, crossover: fits.Crossover) -> str:
        if crossover.n:
            return f"{crossover.n:,.0f} ({crossover.n / d:.1f}·d)"
        bound = cell("over {:,}", crossover.above) + cell("under {:,}", crossover.below)
        return bound or _NO_ROOM

    frame = pd.DataFrame(
        {"d": d, "paper_n": d}
        | {f"{way}_n": each[way].n for way in ways}
        | {"clock_above": each["clock"].above, "clock_below": each["clock"].below}
        for d, each in by_d.items()
    )
    return Table(
        "The length n from which self-attention is dearer than recurrence",
        ["d", "the paper's", *ways.values()],
        [[f"{d}", f"{d}", *(readable(d, each[way]) for way in ways)] for d, each in by_d.items()],
        frame,
        notes=[
            "The paper's n < d leaves out constant factors. Recurrence is the bidirectional LSTM. "
            f"The clock is for one sentence's mixing, forward and backward, on {_machine(found)}."
        ],
    )


def _too_big(found: Measurements) -> list[str]:
    first: dict[str, int] = {}
    for timing in found.timings:
        if timing.cost is None and timing.series == "n":
            first.setdefault(timing.layer, timing.n)
    sizes = "; ".join(f"{label(layer)} from n = {n:,}" for layer, n in first.items())
    return [f"Does not fit in {found.machine.memory_bytes / 1e9:.3g} GB: {sizes}."] if first else []


def _machine(found: Measurements) -> str:
    machine = found.machine
    threads = f"{machine.threads} thread{'s' * (machine.threads > 1)}"
    return f"{machine.name}, {threads}, torch {machine.torch}"


def _span(values: Sequence[int]) -> str:
    return f"{min(values):,} to {max(values):,}"
