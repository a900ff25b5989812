import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablations.stats import variances

pytestmark = pytest.mark.filterwarnings("error")


def least_squares(scores):
    rows, seeds = np.nonzero(~np.isnan(scores))
    design = np.hstack([np.eye(len(scores))[rows], np.eye(scores.shape[1])[seeds]])
    fit, _, rank, _ = np.linalg.lstsq(design, scores[rows, seeds])
    return ((scores[rows, seeds] - design @ fit) ** 2).sum(), len(rows) - rank


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(2, 6), st.integers(2, 6), st.integers(0, 1000))
def test_the_residuals_are_those_of_least_squares_whatever_seeds_are_missing(rows, seeds, seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(30, 1, (rows, seeds))
    scores[:, 2:][rng.random((rows, seeds - 2)) < 0.4] = np.nan
    whole, without_each = variances._residuals(scores, paired=True)
    assert whole == pytest.approx(least_squares(scores))
    for row, found in enumerate(zip(*without_each, strict=True)):
        assert found == pytest.approx(least_squares(np.delete(scores, row, axis=0)), abs=1e-9)


def test_seeds_that_agree_by_luck_get_most_of_the_other_rows_variance():
    scores = np.random.default_rng(0).normal(0, 1, (20, 3))
    scores[5] = 0
    assert variances.pool(scores, paired=False).variances[5] > 0.5


@pytest.mark.parametrize("paired", [False, True])
def test_an_unstable_row_leaves_the_others_as_they_were(paired):
    quiet = np.random.default_rng(0).normal(0, 1, (6, 3))
    before = variances.pool(quiet, paired=paired)
    after = variances.pool(np.vstack([quiet, [-20, 5, 15]]), paired=paired)
    assert after.members.tolist() == [True] * 6 + [False]
    assert after.variances[:6] == pytest.approx(before.variances)


def test_rows_that_truly_differ_in_variance_are_moderated_less(monkeypatch):
    monkeypatch.setattr(variances, "OUTLIER_LEVEL", 0)
    rng = np.random.default_rng(0)
    alike, unlike = (
        rng.normal(0, np.geomspace(1, most, 40)[:, None], (40, 5)) for most in (1, 100)
    )
    alike_df, unlike_df = (variances.pool(s, paired=False).row_df[0] for s in (alike, unlike))
    assert unlike_df < alike_df == pytest.approx(4 + variances.MOST_PRIOR_DF)
