"""How a row's numbers are written, the same in every table."""

from typing import Any

from ablations.config.identity import format_value
from ablations.config.yaml_files import GROUPS
from ablations.reports.judging import NO_DIVERGENCE
from ablations.reports.table import cell

Line = dict[str, Any]
"""A row of `table3.csv`."""

MARK = "†"
_MOST_SEEDS = 99


def group(line: Line) -> str:
    if line["sweep"] in GROUPS and line["group"] != "big":
        return f"({line['group']})"
    return "layer types" if line["sweep"] == "layer_types" else line["group"]


def setting(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else format_value(value)


def short_key(key: str) -> str:
    return key.rpartition(".")[2]


def mark(line: Line) -> str:
    return MARK if line["note"] else ""


def bleu(line: Line) -> str:
    return cell("{:.2f}", line["bleu"]) + cell(" ± {:.2f}", line["bleu_sd"])


def ppl(line: Line, *, spread: bool = False) -> str:
    return _number(line["ppl"]) + (_number(line["ppl_sd"], " ± ") if spread else "")


def bleu_difference(line: Line) -> str:
    return _difference(line["delta_bleu"], line["delta_low"], line["delta_high"])


def ppl_difference(line: Line) -> str:
    return _difference(line["delta_ppl"], line["delta_ppl_low"], line["delta_ppl_high"])


def p_value(p: float | None) -> str:
    if p is None:
        return ""
    # Cut, not rounded: 0.0497 decides a verdict, and must not read as 0.050.
    return "<0.001" if p < 0.001 else f"{p:.9f}"[:5]


def needs(line: Line, prefix: str = "") -> str:
    """What would settle an unclear row, in a few characters; `needs_note` explains them."""
    words, seeds = line[f"{prefix}to_settle"], line[f"{prefix}seeds_needed"]
    if words is None:
        return ""
    if seeds is None:
        return MARK if words == NO_DIVERGENCE else "data"
    if words.startswith("at least"):
        return f"{seeds}+"
    return f">{_MOST_SEEDS}" if seeds > _MOST_SEEDS else str(seeds)


def needs_note(split: str) -> str:
    return (
        'Needs: the seeds a side that would likely settle an unclear row; "data" if the '
        f"{'dev' if split == 'dev' else 'test'} set is too small for any number to."
    )


def params(line: Line) -> str:
    if (count := line["params"]) is None:
        return ""
    return f"{count / 1e6:.{2 if count < 1e7 else 1}f}M" if count >= 1e5 else f"{count / 1e3:.1f}k"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, size = ("s", 1) if seconds < 1000 else ("m", 60) if seconds < 6000 else ("h", 3600)
    return f"{seconds / size:.{1 if seconds / size < 9.95 else 0}f}{unit}"


def _number(value: float | None, prefix: str = "", sign: str = "") -> str:
    if value is None:
        return ""
    return f"{prefix}{value:{sign}{'.2f' if abs(value) < 1000 else '.3g'}}"


def _difference(delta: float | None, low: float | None, high: float | None) -> str:
    point, lower, upper = (_number(value, sign="+") for value in (delta, low, high))
    return f"{point} [{lower}, {upper}]" if lower else point
