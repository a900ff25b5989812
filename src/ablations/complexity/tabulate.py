"""Table 1, and the two tables behind it, from stored measurements alone. This needs no torch."""

import statistics
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from ablations.complexity import fit
from ablations.complexity.fit import STATED, TOLERANCE, label
from ablations.complexity.plots import plots
from ablations.errors import UserError
from ablations.metrics import BLEU
from ablations.reports import formatting
from ablations.reports.charts import from_log_log
from ablations.reports.formatting import Row, fill
from ablations.reports.outputs import SHARED_TABLE1, write_plots
from ablations.reports.report import Section
from ablations.reports.results import Results, tabulate
from ablations.reports.variants import Variant
from ablations.reports.writers import Table, save
from ablations.store import measurements
from ablations.store.measurements import Measurements, Timing
from ablations.store.records import RESULTS, Study

_CHECKS = {
    "flops": "operations",
    "whole": "whole layer",
    "sequential": "depth",
    "path": "path",
    "time": "time",
    "memory": "memory",
}
_NO_ROOM = "does not fit"


def folder_of(study: str | None) -> Path:
    return SHARED_TABLE1 if study is None else Study(study).results


def folders() -> list[Path]:
    """Return the folders under `results/` that hold measurements."""
    return sorted(path.parent for path in RESULTS.glob(f"*/{measurements.FILE}"))


def frame(study: str | None = None) -> pd.DataFrame:
    """Return the rows of `table1.csv`, of a study or else of `results/complexity/`.

    With no study named, measurements that are the only ones serve wherever they lie.
    """
    folder, others = folder_of(study), folders()
    if study is None and len(others) == 1:
        (folder,) = others
    if found := measurements.load(folder):
        return _orders(found, _results_in(folder)).frame
    option = "" if folder == SHARED_TABLE1 else " with this --study"
    instead = f", or choose from {', '.join(other.name for other in others)}" if others else ""
    raise UserError(f"{folder} has no measurements; run `ablations complexity`{option}{instead}")


def tables(found: Measurements, results: Results | None) -> dict[str, Table]:
    """Return the tables by the stems of their files. Each layer's BLEU is from the `results`."""
    return {
        "table1": _orders(found, results),
        "table1-cost": _costs(found),
        "table1-crossover": _crossovers(found),
    }


def write_table1(
    folder: Path, results: Results | None = None, *, redraw: bool = True
) -> list[Table]:
    """Write the tables and plots of the measurements in `folder`, if it has any."""
    if (found := measurements.load(folder)) is None:
        return []
    by_stem = tables(found, results or _results_in(folder))
    for stem, table in by_stem.items():
        save(table, folder, stem)
    write_plots(plots(found), folder / "plots", redraw=redraw)
    return list(by_stem.values())


def report_section(results: Results, redraw: bool) -> Section:
    """Return Table 1 with the study's BLEU. The measurements may belong to no study."""
    own = write_table1(results.study.results, results, redraw=redraw)
    found = measurements.load(results.study.results) or measurements.load(SHARED_TABLE1)
    if found is None:
        return Section(
            "Table 1", text="Not measured yet. Run make complexity, and then make tables."
        )
    shown = own or list(tables(found, results).values())
    return Section("Table 1", shown, [from_log_log(plot) for plot in plots(found)])


def _results_in(folder: Path) -> Results | None:
    study = Study(folder.name)
    return tabulate(study) if study.exists() else None


def _orders(found: Measurements, results: Results | None) -> Table:
    rows = [fit.row(found, layer) for layer in fit.layers(found)]
    scores = _scores(found, results) if results else {}
    for row in rows:
        score = scores.get(row["layer"], {})
        row |= {"bleu": score.get("score"), "bleu_sd": score.get("score_sd")}
        row |= {"hardware": found.machine.name}
    types = {name: "float64" for name in rows[0] if "_exp_" in name or name.startswith("bleu")}
    types |= {f"{check}_agrees": "boolean" for check in _CHECKS}
    cells, notes = pd.DataFrame(map(_order_cells, rows)), _method(found, rows[0])
    if results and scores:
        cells["BLEU"] = [formatting.score(scores[x]) if x in scores else "" for x in cells["layer"]]
        restricted = scores.get("restricted", {}).get("variant")
        notes.append(
            f'BLEU is on {results.set_description}, from the study "{results.study.name}" with its '
            f"own sizes, r and k.{fill(' Restricted attention is its row {}.', restricted)}"
        )
    own_notes = ((layer, formatting.note_on_scores(row)) for layer, row in scores.items())
    caveats = [f"BLEU of {note}" for note in formatting.by_note(own_notes)]
    return Table(
        "The layer types' stated orders, and the exponents that were measured",
        pd.DataFrame(rows).astype(types),
        cells,
        text_columns=("layer", "per layer", "sequential", "max path", "path class", "agrees"),
        groups=[row["stated_by"] for row in rows],
        warnings=[*_too_big(found), *caveats],
        notes=notes,
    )


def _scores(found: Measurements, results: Results) -> dict[str, Row]:
    """Return Table 3's row for each layer type, of those that change nothing but the layer.

    Of several windows, it is the one nearest to that which was measured.
    """
    measured = next(iter(fit.series(found.counts, "restricted", "n")), None)
    width = (measured.width if measured else None) or 0
    rows: dict[str, Row] = {}

    def distance(variant: Variant) -> tuple[int, int]:
        window = variant.config.model.window_of("encoder") or width
        return abs(window - width), len(variant.changes)

    pairs = zip(results.variants, results.rows(BLEU), strict=True)
    for variant, row in sorted(pairs, key=lambda pair: distance(pair[0])):
        model = variant.config.model
        layer, changed = model.encoder_layer, set(variant.changes)
        if layer == "attention" and model.window_of("encoder"):
            layer, changed = "restricted", changed - {"model.window", "model.window_in"}
        if row["score"] is not None and layer in STATED and changed <= {"model.encoder_layer"}:
            rows.setdefault(layer, row)
    return rows


def _order_cells(row: Row) -> dict[str, str]:
    def exponent(*names: str) -> str:
        return "".join(fill("{:z.2f}", row[name]) for name in names)

    agreements = {word: row[f"{check}_agrees"] for check, word in _CHECKS.items()}
    exceptions = [
        f"{word} unknown" if agrees is None else word
        for word, agrees in agreements.items()
        if not agrees
    ]
    return {
        "layer": row["layer"],
        "per layer": row["stated_flops"],
        "mixing in n": exponent("flops_exp_n"),
        "mixing in d": exponent("flops_exp_d"),
        "mixing in r,k": exponent("flops_exp_r", "flops_exp_k"),
        "whole in n": exponent("whole_exp_n"),
        "whole in d": exponent("whole_exp_d"),
        "sequential": row["stated_sequential"],
        "depth in n": exponent("sequential_exp_n"),
        "max path": row["stated_path"],
        "path in n": exponent("path_exp_n"),
        "path class": row["path_class"],
        "wall-clock in n": exponent("time_exp_n"),
        "memory in n": exponent("memory_exp_n"),
        "agrees": f"but for {', '.join(exceptions)}" if exceptions else "yes",
    }


def _method(found: Measurements, attention: Row) -> list[str]:
    by_n, by_d = (fit.series(found.counts, "attention", name) for name in ("n", "d"))
    paths = fit.series(found.paths, "attention", "n")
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
        + fill(" With its n×n scores held, attention's exponents are {:.2f} and {:.2f}.", *scores),
    ]


def _costs(found: Measurements) -> Table:
    layers = ["attention", "scores", *fit.layers(found)[1:]]
    series = [fit.series(found.timings, layer, "n") for layer in layers]
    longest = [next((each for each in reversed(own) if each.cost), own[0]) for own in series]

    def cells(row: Row) -> dict[str, str]:
        def with_range(name: str) -> str:
            times = row[f"{name}_ms"], row[f"{name}_ms_low"], row[f"{name}_ms_high"]
            return fill("{:,.1f} ({:,.1f} to {:,.1f})", *times) or _NO_ROOM

        return {
            "layer": label(row["layer"]),
            "n": f"{row['n']:,}",
            "forward ms": with_range("forward"),
            "backward ms": with_range("backward"),
            "forward MB": fill("{:,.1f}", row["forward_mb"]),
            "peak MB": fill("{:,.1f}", row["peak_mb"]),
        }

    widths = ", ".join(
        f"{layer} {width} = {fit.series(found.counts, layer, 'n')[0].width}"
        for layer in fit.layers(found)
        if (width := STATED[layer].width)
    )
    return Table(
        f"Time and memory of the mixing, for one sentence at d = {longest[0].d}",
        pd.DataFrame(_cost_row(timing) for own in series for timing in own),
        pd.DataFrame(cells(_cost_row(timing)) for timing in longest),
        text_columns=("layer",),
        warnings=_too_big(found),
        notes=[
            f"Medians with their range, in fp32 on {_machine(found)}. Memory is the most that "
            "torch allocated beyond inputs and weights. The CSV and the plots have every length.",
            f"{found.heads} heads; {widths}.",
        ],
    )


def _cost_row(timing: Timing) -> Row:
    cost = timing.cost
    row: Row = {"layer": timing.layer, "n": timing.n, "d": timing.d}
    row |= {"fits": cost is not None, "repeats": len(cost.forward) if cost else 0}
    for name in ("forward", "backward"):
        for end, pick in (("", statistics.median), ("_low", min), ("_high", max)):
            row[f"{name}_ms{end}"] = round(1e3 * pick(getattr(cost, name)), 4) if cost else None
    for name in ("forward", "peak"):
        held = getattr(cost, f"{name}_bytes", None)
        row[f"{name}_mb"] = None if held is None else held / 1e6
    return row


def _crossovers(found: Measurements) -> Table:
    ways = {"count": "by count", "whole": "by count, whole layer", "clock": "by clock"}
    by_d = fit.crossovers(found)

    def readable(d: int, crossover: fit.Crossover) -> str:
        if crossover.n:
            return f"{crossover.n:,.0f} ({crossover.n / d:.1f}·d)"
        bound = fill("over {:,}", crossover.above) + fill("under {:,}", crossover.below)
        return bound or _NO_ROOM

    frame = pd.DataFrame(
        {"d": d, "paper_n": d}
        | {f"{way}_n": each[way].n for way in ways}
        | {"clock_above": each["clock"].above, "clock_below": each["clock"].below}
        for d, each in by_d.items()
    )
    cells = [[f"{d}", f"{d}", *(readable(d, by_d[d][way]) for way in ways)] for d in by_d]
    return Table(
        "The length n from which self-attention costs more than recurrence",
        frame,
        pd.DataFrame(cells, columns=["d", "the paper's", *ways.values()]),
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
