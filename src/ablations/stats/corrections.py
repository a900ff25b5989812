"""What it costs to test many rows, and to test a row again and again as its seeds come in.

scipy's `dunnett` takes raw samples of one variance, and its multivariate distributions integrate by
slow random sampling. These integrals are over one dimension, and the tests compare them with both.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import ndtr, ndtri, roots_hermitenorm, roots_legendre

_LUCK, _LUCK_WEIGHTS = roots_hermitenorm(96)
_NODES, _WEIGHTS = roots_legendre(96)
_HIGHEST_CORRELATION = 0.97  # the nodes resolve no more, and less only corrects more


def dunnett(p_values: Sequence[float], base_shares: Sequence[float]) -> np.ndarray:
    """Return Dunnett's step-down adjusted p-values, in the order given.

    `base_shares` are the parts of the rows' variances that come from the base that they share.
    """
    order = np.argsort(p_values, kind="stable")
    p, shares = np.asarray(p_values, float)[order], np.asarray(base_shares, float)[order]
    steps = [_chance_in_any_row(p[step], shares[step:]) for step in range(len(p))]
    return np.maximum.accumulate(np.maximum(steps, p))[order.argsort()]


def row_level(level: float, base_shares: Sequence[float]) -> float:
    """Return the p-value below which one of these rows is significant at `level`."""
    shares, p = np.asarray(base_shares, float), level
    for _ in range(4 * (len(shares) > 1)):  # the chance is nearly proportional to p
        p *= np.log1p(-level) / np.log1p(-_chance_in_any_row(p, shares))
    return float(p)


def effective_looks(variances: Sequence[float], p: float, df: float = np.inf) -> float:
    """Return how many times likelier than `p` it is that some look has a p-value below `p`.

    This is Pocock's group-sequential rule, which sets every look the same level. `variances` are
    those of the estimate at each look. The factor is smaller for any larger p-value.

    With few degrees of freedom, a look's estimate of the noise changes too, so the looks are less
    alike. The discount for that was chosen by simulation.
    """
    z = -ndtri(p / 2)
    nodes, weights = z * _NODES, z * _WEIGHTS
    going_on, chance = weights * _density(nodes), p
    for before, after in pairwise(variances):
        alike = np.sqrt(after / before) if before else 1
        correlation = min(alike * (1 - 1 / df**2), _HIGHEST_CORRELATION)
        means, deviation = correlation * nodes, np.sqrt(1 - correlation**2)
        chance += going_on @ _beyond(z, means, deviation)
        moves = _density((nodes[:, None] - means) / deviation) / deviation
        going_on = weights * (moves @ going_on)
    return float(chance / p)


def _chance_in_any_row(p: float, base_shares: np.ndarray) -> float:
    """Return the chance of a p-value below `p` in any row. Only base's luck links them."""
    if len(base_shares) == 1:
        return p
    loadings = np.minimum(np.sqrt(base_shares), _HIGHEST_CORRELATION)[:, None]
    alarms = _beyond(-ndtri(p / 2), loadings * _LUCK, np.sqrt(1 - loadings**2))
    with np.errstate(divide="ignore"):
        any_alarm = -np.expm1(np.log1p(-np.minimum(alarms, 1)).sum(axis=0))
    return min(1.0, float(np.average(any_alarm, weights=_LUCK_WEIGHTS)))


def _beyond(z: float, means: np.ndarray, deviation: np.ndarray | float) -> np.ndarray:
    """Return the chance that a normal variable falls outside ±z."""
    return ndtr((means - z) / deviation) + ndtr((-z - means) / deviation)


def _density(x: np.ndarray) -> np.ndarray:
    return np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
