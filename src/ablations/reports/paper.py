"""The paper's own Table 3, and which of our rows each of its figures may stand beside.

Vaswani et al. (2017), "Attention Is All You Need", arXiv:1706.03762. The scores are on
newstest2013, one run a row, with tokenised BLEU and perplexity per word piece.
"""

from fractions import Fraction
from typing import Any, NamedTuple

from ablations.config.identity import differences
from ablations.config.schema import Config

DECIMALS = {"ppl": 2, "bleu": 1}  # as the paper prints its scores
_BASE = Config().resolved().flat()
_BY_RATIO = ("model.layers", "model.d_model", "model.d_ff", "model.d_k", "model.d_v", "train.steps")
_BY_VALUE = ("model.heads", "model.dropout", "train.label_smoothing", "model.positions")


class PaperRow(NamedTuple):
    changes: dict[str, Any]
    ppl: float
    bleu: float


def _row(ppl: float, bleu: float, **changes: Any) -> PaperRow:
    keys = {key.partition(".")[2]: key for key in (*_BY_RATIO, *_BY_VALUE)}
    return PaperRow({keys[name]: value for name, value in changes.items()}, ppl, bleu)


ROWS = [
    _row(4.92, 25.8),
    _row(5.29, 24.9, heads=1, d_k=512, d_v=512),
    _row(5.00, 25.5, heads=4, d_k=128, d_v=128),
    _row(4.91, 25.8, heads=16, d_k=32, d_v=32),
    _row(5.01, 25.4, heads=32, d_k=16, d_v=16),
    _row(5.16, 25.1, d_k=16),
    _row(5.01, 25.4, d_k=32),
    _row(6.11, 23.7, layers=2),
    _row(5.19, 25.3, layers=4),
    _row(4.88, 25.5, layers=8),
    _row(5.75, 24.5, d_model=256, d_k=32, d_v=32),
    _row(4.66, 26.0, d_model=1024, d_k=128, d_v=128),
    _row(5.12, 25.4, d_ff=1024),
    _row(4.75, 26.2, d_ff=4096),
    _row(5.77, 24.6, dropout=0.0),
    _row(4.95, 25.5, dropout=0.2),
    _row(4.67, 25.3, label_smoothing=0.0),
    _row(5.47, 25.7, label_smoothing=0.2),
    _row(4.92, 25.7, positions="learned"),
    _row(4.33, 26.4, d_model=1024, d_ff=4096, heads=16, dropout=0.3, steps=300_000),
]


def paper_row(base: Config, variant: Config) -> PaperRow | None:
    """Return the row that stands to the paper's base as `variant` stands to `base`, if any."""
    base, variant = base.resolved(), variant.resolved()
    if differences(base, variant).keys() - {*_BY_RATIO, *_BY_VALUE}:
        return None
    ours = _relation(base.flat(), variant.flat())
    return next((row for row in ROWS if _relation(_BASE, _BASE | row.changes) == ours), None)


def _relation(base: dict[str, Any], variant: dict[str, Any]) -> list[object]:
    ratios = [Fraction(variant[key], base[key]) for key in _BY_RATIO]
    return [*ratios, *((base[key], variant[key]) for key in _BY_VALUE)]
