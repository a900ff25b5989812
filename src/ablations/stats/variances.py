"""How much each row's score varies by seed, estimated with the help of the study's other rows.

Scores are a matrix of K rows by S seeds, with NaN where a row lacks a seed. Base is row 0.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

OUTLIER_LEVEL = 0.001
"""A row is unlike the others if a variance as large as its own is less likely than this."""
MOST_PRIOR_DF = 6
"""A few seeds cannot show that rows are equally noisy, so the others never outweigh this many."""
_LUCK_LEVEL, _LUCK_RATIO = 0.01, 1.5


class Pool(NamedTuple):
    """The variance of one run in each row, drawn towards that of the rows that are alike."""

    members: np.ndarray  # (K,): False for a row that is far noisier than the others
    variances: np.ndarray  # (K,)
    row_df: np.ndarray  # (K,): the degrees of freedom of each variance
    df: float  # those of all members together

    def df_of(self, row: int, counts: np.ndarray) -> float:
        """Return the degrees of freedom of the row's difference from base, with these seeds."""
        if self.members.sum() == 2:  # Hsu's rule, which holds however unequal the variances are
            return float(self.row_df[[0, row]].min())
        parts = self.variances[[0, row]] / counts
        return min(self.df, satterthwaite(parts, self.row_df[[0, row]]))


def pool(scores: np.ndarray, *, paired: bool) -> Pool:
    """Moderate the rows' variances by empirical Bayes (Smyth, 2004), without the outlying rows.

    If `paired`, what all runs of a seed have in common is taken out first.
    """
    members = np.ones(len(scores), bool)
    while True:
        (squares, df), (rest, rest_df) = _residuals(scores[members], paired=paired)
        own_df = df - rest_df
        own = np.maximum(squares - rest, 0) / np.maximum(own_df, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            p = np.nan_to_num(fdtrc(own_df, rest_df, own / (rest / rest_df)), nan=1)
        if len(own) <= 2 or p.min() >= OUTLIER_LEVEL:
            break
        members[np.flatnonzero(members)[p.argmin()]] = False

    prior, prior_df = squares / df, _prior_df(own, own_df)
    variances, row_df = np.full((2, len(scores)), np.nan)
    variances[members] = (prior_df * prior + own_df * own) / (prior_df + own_df)
    row_df[members] = prior_df + own_df
    return Pool(members, variances, row_df, df)


def has_shared_luck(scores: np.ndarray) -> bool:
    """Return whether the runs of a seed clearly share a third or more of their variance."""
    (within, within_df), _ = _residuals(scores, paired=False)
    (left, left_df), _ = _residuals(scores, paired=True)
    if not 0 < left_df < within_df or within / within_df <= _LUCK_RATIO * left / left_df:
        return False
    luck = (within - left) / (within_df - left_df)
    return not left or fdtrc(within_df - left_df, left_df, luck / (left / left_df)) < _LUCK_LEVEL


def satterthwaite(variances: np.ndarray, df: np.ndarray) -> float:
    """Return the degrees of freedom of a sum of estimated variances."""
    if not variances.any():
        return float(df.min())
    return float(1 / ((variances / variances.sum()) ** 2 / df).sum())


def _residuals(
    scores: np.ndarray, *, paired: bool
) -> tuple[tuple[float, int], tuple[np.ndarray, np.ndarray]]:
    """Return the residual sum of squares and its df: of all rows, and with each row left out.

    This is the analysis of variance with an effect for each row and, if `paired`, for each seed.
    """

    def all_and_without_each(terms: np.ndarray) -> np.ndarray:
        return terms.sum(axis=0) - np.concatenate([np.zeros_like(terms[:1]), terms])

    present = ~np.isnan(scores)
    counts = present.sum(axis=1)
    centred = np.where(present, scores - np.nanmean(scores, axis=1, keepdims=True), 0)
    squares, df = all_and_without_each((centred**2).sum(axis=1)), all_and_without_each(counts - 1)
    rounding = 1e-12 * squares[0]
    if paired:  # the normal equations of the seeds' effects, once the rows' are taken out
        both = present[:, :, None] & present[:, None, :]
        centring = both * (np.eye(scores.shape[1]) - 1 / counts[:, None, None])
        values, vectors = np.linalg.eigh(all_and_without_each(centring))
        estimable = values > 1e-9
        totals = np.einsum("ks,kst->kt", all_and_without_each(centred), vectors)
        squares = squares - (estimable * totals**2 / np.where(estimable, values, 1)).sum(axis=1)
        df = df - estimable.sum(axis=1)
    squares = np.where(squares > rounding, squares, 0)
    return (float(squares[0]), int(df[0])), (squares[1:], df[1:])


def _prior_df(variances: np.ndarray, df: np.ndarray) -> float:
    """Return how much the other rows count: the less, the more their variances truly differ."""
    if len(variances) <= 2 or not variances.any():
        return 0
    by_chance = np.mean(2 / df)
    spread = variances.var(ddof=1) / variances.mean() ** 2
    beyond_chance = (spread - by_chance) / (1 + by_chance)
    return min(MOST_PRIOR_DF, 2 + 2 / beyond_chance) if beyond_chance > 0 else MOST_PRIOR_DF
